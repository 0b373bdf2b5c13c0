use std::fs;

use tempfile::{TempDir, tempdir};

use super::*;
use crate::quant::Format;

const NO_KEYS: &[(&str, Value)] = &[];

fn tensor(name: &str, shape: &[usize], format: Format) -> Tensor {
    Tensor::from_bytes(name, shape, format, format.random(shape.iter().product(), name.len() as u64))
}

fn encoded(keys: &[(&str, Value)], tensors: &[Tensor]) -> Vec<u8> {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    write(&path, keys, tensors).unwrap();
    fs::read(path).unwrap()
}

fn parse(bytes: &[u8]) -> Result<Vec<Tensor>, String> {
    read::parse(&Arc::new(tensor::Storage::Owned(bytes.to_vec()))).map(|(_, tensors)| tensors)
}

fn open(bytes: &[u8]) -> (TempDir, Result<Gguf>) {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    fs::write(&path, bytes).unwrap();
    (folder, Gguf::open(&path))
}

/// A small file that ends with the last byte of a tensor.
fn sample() -> Vec<u8> {
    let keys = [("text", "hello".into()), ("list", vec!["a".to_owned(), "b".to_owned()].into())];
    encoded(&keys, &[tensor("first", &[32, 3], Format::Q8_0), tensor("second", &[8], Format::F32)])
}

