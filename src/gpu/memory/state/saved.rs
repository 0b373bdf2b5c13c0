//! Snapshots. One shares its sequence's pages, and has a copy of the state that is overwritten in place.

use std::collections::{HashMap, HashSet};

use super::States;
use crate::executor::Snapshot;
use crate::gpu::Gpu;
use crate::gpu::launch::PAGE;
use crate::gpu::memory::Readback;
use crate::gpu::plan::Per;
use crate::{Error, Result};

#[derive(Default)]
pub struct Shelf {
    saved: HashMap<u64, Saved>,
    count: u64,
    /// Drafts save and forget in every window, which must not allocate.
    spare: Option<wgpu::Buffer>,
}

struct Saved {
    pages: Vec<u32>,
    /// Every state of one sequence, in order, if there are any.
    copy: Option<wgpu::Buffer>,
}

impl Shelf {
    pub fn bytes(&self) -> u64 {
        self.saved.values().flat_map(|saved| &saved.copy).chain(&self.spare).map(wgpu::Buffer::size).sum()
    }

    fn add(&mut self, saved: Saved) -> Snapshot {
        self.count += 1;
        self.saved.insert(self.count, saved);
        Snapshot(self.count)
    }
}

impl States {
    pub fn save(&mut self, gpu: &Gpu, sequence: usize, length: usize) -> Result<Snapshot> {
        let copy = self.new_copy(gpu)?;
        if let Some(copy) = &copy {
            let mut encoder = gpu.encoder();
            for (buffer, bytes, packed) in self.parts(Per::Sequence) {
                encoder.copy_buffer_to_buffer(buffer, sequence as u64 * bytes, copy, packed, bytes);
            }
            gpu.submit(encoder.finish())?;
        }
        let pages = self.owned[sequence][..length.div_ceil(PAGE)].to_vec();
        pages.iter().for_each(|&page| self.users[page as usize] += 1);
        Ok(self.shelf.add(Saved { pages, copy }))
    }

    pub fn restore(&mut self, gpu: &Gpu, snapshot: &Snapshot, sequence: usize, length: usize) -> Result<()> {
        self.reserve_sequence(gpu, sequence)?;
        if self.owned[sequence].is_empty() {
            let pages = self.shelf.saved[&snapshot.0].pages[..length.div_ceil(PAGE)].to_vec();
            for &page in &pages[..length / PAGE] {
                self.users[page as usize] += 1;
                self.append_page(gpu, sequence, page);
            }
            // The sequence will write to the rest of this page.
            if let Some(&shared) = pages.get(length / PAGE) {
                let own = self.take_page(gpu)?;
                self.append_page(gpu, sequence, own);
                self.copy_page(gpu, shared, own)?;
            }
        }
        if let Some(copy) = &self.shelf.saved[&snapshot.0].copy {
            let mut encoder = gpu.encoder();
            for (buffer, bytes, packed) in self.parts(Per::Sequence) {
                encoder.copy_buffer_to_buffer(copy, packed, buffer, sequence as u64 * bytes, bytes);
            }
            gpu.submit(encoder.finish())?;
        }
        Ok(())
    }

    /// The bytes that saving a state would allocate.
    pub fn growth_to_save(&self) -> u64 {
        if self.shelf.spare.is_some() { 0 } else { self.size(Per::Sequence) }
    }

    pub fn forget(&mut self, snapshot: Snapshot) {
        if let Some(Saved { pages, copy }) = self.shelf.saved.remove(&snapshot.0) {
            self.drop_pages(pages);
            self.shelf.spare = copy;
        }
    }

    pub fn saved_bytes(&self) -> u64 {
        let pages: HashSet<_> = self.shelf.saved.values().flat_map(|saved| &saved.pages).collect();
        pages.len() as u64 * self.size(Per::Page) + self.shelf.saved.len() as u64 * self.size(Per::Sequence)
    }

    /// The pool of pages can go only as a whole.
    pub fn trim(&mut self, gpu: &Gpu) {
        let is_empty = self.shelf.saved.is_empty();
        if is_empty {
            (self.free, self.users) = Default::default();
        }
        let unused = self.buffers.iter_mut().filter(|(state, _)| is_empty || state.per == Per::Sequence);
        // Outdated bind groups still hold them.
        unused.filter_map(|(_, buffer)| buffer.take()).for_each(|buffer| buffer.destroy());
        (self.shelf.spare, self.sequences) = (None, 0);
        self.generation += 1;
        // wgpu frees memory when it is polled. A failure shows at the next window.
        _ = gpu.finish();
    }

