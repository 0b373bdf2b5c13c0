//! A hub on loopback with the one repository `owner/repo`, for tests.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use hf_hub::HFClientBuilder;
use serde_json::{Value as Json, json};

use super::repository::Connection;

pub const HEADER_BYTES: usize = 32 << 10;
const COMMIT: &str = "0123456789012345678901234567890123456789";

pub struct Hub {
    pub address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    files: BTreeMap<String, Vec<u8>>,
    sent: BTreeMap<String, usize>,
    fault: Option<Fault>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Fault {
    /// Hangs up at the middle of every file.
    Breaks,
    /// Falls silent at the middle of the next file, once.
    Stalls,
    IgnoresRanges,
    SendsTooMuch,
    ListsHugeFiles,
}

impl Hub {
    pub fn serve(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let hub = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        std::thread::spawn(move || listener.incoming().flatten().for_each(|stream| _ = answer(&stream, &state)));
        hub
    }

    pub fn connection(&self) -> Connection {
        let stalls = self.state.lock().unwrap().fault == Some(Fault::Stalls);
        Connection { patience: Duration::from_secs(if stalls { 2 } else { 60 }), ..connection(self.address) }
    }

    /// The bytes sent of each file since the last call.
    pub fn sent(&self) -> BTreeMap<String, usize> {
        std::mem::take(&mut self.state.lock().unwrap().sent)
    }

    pub fn set_fault(&self, fault: Option<Fault>) {
        self.state.lock().unwrap().fault = fault;
    }
}

/// A client for one hub alone. It has a token of its own, so that the user's is not read.
pub fn connection(address: SocketAddr) -> Connection {
    let client = HFClientBuilder::new().endpoint(format!("http://{address}")).token("test");
    Connection { client, header_bytes: HEADER_BYTES as u64, ..Connection::default() }
}

/// A body, of which only a part may be sent.
struct Answer {
    status: &'static str,
    body: Vec<u8>,
    sent: usize,
    stalls: bool,
}

fn answer(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let head: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut words = head.first().map_or("", String::as_str).split([' ', '?']);
    let (is_get, path) = (words.next() == Some("GET"), words.next().unwrap_or_default());
    let range = head.iter().find_map(|line| line.strip_prefix("range: bytes=")?.split_once('-'));
    let range = range.map(|(first, last)| first.parse().unwrap()..last.parse::<usize>().unwrap() + 1);
    let found = state.lock().unwrap().answer(path, is_get, range);
    let Answer { status, body, sent, stalls } =
        found.unwrap_or(Answer { status: "404 Not Found", body: Vec::new(), sent: 0, stalls: false });
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())?;
    stream.write_all(&body[..sent])?;
    if stalls {
        io::copy(&mut stream, &mut io::sink())?;
    }
    Ok(())
}

impl State {
    fn answer(&mut self, path: &str, is_get: bool, range: Option<Range<usize>>) -> Option<Answer> {
        let json = |json: Json| {
            let body = json.to_string().into_bytes();
            Some(Answer { status: "200 OK", sent: body.len(), body, stalls: false })
        };
        if path == "/api/models/owner/repo" {
            return json(json!({"id": "owner/repo", "sha": COMMIT}));
        }
        if path == format!("/api/models/owner/repo/tree/{COMMIT}") {
            let entry = |(path, bytes): (_, &Vec<u8>)| {
                let size = if self.fault == Some(Fault::ListsHugeFiles) { 1 << 60 } else { bytes.len() };
                json!({"type": "file", "oid": path, "size": size, "path": path})
            };
            return json(self.files.iter().map(entry).collect());
        }
        let file = path.strip_prefix(&format!("/owner/repo/resolve/{COMMIT}/"))?;
        let mut bytes = self.files.get(file)?.clone();
        bytes.extend((self.fault == Some(Fault::SendsTooMuch)).then_some(0));
        let range = range.filter(|_| !matches!(self.fault, Some(Fault::IgnoresRanges | Fault::SendsTooMuch)));
        let status = if range.is_some() { "206 Partial Content" } else { "200 OK" };
        let (range, middle) = (range.unwrap_or(0..bytes.len()), bytes.len() / 2);
        let is_cut = is_get && range.end > middle && matches!(self.fault, Some(Fault::Breaks | Fault::Stalls));
        let stalls = self.fault.take_if(|fault| is_cut && *fault == Fault::Stalls).is_some();
        let sent = if is_cut { middle.saturating_sub(range.start) } else { range.len() * usize::from(is_get) };
        if is_get {
            *self.sent.entry(file.to_owned()).or_default() += sent;
        }
        Some(Answer { status, body: bytes[range].to_vec(), sent, stalls })
    }
}
