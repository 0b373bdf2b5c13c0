//! How a matrix product is spread over threads, per format, shape and device.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::executor::MAX_WINDOW;
use crate::graph::UNIT;
use crate::quant::Format;

/// Sums that a thread can keep in registers.
const MOST_SUMS: usize = 32;

/// A family of GPUs that share default tiles.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Class {
    /// Few cores: Apple's, and other integrated or software adapters.
    Apple,
    /// Discrete cards, which need very many threads to fill them.
    Wide,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Stage {
    Dense,
    GateUp,
    Down,
}

/// The shape of a product.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Site {
    pub stage: Stage,
    pub formats: Vec<Format>,
    pub columns: usize,
    /// Separately normed parts of the input, each with its own lanes.
    pub streams: usize,
    /// Outputs per token, over all of its experts.
    pub rows: usize,
    /// Matrices that make one output.
    pub matrices: usize,
    /// Experts per token, the shared one included.
    pub experts: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tile {
    /// Threads on a row. It alone sets the order of sums, so a site keeps it for every window size.
    pub lanes: usize,
    /// Rows that those threads take.
    pub rows: usize,
    /// In a workgroup; for a fused down product, on each expert.
    pub threads: usize,
    /// The most tokens that share the decoding of an expert.
    pub group: usize,
    /// Gate/up routes for itself, or down combines as well. Tokens then share no decoding.
    pub fused: bool,
    /// Codebooks are copied to workgroup memory.
    pub staged: bool,
}

/// Tiles that replace the defaults, by site and window capacity.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tiles(BTreeMap<String, BTreeMap<usize, Tile>>);

impl Tiles {
    /// Sets a site's tile for a capacity. Its other capacities take the same lanes.
    pub fn set(&mut self, site: &Site, capacity: usize, tile: Tile) {
        let chosen = self.0.entry(site.to_string()).or_default();
        chosen.retain(|_, other| other.lanes == tile.lanes);
        chosen.insert(capacity, tile);
    }

    pub fn extend(&mut self, other: Self) {
        self.0.extend(other.0);
    }

    /// A tile that is not among the site's candidates, as from a damaged cache, is passed over.
    pub(super) fn get(&self, class: Class, site: &Site, capacity: usize) -> Tile {
        let chosen = self.0.get(&site.to_string());
        let lanes = chosen.and_then(|tiles| tiles.values().next()).map(|tile| tile.lanes);
        let lanes =
            lanes.filter(|lanes| site.lane_counts().contains(lanes)).unwrap_or_else(|| site.default_lanes(class));
        let tile = chosen.and_then(|tiles| tiles.get(&capacity)).copied();
        tile.filter(|tile| tile.lanes == lanes && site.candidates(capacity).contains(tile))
            .unwrap_or_else(|| site.default_tile(class, lanes, capacity))
    }
}

impl Site {
    fn units(&self) -> usize {
        self.columns / self.streams / UNIT
    }

    fn has_codebook(&self) -> bool {
        self.formats.iter().any(|format| !format.codebook().is_empty())
    }

    /// Lane counts that keep most lanes busy.
    fn lane_counts(&self) -> Vec<usize> {
        let most = if self.stage == Stage::Dense { 512 / self.streams } else { 32 };
        let busy = |&lanes: &usize| {
            lanes == 4 || (lanes <= most && 5 * self.units() >= 3 * self.units().next_multiple_of(lanes))
        };
        [4, 8, 16, 32, 64, 128, 256].into_iter().filter(busy).collect()
    }

    /// Every tile worth trying for windows of up to `capacity` tokens.
    pub fn candidates(&self, capacity: usize) -> Vec<Tile> {
        let mut modes = vec![(false, capacity)];
        if self.stage != Stage::Dense {
            modes.push((true, 1));
            modes.extend([2, 4].into_iter().filter(|&group| group < capacity).map(|group| (false, group)));
        }
        let mut tiles = Vec::new();
        for lanes in self.lane_counts() {
            for &(fused, group) in &modes {
                let thread_counts = if fused && self.stage == Stage::Down { [32, 64] } else { [128, 256] };
                for threads in thread_counts
                    .into_iter()
                    .filter(|threads| !fused || *threads > 64 || threads * self.experts <= 1024)
                {
                    for rows in
                        [1, 2, 4].into_iter().filter(|&rows| rows == 1 || rows * group * self.matrices <= MOST_SUMS)
                    {
                        for staged in [false, true].into_iter().filter(|&staged| !staged || self.has_codebook()) {
                            tiles.push(Tile { lanes, rows, threads, group, fused, staged });
                        }
                    }
                }
            }
        }
        tiles
    }

    fn default_lanes(&self, class: Class) -> usize {
        let counts = self.lane_counts();
        let nearest = |wanted: usize| counts.iter().rfind(|&&lanes| lanes <= wanted).copied().unwrap_or(4);
        let threads_to_fill = match class {
            Class::Apple => 1 << 13,
            Class::Wide => 1 << 16,
        };
        let usual = match (class, self.stage) {
            (Class::Apple, Stage::Down) => 8,
            (Class::Apple, Stage::GateUp)
                if self.formats.iter().any(|f| matches!(f, Format::IQ2_XS | Format::IQ3_S)) =>
            {
                16
            }
            (Class::Apple, _) => 32,
            (Class::Wide, Stage::Down) => 8,
            (Class::Wide, _) => 16,
        };
        nearest(usual.max(2 * threads_to_fill / (self.rows * self.streams)))
    }

    fn default_tile(&self, class: Class, lanes: usize, capacity: usize) -> Tile {
        let fused = match self.stage {
            Stage::Dense => false,
            // Routing in every workgroup pays only where cores would otherwise idle.
            Stage::GateUp => capacity == 1 && class == Class::Wide,
            Stage::Down => capacity == 1,
        };
        let group = if self.stage == Stage::Dense { capacity } else { capacity.min(MAX_WINDOW / 2) };
        let plentiful = class == Class::Apple || self.rows * lanes * self.streams >= 1 << 16;
        let rows = if plentiful && self.matrices == 1 { 2 } else { 1 };
        let threads = if fused && self.stage == Stage::Down { 32 } else { 128 };
        Tile { lanes, rows, threads, group, fused, staged: false }
    }
}

impl Tile {
    /// Teams, each on its own rows, in `threads`.
    pub(super) fn teams(&self, streams: usize) -> usize {
        self.threads.div_ceil(self.lanes * streams)
    }
}

impl fmt::Display for Site {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let stage = match self.stage {
            Stage::Dense => "dense",
            Stage::GateUp => "gate/up",
            Stage::Down => "down",
        };
        let formats: Vec<_> = self.formats.iter().map(|format| format.name()).collect();
        write!(f, "{stage} {} {}×{}", formats.join("+"), self.rows, self.columns)?;
        for (count, what) in [(self.matrices, "matrices"), (self.streams, "streams"), (self.experts, "experts")] {
            if count > 1 {
                write!(f, ", {count} {what}")?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{}", self.lanes, self.rows, self.threads)?;
        match (self.fused, self.group) {
            (true, _) => f.write_str(" fused")?,
            (false, 1) => {}
            (false, group) => write!(f, " by {group}")?,
        }
        f.write_str(if self.staged { " staged" } else { "" })
    }
}
