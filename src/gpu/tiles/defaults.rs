//! The tiles in force until `moebius tune` finds better ones. docs/kernels.md says where they come from.

use super::{Class, Site, Stage, Tile};
use crate::executor::MAX_WINDOW;
use crate::quant::Format;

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
            (Class::Wide, _) => {
                16.max((if self.rows <= 4096 { 1 << 19 } else { 3 << 16 }) / (self.rows * self.streams))
            }
        };
        let counts = self.lane_counts();
        counts.iter().rfind(|&&lanes| lanes <= wanted).copied().unwrap_or(counts[0])
    }

    pub(super) fn default_tile(&self, class: Class, lanes: usize, capacity: usize) -> Tile {
        // A small matrix stays in the cache, and more workgroups hide more latency.
        let cached = class == Class::Wide && self.rows <= 2048;
        let fused = match self.stage {
            Stage::Dense => self.normed && (capacity <= 2 || cached),
            // Routing in every workgroup pays only where cores would otherwise idle.
            Stage::GateUp => class == Class::Wide,
            Stage::Down => capacity == 1 || class == Class::Wide,
        };
        let group = if self.stage == Stage::Dense {
            if cached { capacity.min(if capacity == MAX_WINDOW { 4 } else { 2 }) } else { capacity }
        } else if fused {
            1
        } else {
            capacity.min(MAX_WINDOW / 2)
        };
        let strands = match (class, self.stage) {
            (Class::Apple, _) => 2,
            (Class::Wide, Stage::Dense) if capacity == 1 || cached => {
                1 + usize::from(self.rows >= 1 << 14 && self.formats.iter().any(|format| format.bytes(256) < 256))
            }
            (Class::Wide, Stage::Dense) => capacity.clamp(2, 4),
            (Class::Wide, Stage::GateUp) => 2 * capacity.min(2),
            // Narrow formats have more arithmetic to a byte, and need the input for more rows.
            (Class::Wide, Stage::Down) => capacity.min(2) * if self.formats[0].bytes(256) < 128 { 2 } else { 1 },
        };
        let counts = self.team_counts(lanes, fused);
        // A fused down product ends on few threads, which more rows to a workgroup keep busier.
        let most = if class == Class::Wide && fused && self.stage == Stage::Down { 50 / lanes } else { 0 };
        let teams = *counts.iter().rfind(|&&teams| teams <= most).unwrap_or(&counts[0]);
        let small = |format: &Format| format.codebook().len() <= 2048;
        let staged =
            class == Class::Wide && self.stage == Stage::Dense && self.has_codebook() && self.formats.iter().all(small);
        let tile = |rows| Tile { lanes, rows, teams, group, fused, staged };
        let fitting = [8, 4, 2]
            .map(tile)
            .into_iter()
            .find(|tile| tile.rows * self.matrices <= strands && self.has_room_for(tile));
        fitting.unwrap_or(tile(1))
    }
}
