//! The format of a file of states: the magic, the version, the header's length and hash, the header, the states.

use std::fs::File;
use std::io::{self, BufReader, Read, Write};
use std::path::Path;

use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{Xxh3, xxh3_64};

use crate::gguf::Gguf;
use crate::{Error, Result};

const MAGIC: &[u8; 8] = b"MOEBCHAT";
/// Raise it when an executor's state changes its meaning but not its layout.
const VERSION: u64 = 1;
/// Bytes hashed at each end of each tensor.
const SAMPLE: usize = 4096;

/// What a state is valid for.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct Origin {
    model: u64,
    layout: u64,
}

pub struct State {
    pub ids: Vec<u32>,
    pub bytes: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
struct Header {
    origin: Origin,
    states: Vec<Listed>,
}

#[derive(Serialize, Deserialize)]
struct Listed {
    ids: Vec<u32>,
    length: u64,
    hash: u64,
}

/// Tells most models apart without reading a weight.
pub fn hash_keys(gguf: &Gguf) -> Xxh3 {
    let mut hash = Xxh3::new();
    let keys = gguf.keys().filter(|key| !key.starts_with("tokenizer."));
    keys.for_each(|key| hash.update(format!("{key}={:?}", gguf.get(key)).as_bytes()));
    hash
}

impl Origin {
    /// Reading all the weights would take minutes, and training or quantizing changes every part of a tensor.
    pub fn new(gguf: &Gguf, layout: &str) -> Self {
        let mut hash = hash_keys(gguf);
        for tensor in gguf.tensors() {
            let bytes = tensor.bytes();
            hash.update(format!("{} {:?} {}", tensor.name, tensor.shape, tensor.format.name()).as_bytes());
            bytes.chunks(SAMPLE).take(1).chain(bytes.rchunks(SAMPLE).take(1)).for_each(|sample| hash.update(sample));
        }
        Self { model: hash.digest(), layout: xxh3_64(layout.as_bytes()) }
    }

    /// A name for the file of the state after `ids`.
    pub fn name(self, ids: &[u32]) -> String {
        format!("{:016x}-{:016x}", self.model ^ self.layout, xxh3_64(bytemuck::cast_slice(ids)))
    }
}

pub fn write(path: &Path, origin: Origin, states: &[State]) -> Result<()> {
    let write = || {
        let mut file = tempfile::Builder::new().prefix(PARTIAL).tempfile_in(path.parent().unwrap_or(Path::new("")))?;
        encode(&mut file, origin, states)?;
        file.as_file().sync_all()?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().map_err(Error::io(path))
}

pub fn encode(file: &mut impl Write, origin: Origin, states: &[State]) -> io::Result<()> {
    let list =
        |State { ids, bytes }: &State| Listed { ids: ids.clone(), length: bytes.len() as u64, hash: xxh3_64(bytes) };
    let header = Header { origin, states: states.iter().map(list).collect() };
    let header = postcard::to_allocvec(&header).map_err(io::Error::other)?;
    let numbers = [VERSION, header.len() as u64, xxh3_64(&header)].map(u64::to_le_bytes);
    file.write_all(&[MAGIC, numbers.as_flattened(), &header].concat())?;
    states.iter().try_for_each(|state| file.write_all(&state.bytes))
}

/// How the name of a file starts while it is written.
pub const PARTIAL: &str = ".moebius-partial";

pub fn read(path: &Path, origin: Origin) -> Result<Vec<State>> {
    decode(open(path)?, path, origin)
}

fn open(path: &Path) -> Result<BufReader<File>> {
    File::open(path).map(BufReader::new).map_err(Error::io(path))
}

pub fn decode(file: impl Read, path: &Path, origin: Origin) -> Result<Vec<State>> {
    let (mut reader, listed) = Reader::start(file, path, origin)?;
    listed
        .into_iter()
        .map(|Listed { ids, length, hash }| Ok(State { ids, bytes: reader.checked(length, hash)? }))
        .collect()
}

/// The ids of each state, without reading the states.
pub fn read_ids(path: &Path, origin: Origin) -> Result<Vec<Vec<u32>>> {
    Ok(Reader::start(open(path)?, path, origin)?.1.into_iter().map(|listed| listed.ids).collect())
}

struct Reader<'a, R> {
    path: &'a Path,
    file: R,
}

impl<'a, R: Read> Reader<'a, R> {
    fn start(file: R, path: &'a Path, origin: Origin) -> Result<(Self, Vec<Listed>)> {
        let mut reader = Self { path, file };
        let start = reader.up_to(32)?;
        let (MAGIC, &[version, length, hash]) =
            start.as_chunks().0.split_first().map_or((&[0; 8], &[][..]), |parts| parts)
        else {
            return Err(reader.error("is not a saved chat"));
        };
        let [version, length, hash] = [version, length, hash].map(u64::from_le_bytes);
        if version != VERSION {
            return Err(reader.error(format!("is a saved chat of version {version}, and only {VERSION} can be read")));
        }
        let header: Header =
            postcard::from_bytes(&reader.checked(length, hash)?).map_err(|cause| reader.error(cause))?;
        if header.origin.model != origin.model {
            return Err(reader.error("was saved with another model"));
        }
        if header.origin.layout != origin.layout {
            return Err(reader.error("was saved on another kind of device, or by another version of moebius"));
        }
        Ok((reader, header.states))
    }

    fn up_to(&mut self, length: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.file.by_ref().take(length).read_to_end(&mut bytes).map_err(Error::io(self.path))?;
        Ok(bytes)
    }

    fn checked(&mut self, length: u64, hash: u64) -> Result<Vec<u8>> {
        Some(self.up_to(length)?)
            .filter(|bytes| xxh3_64(bytes) == hash)
            .ok_or_else(|| self.error("is damaged or cut short"))
    }

    fn error(&self, cause: impl ToString) -> Error {
        Error::SavedChat { path: self.path.into(), cause: cause.to_string() }
    }
}
