//! The buffer that the host writes for each window: its tokens, then the graph's feeds.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};

use crate::executor::{Id, MAX_WINDOW, Window};
use crate::graph::{Feed, Graph, Op, Source, Value};

/// The strictest offset alignment of any back end.
const ALIGNMENT: usize = 256;
pub const HEADER: Range<usize> = 0..size_of::<Header>().next_multiple_of(16);

/// `Token` in `wgsl/lib/window.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Token {
    id: u32,
    source: u32,
    sequence: u32,
    position: u32,
    temperature: f32,
    top_k: u32,
    top_p: f32,
    min_p: f32,
    random_keys: [u32; 2],
    first: u32,
    end: u32,
}

/// `Window` in `wgsl/lib/window.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Header {
    tokens: [Token; MAX_WINDOW],
    count: u32,
    serial: u32,
}

/// `Results` in `wgsl/lib/window.wgsl`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct Results {
    pub samples: [u32; MAX_WINDOW],
    pub serial: u32,
}

pub const NOT_FINITE: u32 = u32::MAX;
const KNOWN: u32 = u32::MAX;

/// Where each feed lies. Those that depend on token ids come last, since they are written later.
pub struct Inputs {
    feeds: Vec<(Feed, Range<usize>)>,
    pub late_start: usize,
    pub size: usize,
}

pub fn is_late(feed: &Feed) -> bool {
    matches!(feed.source, Source::Ngram(_))
}

impl Inputs {
    pub fn new(graph: &Graph) -> Self {
        let mut inputs = Self { feeds: Vec::new(), late_start: 0, size: HEADER.end.next_multiple_of(ALIGNMENT) };
        for late in [false, true] {
            inputs.late_start = inputs.size;
            for op in &graph.ops {
                if let Op::Feed(feed) = op
                    && is_late(feed) == late
                {
                    let start = inputs.size;
                    inputs.size += (MAX_WINDOW * feed.out.width * 4).next_multiple_of(ALIGNMENT);
                    inputs.feeds.push((feed.clone(), start..inputs.size));
                }
            }
        }
        inputs
    }

    pub fn range(&self, value: Value) -> Option<Range<usize>> {
        self.feeds.iter().find(|(feed, _)| feed.out == value).map(|(_, range)| range.clone())
    }

    /// The buffer up to `late_start`.
    pub fn early(&self, window: &Window, serial: u32) -> Vec<f32> {
        let mut words = vec![0.0; self.late_start / 4];
        words[..size_of::<Header>() / 4].copy_from_slice(bytemuck::cast_slice(&[header(window, serial)]));
        let mut input = &window.input[..];
        for (index, token) in window.tokens.iter().enumerate() {
            for (feed, range) in self.feeds.iter().filter(|(feed, _)| !is_late(feed)) {
                let out = &mut words[range.start / 4 + index * feed.out.width..][..feed.out.width];
                match feed.source {
                    Source::Caller => out.copy_from_slice(input.split_off(..out.len()).expect("a row per token")),
                    _ => feed.fill(token.position, &[], out),
                }
            }
        }
        words
    }

    /// The rest of the buffer, given each token's sequence up to and including it.
    pub fn late<'a>(&self, histories: impl Iterator<Item = &'a [u32]>) -> Vec<f32> {
        let mut words = vec![0.0; (self.size - self.late_start) / 4];
        for (index, ids) in histories.enumerate() {
            for (feed, range) in self.feeds.iter().filter(|(feed, _)| is_late(feed)) {
                let start = (range.start - self.late_start) / 4 + index * feed.out.width;
                feed.fill(ids.len() - 1, ids, &mut words[start..][..feed.out.width]);
            }
        }
        words
    }
}

fn header(window: &Window, serial: u32) -> Header {
    let mut header = Header { count: window.tokens.len() as u32, serial, ..Header::zeroed() };
    let mut first = 0;
    for run in window.tokens.chunk_by(|a, b| a.sequence == b.sequence) {
        for (slot, token) in header.tokens[first..].iter_mut().zip(run) {
            let sampling = token.sampling;
            let (id, source) = match token.id {
                Id::Known(id) => (id, KNOWN),
                Id::Sampled(index) => (0, index as u32),
            };
            *slot = Token {
                id,
                source,
                sequence: token.sequence as u32,
                position: token.position as u32,
                // GPUs flush subnormal numbers to zero.
                temperature: if sampling.temperature > 0.0 { sampling.temperature.clamp(1e-30, 1e30) } else { 0.0 },
                top_k: sampling.top_k,
                top_p: sampling.top_p,
                min_p: sampling.min_p,
                random_keys: sampling.keys(token.position),
                first: first as u32,
                end: (first + run.len()) as u32,
            };
        }
        first += run.len();
    }
    header
}
