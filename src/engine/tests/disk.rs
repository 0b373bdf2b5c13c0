//! Saved chats and the prompt cache.

use std::fs;

use super::*;

#[test]
fn a_saved_chat_goes_on_in_another_model() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("chat");
    for (kind, device) in
        KINDS.map(|kind| (kind, DeviceChoice::Cpu)).into_iter().chain([("qwen4exp", DeviceChoice::Gpu)])
    {
        let model = load(&Fixture::new(kind), &device, None).unwrap();
        let mut chat = model.chat();
        assert_eq!(refusal(chat.save(&path)), "the model holds no state for this chat");
        let options = ReplyOptions { drafting: Drafting::Off, ..seeded(4) };
        let next = [ids(7, 1), generate(&mut chat, &ids(7, 1), &options).0, ids(3, 2)].concat();
        chat.save(&path).unwrap();
        let expected = generate(&mut chat, &next, &options).0;

        let mut chat = load(&Fixture::new(kind), &device, None).unwrap().chat();
        chat.restore(&path).unwrap();
        let (reply, counts) = generate(&mut chat, &next, &options);
        assert_eq!((reply, counts.reused), (expected, 10), "{kind} on {device:?}");
    }
    assert!(refusal(on_cpu(&Fixture::new("qwen4exp")).chat().restore(&path)).contains("another kind of device"));
    assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 1);
}

#[test]
fn a_foreign_or_damaged_file_is_refused() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("chat");
    let mut chat = on_cpu(&granite()).chat();
    generate(&mut chat, &[1, 2], &seeded(1));
    chat.save(&path).unwrap();
    let mut tuned = granite();
    let table = &mut tuned.tensors[0];
    *table = Tensor::from_bytes(&table.name, table.shape, table.format, table.format.random(256 * VOCABULARY, 99));
    assert!(refusal(on_cpu(&tuned).chat().restore(&path)).ends_with("was saved with another model"));

    let bytes = fs::read(&path).unwrap();
    let flipped = |index: usize| Vec::from_iter((0..).zip(&bytes).map(|(at, byte)| byte ^ u8::from(at == index) << 1));
    for (bytes, cause) in [
        (Vec::new(), "is not a saved chat"),
        (flipped(0), "is not a saved chat"),
        (flipped(8), "of version 3"),
        (flipped(23), "is damaged"),
        (flipped(40), "is damaged"),
        (flipped(bytes.len() - 1), "is damaged"),
        (bytes[..bytes.len() - 1].to_vec(), "cut short"),
    ] {
        fs::write(&path, bytes).unwrap();
        assert!(refusal(chat.restore(&path)).contains(cause), "{cause}");
    }
}

#[test]
fn the_prompt_cache_outlasts_the_model_and_keeps_to_its_size() {
    for kind in ["granitemoe", "qwen35moe"] {
        let parent = tempfile::tempdir().unwrap();
        let folder = parent.path().join("prompts");
        let run = |seed, bytes| {
            let (file, options) = open(&Fixture::new(kind), None);
            let options = LoadOptions { prompt_cache: Some(PromptCache { folder: folder.clone(), bytes }), ..options };
            let model = Model::load(file, &opened(&DeviceChoice::Cpu), &options, &mut |_| {}).unwrap();
            let (reply, counts) = generate(&mut model.chat(), &ids(260, seed), &seeded(3));
            (reply, counts.reused)
        };
        let files = || Vec::from_iter(fs::read_dir(&folder).unwrap().map(|entry| entry.unwrap().metadata().unwrap()));
        let (reply, reused) = run(1, u64::MAX);
        assert_eq!((reused, run(1, u64::MAX)), (0, (reply, 259)), "{kind}");
        let [file] = &files()[..] else { panic!("{kind} has not one file") };
        #[cfg(unix)]
        for metadata in [file, &folder.metadata().unwrap()] {
            assert_eq!(std::os::unix::fs::MetadataExt::mode(metadata) & 0o077, 0);
        }

        fs::write(folder.join("notes"), vec![0; 1 << 20]).unwrap();
        let room = file.len() * 3 / 2;
        assert_eq!([2, 2, 1].map(|seed| run(seed, room).1), [0, 259, 0]);
        assert_eq!(files().len(), 2);
    }
}