    pub fn layout(&self) -> String {
        let states = self.buffers.iter().map(|(state, _)| format!("{} {} {};", state.op, state.name, state.bytes));
        states.collect()
    }

    /// The copy, then each page.
    pub fn export(&self, gpu: &Gpu, snapshot: &Snapshot) -> Result<Vec<u8>> {
        let Saved { pages, copy } = &self.shelf.saved[&snapshot.0];
        let mut exported: Vec<u8> =
            copy.as_ref().map_or(Ok(Vec::new()), |copy| Readback::fetch(gpu, gpu.encoder(), copy))?;
        exported.truncate(self.size(Per::Sequence) as usize);
        let size = self.size(Per::Page) as usize;
        exported.reserve_exact(pages.len() * size);
        let mut readback = Readback::new(gpu, size)?;
        for &page in pages.iter().filter(|_| size > 0) {
            let mut encoder = gpu.encoder();
            for (buffer, bytes, packed) in self.parts(Per::Page) {
                encoder.copy_buffer_to_buffer(buffer, u64::from(page) * bytes, &readback.buffer, packed, bytes);
            }
            readback.map_after(&encoder);
            readback.read(gpu, gpu.submit(encoder.finish())?, |bytes| exported.extend(&bytes[..size]))?;
        }
        Ok(exported)
    }

    pub fn import(&mut self, gpu: &Gpu, length: usize, bytes: &[u8]) -> Result<Snapshot> {
        let [copy_size, page_size] = [Per::Sequence, Per::Page].map(|per| self.size(per) as usize);
        if bytes.len() != copy_size + length.div_ceil(PAGE) * page_size {
            return Err(Error::Input(format!("a state of {length} tokens cannot have {} bytes", bytes.len())));
        }
        let mut saved = Saved { pages: Vec::new(), copy: self.new_copy(gpu)? };
        saved.copy.iter().for_each(|copy| gpu.queue.write_buffer(copy, 0, &bytes[..copy_size]));
        let written = (0..length.div_ceil(PAGE)).try_for_each(|index| {
            let page = *saved.pages.push_mut(self.take_page(gpu)?);
            let source = &bytes[copy_size + index * page_size..];
            for (buffer, size, packed) in self.parts(Per::Page) {
                gpu.queue.write_buffer(buffer, u64::from(page) * size, &source[packed as usize..][..size as usize]);
            }
            // Waiting frees the staging memory.
            gpu.finish()
        });
        match written {
            Ok(()) => Ok(self.shelf.add(saved)),
            Err(error) => {
                self.drop_pages(saved.pages);
                Err(error)
            }
        }
    }

    /// wgpu cannot copy within a buffer.
    fn copy_page(&self, gpu: &Gpu, from: u32, to: u32) -> Result<()> {
        let between = copy_buffer(gpu, self.size(Per::Page))?;
        let mut encoder = gpu.encoder();
        for (buffer, bytes, packed) in self.parts(Per::Page) {
            encoder.copy_buffer_to_buffer(buffer, u64::from(from) * bytes, &between, packed, bytes);
        }
        for (buffer, bytes, packed) in self.parts(Per::Page) {
            encoder.copy_buffer_to_buffer(&between, packed, buffer, u64::from(to) * bytes, bytes);
        }
        gpu.submit(encoder.finish()).map(drop)
    }

    fn new_copy(&mut self, gpu: &Gpu) -> Result<Option<wgpu::Buffer>> {
        let size = self.size(Per::Sequence);
        (size > 0).then(|| self.shelf.spare.take().map_or_else(|| copy_buffer(gpu, size), Ok)).transpose()
    }

    /// The bytes of one page or sequence.
    pub(super) fn size(&self, per: Per) -> u64 {
        self.buffers.iter().filter(|(state, _)| state.per == per).map(|(state, _)| state.bytes as u64).sum()
    }

    /// Each buffer, its bytes for one page or sequence, and where those start when all are packed together.
    fn parts(&self, per: Per) -> impl Iterator<Item = (&wgpu::Buffer, u64, u64)> {
        self.buffers.iter().filter(move |(state, _)| state.per == per).scan(0, |end, (state, buffer)| {
            let bytes = state.bytes as u64;
            *end += bytes;
            Some((buffer.as_ref()?, bytes, *end - bytes))
        })
    }
}

fn copy_buffer(gpu: &Gpu, size: u64) -> Result<wgpu::Buffer> {
    gpu.buffer("saved state", size as usize, wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST)
}
