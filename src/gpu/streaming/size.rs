//! Filling the arena, and making it shrink and grow.

use super::Streamer;
use crate::Result;
use crate::experts::{Division, Urgency};
use crate::gpu::memory::{Arena, PADDING, Store};

/// Experts that are read at a time while the arena is filled.
const WARMED: usize = 64;
/// Unless asked, the arena grows only by at least this fraction, since that copies it.
const LEAST_GROWTH: u64 = 16;

impl Streamer {
    /// Of the arena.
    pub fn bytes(&self) -> u64 {
        self.cache.division.bytes(&self.cache.slots())
    }

    /// Whether only the cap keeps the arena from being larger.
    pub fn is_squeezed(&self) -> bool {
        self.fitted < self.room(u64::MAX)
    }

    /// What the arena takes at most, where the cap leaves it `spare` bytes.
    pub fn room(&self, spare: u64) -> u64 {
        spare.min(self.settings.arena).min(self.limit).max(self.least)
    }

    /// About the bytes that [`open`](Self::open) will read.
    pub fn first_bytes(&self) -> u64 {
        self.cache.division.bytes(&self.cache.division.divide(self.fitted))
    }

    /// Makes the arena and fills it with the likeliest experts. `progress` is told the bytes read so far.
    pub fn open(&mut self, spare: u64, progress: &mut dyn FnMut(u64)) -> Result<Arena> {
        self.fitted = self.room(spare);
        let mut arena = Arena::new(&self.gpu, &self.layers, self.cache.division.pool_of.clone())?;
        for (pool, slots) in self.cache.division.divide(self.fitted).into_iter().enumerate() {
            self.resize(&mut arena, pool, slots)?;
            for batch in self.cache.worth_warming(pool).chunks(WARMED) {
                for run in batch.chunk_by(|a, b| a.0 == b.0) {
                    let experts: Vec<_> = run.iter().map(|&(_, expert)| expert).collect();
                    // SAFETY: everything is pinned.
                    unsafe { self.fetch(&arena, run[0].0, &experts, Urgency::Needed, |_, _| true) };
                }
                self.drain()?;
                // That frees the staging memory, where there is any.
                self.gpu.finish()?;
                self.bytes_warmed = self.reader.bytes_read();
                progress(self.bytes_warmed);
            }
        }
        let experts: usize = self.layers.iter().map(|layer| layer.experts).sum();
        self.trouble = 1.0 - self.cache.slots().iter().sum::<usize>() as f32 / experts as f32;
        self.check_files().map(|()| arena)
    }

    /// Makes the arena keep to `spare` bytes, or take back what has been freed.
    pub fn fit(&mut self, arena: &mut Arena, spare: u64) -> Result<()> {
        let (room, bytes) = (self.room(spare), self.bytes());
        let has_all_pools = !self.cache.slots().contains(&0);
        if has_all_pools && bytes <= room && room <= self.fitted + bytes / LEAST_GROWTH {
            return Ok(());
        }
        self.resize_all(arena, room)
    }

    pub fn set_limit(&mut self, arena: &mut Arena, spare: u64, limit: u64) -> Result<()> {
        self.limit = limit;
        self.save_usage();
        let room = self.room(spare);
        self.resize_all(arena, room)
    }

    fn resize_all(&mut self, arena: &mut Arena, room: u64) -> Result<()> {
        self.drain()?;
        self.fitted = room;
        let (present, fresh) =
            (&self.cache.division, Division::new(&self.layers, room, self.gpu.target.binding_limit - PADDING));
        // Every pool must hold a window's experts, and should stay small, so a great change needs other pools.
        let slots = if room < present.least_bytes() || fresh.pools.len() >= 2 * present.pools.len() {
            self.gpu.finish()?;
            arena.replace_pools(fresh.pool_of.clone());
            self.gpu.finish()?;
            self.cache.restart(fresh);
            self.cache.division.divide(room)
        } else {
            present.adjust(self.cache.slots(), room)
        };
        for (pool, (old, new)) in self.cache.slots().into_iter().zip(slots).enumerate() {
            if new != old {
                self.resize(arena, pool, new).inspect_err(|_| {
                    // Its parts may no longer agree on the slots, but each has room for this many.
                    self.cache.resize(pool, 0);
                    self.cache.resize(pool, old.min(new));
                    self.limit = self.limit.min(self.bytes());
                })?;
            }
        }
        Ok(())
    }

    /// Moves a pool to new buffers, one part at a time. No read may be under way.
    fn resize(&mut self, arena: &mut Arena, pool: usize, slots: usize) -> Result<()> {
        arena.generation += 1;
        let moves = self.cache.resize(pool, slots);
        for (part, &bytes) in self.cache.division.pools[pool].part_bytes.iter().enumerate() {
            let new = Store::new(&self.gpu, "experts", slots * bytes, self.guarded)?;
            let Some(store) = arena.pools[pool].get_mut(part) else {
                arena.pools[pool].push(new);
                continue;
            };
            let mut encoder = self.gpu.encoder();
            for run in moves.chunk_by(|a, b| (a.0 + 1, a.1 + 1) == *b) {
                let [from, to, size] = [run[0].0, run[0].1, run.len()].map(|slots| (slots * bytes) as u64);
                encoder.copy_buffer_to_buffer(store.buffer(), from, new.buffer(), to, size);
            }
            self.gpu.wait(self.gpu.submit(encoder.finish())?)?;
            // Outdated bind groups still hold it.
            std::mem::replace(store, new).buffer().destroy();
            self.gpu.finish()?;
        }
        Ok(())
    }
}
