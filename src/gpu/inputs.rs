//! The buffer that the host writes for each window: its tokens, then the graph's feeds.
//!
//! For a chunk, the usual header holds the last token alone, for the head. All tokens follow in a header of their own.

use std::ops::Range;

use bytemuck::{Pod, Zeroable};
use rayon::prelude::*;

use super::Gpu;
use super::memory::ALIGNMENT;
use crate::Result;
use crate::executor::{self, Id, MAX_WINDOW, Window};
use crate::graph::{Feed, Graph, Op, Source, Value};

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
    /// `Chunk` in `wgsl/lib/window.wgsl`; empty for windows.
    pub chunk_header: Range<usize>,
    pub size: usize,
}

pub fn is_late(feed: &Feed) -> bool {
    matches!(feed.source, Source::Ngram(_))
}

impl Inputs {
    /// For up to `capacity` tokens. All sizes of window share one layout.
    pub fn new(graph: &Graph, capacity: usize) -> Self {
        let start = HEADER.end.next_multiple_of(ALIGNMENT);
        let chunk_header = start..start + if capacity > MAX_WINDOW { 8 + capacity * size_of::<Token>() } else { 0 };
        let size = chunk_header.end.next_multiple_of(ALIGNMENT);
        let mut inputs = Self { feeds: Vec::new(), chunk_header, size };
        for late in [false, true] {
            for op in &graph.ops {
                if let Op::Feed(feed) = op
                    && is_late(feed) == late
                {
                    let start = inputs.size;
                    inputs.size += (capacity.max(MAX_WINDOW) * feed.out.width * 4).next_multiple_of(ALIGNMENT);
                    inputs.feeds.push((feed.clone(), start..inputs.size));
                }
            }
        }
        inputs
    }

    pub fn buffer(&self, gpu: &Gpu) -> Result<wgpu::Buffer> {
        use wgpu::BufferUsages as Usage;
        gpu.buffer("inputs", self.size, Usage::UNIFORM | Usage::STORAGE | Usage::COPY_DST)
    }

    pub fn range(&self, value: Value) -> Option<Range<usize>> {
        self.feeds.iter().find(|(feed, _)| feed.out == value).map(|(_, range)| range.clone())
    }

    /// Writes all that does not depend on token ids.
    pub fn write_early(&self, queue: &wgpu::Queue, buffer: &wgpu::Buffer, window: &Window, serial: u32) -> Result<()> {
        let is_chunk = window.tokens.len() > MAX_WINDOW;
        let own = tokens(&window.tokens[if is_chunk { window.tokens.len() - 1 } else { 0 }..]);
        let mut header = Header { count: own.len() as u32, serial, ..Header::zeroed() };
        header.tokens[..own.len()].copy_from_slice(&own);
        let mut pieces = vec![(0, bytemuck::cast_slice(&[header]).to_vec())];
        if is_chunk {
            let chunk = [&[window.tokens.len() as u32, serial], bytemuck::cast_slice(&tokens(&window.tokens))].concat();
            pieces.push((self.chunk_header.start, bytemuck::cast_vec(chunk)));
        }

        let places: Vec<_> = window.tokens.iter().map(|token| (token.position, &[][..])).collect();
        let mut column = 0;
        for (feed, range) in self.feeds.iter().filter(|(feed, _)| !is_late(feed)) {
            let mut rows = rows(feed, &places)?;
            if let Source::Caller = feed.source {
                let inputs = window.input.chunks(window.input.len() / places.len());
                for (row, input) in rows.chunks_mut(feed.out.width).zip(inputs) {
                    row.copy_from_slice(&input[column..][..row.len()]);
                }
                column += feed.out.width;
            }
            pieces.push((range.start, rows));
        }
        write(queue, buffer, pieces);
        Ok(())
    }

    /// Writes the rest, given each token's sequence up to and including it.
    pub fn write_late(&self, queue: &wgpu::Queue, buffer: &wgpu::Buffer, histories: &[&[u32]]) -> Result<()> {
        let places: Vec<_> = histories.iter().map(|&ids| (ids.len() - 1, ids)).collect();
        let late = self.feeds.iter().filter(|(feed, _)| is_late(feed));
        write(queue, buffer, late.map(|(feed, range)| Ok((range.start, rows(feed, &places)?))).collect::<Result<_>>()?);
        Ok(())
    }
}

/// A feed for each token. A chunk's are worth all cores, but a window's take less time than waking them.
fn rows(feed: &Feed, tokens: &[(usize, &[u32])]) -> Result<Vec<f32>> {
    let mut rows = vec![0.0; tokens.len() * feed.out.width];
    let parts = tokens.par_chunks(MAX_WINDOW).zip(rows.par_chunks_mut(MAX_WINDOW * feed.out.width));
    parts.try_for_each(|(tokens, out)| feed.fill(tokens, out))?;
    Ok(rows)
}

/// Writes pieces, each with its offset, in order. Those that lie close go together, since every write has a cost.
fn write(queue: &wgpu::Queue, buffer: &wgpu::Buffer, mut pieces: Vec<(usize, Vec<f32>)>) {
    const CLOSE: usize = 1 << 14;
    pieces.dedup_by(|(offset, words), (start, joined)| {
        let at = (*offset - *start) / 4;
        let joins = at + words.len() <= CLOSE;
        if joins {
            joined.resize(at, 0.0);
            joined.append(words);
        }
        joins
    });
    for (offset, words) in pieces {
        queue.write_buffer(buffer, offset as u64, bytemuck::cast_slice(&words));
    }
}

fn tokens(window: &[executor::Token]) -> Vec<Token> {
    let mut tokens = Vec::with_capacity(window.len());
    for run in window.chunk_by(|a, b| a.sequence == b.sequence) {
        let first = tokens.len();
        tokens.extend(run.iter().map(|token| {
            let sampling = token.sampling;
            let (id, source) = match token.id {
                Id::Known(id) => (id, KNOWN),
                // Only a chunk's last token has such an index, and its sample lies first.
                Id::Sampled(MAX_WINDOW..) => (0, 0),
                Id::Sampled(index) => (0, index as u32),
            };
            Token {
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
            }
        }));
    }
    tokens
}
