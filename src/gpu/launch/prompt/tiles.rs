//! How a chunk's products and attention are spread over threads. None of it changes a result on a device.
//!
//! On an H100, all workgroups of a multiprocessor share 48 KiB of workgroup memory. Tiles stay under 24 KiB, so that
//! at least two take turns on it.

use serde::Serialize;

use crate::gpu::plan::{MatrixUnit, Target};

/// Of `wgsl/prompt/multiply.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ProductTile {
    pub inputs: usize,
    pub rows: usize,
    /// Columns of the inputs that are staged at a time: 64 or 128. For half the inputs or fewer, it is 128.
    pub reach: usize,
    pub threads: usize,
    /// Whether all of the last group of columns has code of its own, and not only its end. It compiles more slowly.
    pub peels_group: bool,
}

/// Of `wgsl/prompt/attend.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct AttentionTile {
    pub rows: usize,
    pub entries: usize,
    pub threads: usize,
}

/// The teams of an attention tile, as a grid over its fragments.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Teams {
    pub down: usize,
    pub across: usize,
}

/// For 16×16 fragments: four teams.
const fn large(inputs: usize, rows: usize, reach: usize) -> ProductTile {
    ProductTile { inputs, rows, reach, threads: 128, peels_group: true }
}

impl ProductTile {
    /// For `tokens` tokens and `rows` rows in all. It has no more inputs than a plan for so many has room for.
    pub fn dense(unit: MatrixUnit, tokens: usize, rows: usize) -> Self {
        if !unit.is_large() {
            return Self::small(unit, tokens > 32);
        }
        // The largest that still gives every core work.
        let fills = |&(tile, least): &(Self, usize)| tokens / tile.inputs * rows.div_ceil(tile.rows) >= least;
        let tiles = [
            (large(128, 128, 64), 160),
            (large(64, 128, 64), 176),
            (large(128, 64, 64), 160),
            (large(64, 64, 128), 100),
        ];
        tiles.into_iter().find(fills).map_or(large(32, 64, 128), |(tile, _)| tile)
    }

    /// For experts that have `mean` inputs each.
    pub fn experts(unit: MatrixUnit, mean: usize) -> Self {
        match (unit.is_large(), mean) {
            (false, _) => Self::small(unit, mean >= 32),
            (true, ..24) => large(32, 128, 64),
            (true, ..64) => large(64, 128, 64),
            (true, _) => large(128, 128, 64),
        }
    }

    /// For 8×8 fragments. Narrow teams, whose threads hold several units of a block, take only one.
    fn small(unit: MatrixUnit, is_long: bool) -> Self {
        let threads = unit.team * if unit.team == 32 { 4 } else { 8 };
        // Teams of 8 are a software adapter's, where compiling takes longer than running.
        Self {
            inputs: if is_long && unit.team > 8 { 64 } else { 32 },
            rows: 64,
            reach: 64,
            threads,
            peels_group: false,
        }
    }

    /// The lengths of span that get code of their own, so that a short one wastes less.
    pub fn bodies(&self, unit: MatrixUnit) -> Vec<usize> {
        let step = unit.side.max(self.inputs / if unit.is_large() { 4 } else { 2 });
        (step..=self.inputs).step_by(step).collect()
    }
}

impl AttentionTile {
    /// For heads of `size`. A tile that `gathers` has the heads of one token only.
    pub fn new(target: Target, size: usize, gathers: bool) -> Self {
        let unit = target.matrices;
        let (rows, entries) = match (unit.is_large(), gathers) {
            (true, true) => (16, 32),
            (true, false) => (64, 32),
            (false, true) => (16, 32),
            (false, false) => (32, 32),
        };
        let most = if unit.is_large() && size > 128 && !gathers { 256 } else { 128 };
        let fragments = rows / unit.side * entries / unit.side;
        Self { rows, entries, threads: most.min(rows * target.subgroup).min(fragments * unit.team) }
    }

    /// Teams take rows first, since those that share rows all hold their queries.
    pub fn teams(&self, unit: MatrixUnit) -> Teams {
        let count = self.threads / unit.team;
        let down = count.min(self.rows / unit.side);
        Teams { down, across: count / down }
    }
}
