//! A hub on loopback with the one repository `owner/repo`, for tests.

use std::collections::BTreeMap;
use std::io::{self, BufRead, BufReader, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use hf_hub::HFClientBuilder;
use serde_json::{Value as Json, json};

const COMMIT: &str = "0123456789012345678901234567890123456789";

pub struct Hub {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
struct State {
    files: BTreeMap<String, Vec<u8>>,
    downloads: Vec<String>,
    cut_short: Option<&'static str>,
}

impl Hub {
    pub fn serve(files: BTreeMap<String, Vec<u8>>) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = Arc::new(Mutex::new(State { files, ..State::default() }));
        let hub = Self { address: listener.local_addr().unwrap(), state: state.clone() };
        std::thread::spawn(move || listener.incoming().try_for_each(|stream| answer(&stream?, &state)));
        hub
    }

    /// A client for this hub alone. It has a token of its own, so that the user's is not read.
    pub fn client(&self) -> HFClientBuilder {
        HFClientBuilder::new().endpoint(format!("http://{}", self.address)).token("test")
    }

    /// The files sent since the last call.
    pub fn downloads(&self) -> Vec<String> {
        std::mem::take(&mut self.state.lock().unwrap().downloads)
    }

    /// Sends only half of this file from now on.
    pub fn cut_short(&self, file: Option<&'static str>) {
        self.state.lock().unwrap().cut_short = file;
    }
}

fn answer(mut stream: &TcpStream, state: &Mutex<State>) -> io::Result<()> {
    let head: Vec<_> =
        BufReader::new(stream).lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let mut words = head.first().map_or("", String::as_str).split([' ', '?']);
    let (is_get, path) = (words.next() == Some("GET"), words.next().unwrap_or_default());
    let body = state.lock().unwrap().body(path, is_get);
    let (status, body) = body.map_or(("404 Not Found", Vec::new()), |body| ("200 OK", body));
    write!(stream, "HTTP/1.1 {status}\r\nContent-Length: {}\r\nConnection: close\r\n\r\n", body.len())?;
    stream.write_all(if is_get { &body } else { &[] })
}

impl State {
    fn body(&mut self, path: &str, is_get: bool) -> Option<Vec<u8>> {
        if path == "/api/models/owner/repo" {
            return Some(json!({"id": "owner/repo", "sha": COMMIT}).to_string().into());
        }
        if path == format!("/api/models/owner/repo/tree/{COMMIT}") {
            let entry =
                |(path, bytes): (_, &Vec<u8>)| json!({"type": "file", "oid": path, "size": bytes.len(), "path": path});
            return Some(self.files.iter().map(entry).collect::<Json>().to_string().into());
        }
        let file = path.strip_prefix(&format!("/owner/repo/resolve/{COMMIT}/"))?;
        self.downloads.extend(is_get.then(|| file.to_owned()));
        let bytes = self.files.get(file)?;
        Some(bytes[..if self.cut_short == Some(file) { bytes.len() / 2 } else { bytes.len() }].to_vec())
    }
}