/// The sample, with `patch` written `skip` bytes past the end of `marker`.
fn patched(marker: &str, skip: usize, patch: &[u8]) -> Vec<u8> {
    let mut bytes = sample();
    let at = bytes.windows(marker.len()).position(|window| window == marker.as_bytes()).unwrap() + marker.len();
    bytes[at + skip..][..patch.len()].copy_from_slice(patch);
    bytes
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(result: Result<T>, parts: &[&str]) {
    let message = result.unwrap_err().to_string();
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

#[test]
fn what_is_written_is_read_back() {
    let keys = [
        ("general.alignment", 64u32.into()),
        ("i8", (-8i8).into()),
        ("u64", u64::MAX.into()),
        ("f64", 0.5f64.into()),
        ("flag", true.into()),
        ("text", "naïve".into()),
        ("shorts", vec![1u16, 2].into()),
        ("empty", Vec::<String>::new().into()),
    ];
    let tensors = Format::ALL.map(|format| tensor(format.name(), &[256, 3, 1, 2], format));
    let (_folder, gguf) = open(&encoded(&keys, &tensors));
    let gguf = gguf.unwrap();
    assert_eq!(gguf.keys().count(), keys.len());
    assert!(keys.iter().all(|(key, value)| gguf.get(key) == Some(value)));
    for written in &tensors {
        let read = gguf.tensor(&written.name).unwrap();
        read.release(0..usize::MAX);
        assert_eq!((read.shape, read.format, read.bytes()), (written.shape, written.format, written.bytes()));
        assert!(read.bytes().as_ptr().addr().is_multiple_of(64));
    }
}

#[test]
fn values_convert_when_they_fit() {
    let keys = [("small", 7u8.into()), ("negative", (-1i64).into()), ("list", vec![1i32, 0].into())];
    let (_folder, gguf) = open(&encoded(&keys, &[]));
    let gguf = gguf.unwrap();
    assert_eq!(gguf.required::<usize>("small").unwrap(), 7);
    assert_eq!(gguf.required::<f32>("small").unwrap(), 7.0);
    assert_eq!(gguf.required::<i32>("negative").unwrap(), -1);
    assert_eq!(gguf.required::<Vec<u64>>("list").unwrap(), [1, 0]);
    assert_eq!(gguf.required::<Vec<bool>>("list").unwrap(), [true, false]);
    assert_eq!(gguf.optional::<&str>("absent").unwrap(), None);
    assert_refused(gguf.required::<u32>("negative"), &["model.gguf", "key negative", "is -1"]);
    assert_refused(gguf.optional::<u32>("list"), &["key list", "is [1, 0]"]);
    assert_refused(gguf.required::<bool>("absent"), &["model.gguf", "key absent is missing"]);
}

#[test]
fn invalid_utf8_is_replaced() {
    let (_folder, gguf) = open(&patched("hel", 0, &[0xff]));
    assert_eq!(gguf.unwrap().required::<&str>("text").unwrap(), "hel\u{fffd}o");
}

#[test]
fn every_truncation_is_refused() {
    let bytes = sample();
    assert_eq!(parse(&bytes).unwrap().len(), 2);
    for length in MAGIC.len()..bytes.len() {
        assert!(parse(&bytes[..length]).unwrap_err().contains("truncated"), "{length}");
    }
}

#[test]
fn damage_is_named() {
    let huge = u64::MAX.to_le_bytes();
    let twin = tensor("twin", &[1], Format::F32);
    let cases = [
        (Vec::new(), "the file is empty"),
        (b"<!DOCTYPE html>".to_vec(), "not a GGUF file"),
        (patched("GGUF", 0, &[1]), "version 1"),
        (patched("GGUF", 0, &[0, 0, 0, 3]), "big-endian"),
        (patched("GGUF", 4, &huge), "tensors; the limit"),
        (patched("GGUF", 12, &huge), "keys; the limit"),
        (patched("te", 0, &[27]), "control characters"),
        (patched("text", 0, &[13]), "key text: unknown value type 13"),
        (patched("text", 4, &huge), "key text: the file is truncated"),
        (patched("list", 4, &[9]), "key list: nested arrays"),
        (patched("list", 8, &huge), "key list: the file is truncated"),
        (patched("first", 0, &[5]), "tensor first: it has 5 dimensions"),
        (patched("first", 4, &[33]), "not whole Q8_0 blocks"),
        (patched("first", 12, &[0]), "is empty"),
        (patched("first", 12, &huge), "too large"),
        (patched("first", 20, &[34]), "tensor first: format TQ1_0"),
        (patched("second", 16, &[129]), "not a multiple of 32"),
        (patched("second", 16, &[96]), "first and second overlap"),
        (patched("second", 16, &(u64::MAX - 31).to_le_bytes()), "end of tensor second"),
        (encoded(&[("twin", 1u8.into()), ("twin", 2u8.into())], &[]), "key twin appears twice"),
        (encoded(NO_KEYS, &[twin.clone(), twin]), "tensor twin appears twice"),
    ];
    for (bytes, cause) in cases {
        assert_refused(open(&bytes).1, &["model.gguf", cause]);
    }
    assert!(read::alignment(Some(&0u32.into())).unwrap_err().contains("not a power of two"));
}

#[test]
fn random_damage_never_yields_an_inconsistent_tensor() {
    let (original, mut rng) = (sample(), fastrand::Rng::with_seed(1));
    for _ in 0..5000 {
        let mut bytes = original.clone();
        for _ in 0..rng.usize(1..4) {
            bytes[rng.usize(..original.len())] = rng.u8(..);
        }
        for tensor in parse(&bytes).unwrap_or_default() {
            assert_eq!(tensor.bytes().len(), tensor.format.bytes(tensor.shape.iter().product()));
        }
    }
}

/// Three shards, the first without tensors.
fn shards() -> (TempDir, [PathBuf; 3]) {
    let folder = tempdir().unwrap();
    let paths = [1, 2, 3].map(|number| folder.path().join(format!("m-0000{number}-of-00003.gguf")));
    let tensors = [vec![], vec![tensor("a", &[4], Format::F32)], vec![tensor("b", &[32], Format::Q4_0)]];
    for (index, path) in paths.iter().enumerate() {
        write_shard(path, index as u16, 2, &tensors[index]);
    }
    (folder, paths)
}

fn write_shard(path: &Path, index: u16, total: i32, tensors: &[Tensor]) {
    let keys = [("split.no", index.into()), ("split.count", 3u16.into()), ("split.tensors.count", total.into())];
    write(path, &keys, tensors).unwrap();
}

#[test]
fn a_split_model_opens_from_any_shard_or_its_folder() {
    let (folder, paths) = shards();
    for companion in ["mmproj-F16.gguf", "imatrix.gguf", "._m-00001-of-00003.gguf", "README.md"] {
        fs::write(folder.path().join(companion), "").unwrap();
    }
    for path in paths.iter().map(PathBuf::as_path).chain([folder.path()]) {
        let gguf = Gguf::open(path).unwrap();
        assert_eq!(gguf.path(), paths[0]);
        assert_eq!(gguf.tensors().iter().map(|tensor| &tensor.name[..]).collect::<Vec<_>>(), ["a", "b"]);
    }
    fs::write(folder.path().join("other.gguf"), "").unwrap();
    assert_refused(Gguf::open(folder.path()), &["several models", "m-00001-of-00003.gguf, other.gguf"]);
}

#[test]
fn a_missing_or_foreign_shard_is_named() {
    let (folder, [first, second, third]) = shards();
    write_shard(&third, 2, 2, &[]);
    assert_refused(Gguf::open(&first), &["hold 1 tensors, not 2"]);
    write_shard(&third, 2, 9, &[tensor("b", &[4], Format::F32)]);
    assert_refused(Gguf::open(&first), &["m-00003-of-00003.gguf", "another model"]);
    fs::copy(&second, &third).unwrap();
    assert_refused(Gguf::open(&first), &["m-00003-of-00003.gguf", "not those of shard 3"]);
    let renamed = folder.path().join("renamed.gguf");
    fs::rename(&second, &renamed).unwrap();
    assert_refused(Gguf::open(&first), &["m-00002-of-00003.gguf", "shard 2 of 3 is missing"]);
    assert_refused(Gguf::open(&renamed), &["renamed.gguf", "must end like -00001-of-00003.gguf"]);
}

#[test]
fn an_unfinished_file_leaves_nothing() {
    let folder = tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let mut writer = Writer::create(&path, NO_KEYS, &[Entry::new("a", &[2], Format::F32).unwrap()]).unwrap();
    writer.append(&[0; 4]).unwrap();
    assert!(!path.exists());
    assert_refused(writer.append(&[0; 5]), &["more data"]);
    assert_refused(writer.finish(), &["less data"]);
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 0);
}
