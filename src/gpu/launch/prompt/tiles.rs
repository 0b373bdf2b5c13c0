//! How a chunk's products and attention are spread over threads. None of it changes a result on a device.
//!
//! On an H100, all workgroups of a multiprocessor share 48 KiB of workgroup memory. So a tile just above 24 KiB
//! takes half as long again as one just below, and staging a codebook or a second step costs more than it gains.

use serde::Serialize;

use crate::gpu::plan::{MatrixUnit, Target};

/// Of `wgsl/prompt/multiply.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct ProductTile {
    pub inputs: usize,
    pub rows: usize,
    /// Columns decoded at a time.
    pub depth: usize,
    pub threads: usize,
}

/// Of `wgsl/prompt/attend.wgsl`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct AttentionTile {
    pub rows: usize,
    pub entries: usize,
    pub threads: usize,
}

/// A workgroup's teams, as a grid over its fragments. Any further teams only load.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Teams {
    pub down: usize,
    pub across: usize,
}

const fn tile(inputs: usize, rows: usize, depth: usize, threads: usize) -> ProductTile {
    ProductTile { inputs, rows, depth, threads }
}

impl ProductTile {
    /// For `tokens` tokens and `rows` rows in all.
    pub fn dense(unit: MatrixUnit, tokens: usize, rows: usize) -> Self {
        if !unit.is_large() {
            return tile(if tokens <= 32 { 32 } else { 64 }, 64, 64, 128);
        }
        // The largest that still gives most cores a workgroup.
        let fills = |&(tile, least): &(Self, usize)| tokens / tile.inputs * rows.div_ceil(tile.rows) >= least;
        let tiles = [(tile(128, 128, 64, 256), 80), (tile(128, 32, 128, 128), 128)];
        tiles.into_iter().find(fills).map_or(tile(32, 32, 128, 128), |(tile, _)| tile)
    }

    /// For experts that have `mean` inputs each.
    pub fn experts(unit: MatrixUnit, mean: usize) -> Self {
        match (unit.is_large(), mean) {
            (false, ..32) => tile(32, 64, 64, 128),
            (false, _) => tile(64, 64, 64, 128),
            (true, ..24) => tile(32, 128, 64, 256),
            (true, ..64) => tile(64, 128, 32, 128),
            (true, _) => tile(128, 128, 64, 256),
        }
    }

    /// The lengths of span that get code of their own, so that a short one wastes less.
    pub fn bodies(&self, unit: MatrixUnit) -> Vec<usize> {
        let step = (self.teams(unit).down * unit.side).max(self.inputs / if unit.is_large() { 4 } else { 2 });
        (step..=self.inputs).step_by(step).collect()
    }

    /// As square a share for each team as there can be.
    pub fn teams(&self, unit: MatrixUnit) -> Teams {
        let mut teams = Teams { down: 1, across: 1 };
        while teams.down * teams.across * unit.team < self.threads {
            let (inputs, rows) = (self.inputs / teams.down, self.rows / teams.across);
            match inputs.max(rows) {
                most if most == unit.side => break,
                most if most == rows => teams.across *= 2,
                _ => teams.down *= 2,
            }
        }
        teams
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
