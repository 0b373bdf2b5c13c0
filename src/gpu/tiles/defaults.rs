//! The tiles in force until `moebius tune` finds better ones. docs/kernels.md says where they come from.

use super::{Class, Site, Stage, Tile};
use crate::executor::MAX_WINDOW;
use crate::quant::Format;

/// The multiprocessors over which a discrete card's workgroups are spread evenly, where that is possible.
pub const WIDE_CORES: usize = 132;
/// Rows that fill such a card many times over, as a vocabulary's do.
const HUGE: usize = 1 << 16;

impl Site {
    pub(super) fn default_lanes(&self, class: Class) -> usize {
        let sixteens = self.formats.iter().any(|format| matches!(format, Format::IQ2_XS | Format::IQ3_S));
        let wanted = match (class, self.stage) {
            (Class::Apple, Stage::Down) => 8,
            (Class::Apple, Stage::GateUp) if sixteens => 16,
            (Class::Apple, _) => 32.max((1 << 14) / (self.rows * self.streams)),
            (Class::Wide, Stage::Down) => (self.units() / 2).clamp(8, 32),
            (Class::Wide, Stage::GateUp) => 16.max((1 << 17) / self.rows),
            // Few rows fill the device only with many lanes on each.
            (Class::Wide, _) => 16.max((3 << 16) / (self.rows * self.streams)),
        };
        let counts = self.lane_counts();
        counts.iter().rfind(|&&lanes| lanes <= wanted).copied().unwrap_or(counts[0])
    }

    pub(super) fn default_tile(&self, class: Class, lanes: usize, capacity: usize) -> Tile {
        let (tile, strands) = match class {
            Class::Apple => (self.apple_tile(lanes, capacity), 2),
            Class::Wide => self.wide_tile(lanes, capacity),
        };
        let fits = |tile: &Tile| tile.rows * self.matrices <= strands && self.has_room_for(tile);
        let tile = [5, 4, 2].map(|rows| Tile { rows, ..tile }).into_iter().find(fits).unwrap_or(tile);
        if class == Class::Apple {
            return tile;
        }
        let tile = Tile { teams: self.wide_teams(tile, capacity), ..tile };
        Tile { paired: self.rows <= 4096 && capacity == MAX_WINDOW && self.can_pair(&tile), ..tile }
    }

    fn apple_tile(&self, lanes: usize, capacity: usize) -> Tile {
        let (fused, group) = match self.stage {
            Stage::Dense => (self.normed && capacity <= 2, capacity),
            Stage::Down if capacity == 1 => (true, 1),
            // Routing in every workgroup pays only where cores would otherwise idle.
            _ => (false, capacity.min(MAX_WINDOW / 2)),
        };
        Tile { lanes, teams: self.team_counts(lanes, fused)[0], group, fused, ..Tile::PLAIN }
    }

    /// With one row, and the most rows times matrices to take.
    fn wide_tile(&self, lanes: usize, capacity: usize) -> (Tile, usize) {
        let is_narrow = |bits: usize| self.formats.iter().any(|format| format.bytes(256) < 32 * bits);
        let (fused, group, strands) = match self.stage {
            Stage::Dense if self.rows >= HUGE => {
                (capacity <= 2, capacity, capacity.clamp(1 + usize::from(is_narrow(8)), 4))
            }
            Stage::Dense if self.rows > 4096 => (capacity <= 2, capacity, capacity.min(2)),
            // The input of several streams outweighs a multiprocessor's share of the weights.
            Stage::Dense if self.streams > 1 && capacity == MAX_WINDOW => (true, 2, 5),
            // A small product spends its time fetching its code, which grows with the sums of a thread.
            Stage::Dense => (true, capacity.min((8 / self.matrices.max(2)).max(1)), if capacity < 4 { 1 } else { 2 }),
            Stage::GateUp if capacity == MAX_WINDOW => (false, 2, 2),
            Stage::GateUp => (true, 1, 2 * capacity.min(2)),
            // Narrow formats have more arithmetic to a byte, and need the input for more rows.
            Stage::Down => (true, 1, (1 + usize::from(is_narrow(4))) * if matches!(capacity, 2 | 4) { 2 } else { 1 }),
        };
        let fused = fused && (self.normed || self.stage != Stage::Dense);
        let group = 1 << group.ilog2();
        let small = self.formats.iter().all(|format| format.codebook().len() <= 2048);
        let staged = (self.stage != Stage::GateUp || !fused) && self.has_codebook() && small;
        (Tile { lanes, teams: self.team_counts(lanes, fused)[0], group, fused, staged, ..Tile::PLAIN }, strands)
    }

    /// The largest workgroups among those that leave the busiest multiprocessor about the least to do.
    fn wide_teams(&self, tile: Tile, capacity: usize) -> usize {
        let counts = self.team_counts(tile.lanes, tile.fused);
        let most_threads = match self.stage {
            Stage::Dense if (4097..HUGE).contains(&self.rows) && capacity == MAX_WINDOW => 512,
            Stage::Dense if self.rows >= HUGE && capacity == 1 => 160,
            Stage::Dense if self.rows > 4096 => 128,
            Stage::Dense if self.streams == 1 && capacity < 4 => 160,
            Stage::Dense => 1024,
            Stage::GateUp if tile.fused => 384,
            Stage::GateUp => 128,
            Stage::Down if capacity == 1 => 800,
            Stage::Down if capacity == MAX_WINDOW => 400,
            Stage::Down => 512,
        };
        let fits = |&teams: &usize| {
            let threads = self.threads(&Tile { teams, ..tile });
            // A long product keeps a multiprocessor's four schedulers equally busy only with whole fours of subgroups.
            let is_even = threads.is_multiple_of(128) || self.stage != Stage::GateUp;
            is_even && threads <= most_threads && self.has_room_for(&Tile { teams, ..tile })
        };
        let load = |teams: usize| {
            let (rows, repeats) = match self.stage {
                Stage::GateUp => (self.rows / self.experts, self.experts * capacity),
                _ => (self.rows / self.experts, capacity / tile.group),
            };
            (rows.div_ceil(teams * tile.rows) * repeats).div_ceil(WIDE_CORES) * teams
        };
        let fitting: Vec<_> = counts.iter().copied().filter(fits).collect();
        let least = fitting.iter().copied().map(load).min().unwrap_or(0);
        fitting.into_iter().rfind(|&teams| 20 * load(teams) <= 21 * least).unwrap_or(counts[0])
    }
}
