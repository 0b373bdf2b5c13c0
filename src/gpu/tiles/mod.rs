//! How a matrix product is spread over threads, per format, shape and device.

mod defaults;

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

pub use defaults::WIDE_CORES;

use crate::graph::UNIT;
use crate::quant::Format;

/// Sums that a thread can keep in registers.
const MOST_SUMS: usize = 32;
/// Partial sums that fit workgroup memory beside the codebooks.
const MOST_PARTS: usize = 3072;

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
    /// Experts per token.
    pub experts: usize,
    /// Whether it is the first to read a norm.
    pub normed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tile {
    /// Threads on a row. It alone sets the order of sums, so a site keeps it for every window size.
    pub lanes: usize,
    /// Rows that those threads take.
    pub rows: usize,
    /// Sets of such threads in a workgroup; for a fused down product, on each expert.
    pub teams: usize,
    /// The most tokens that share the decoding of a unit.
    pub group: usize,
    /// A dense product measures its input's RMS, gate/up routes, or down combines. Experts are then not grouped.
    pub fused: bool,
    /// Codebooks are copied to workgroup memory.
    pub staged: bool,
    /// Two teams of a dense product take turns thread by thread, so that a subgroup loads half as much input.
    pub paired: bool,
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

    /// Lane counts that cover a row in one step or a few, with hardly a lane idle, and the usual powers of two.
    fn lane_counts(&self) -> Vec<usize> {
        let most = if self.stage == Stage::Down { (1024 / self.experts).min(256) } else { 384 / self.streams };
        let even = [1, 2, 3, 5, 8].map(|steps| lanes_for(self.units().div_ceil(steps)));
        let usual =
            [8, 16, 32].into_iter().filter(|&lanes| 5 * self.units() >= 3 * self.units().next_multiple_of(lanes));
        let mut counts: Vec<_> =
            even.into_iter().chain(usual).filter(|lanes| (8..=most.min(even[0].max(8))).contains(lanes)).collect();
        counts.extend((self.stage == Stage::Down || counts.is_empty()).then_some(4));
        counts.sort_unstable();
        counts.dedup();
        counts
    }

    /// Teams that make workgroups of 128 to 1,024 threads, in whole subgroups if that takes few more.
    fn team_counts(&self, lanes: usize, fused: bool) -> Vec<usize> {
        let team = lanes * self.streams;
        if fused && self.stage == Stage::Down {
            return [1, 2, 3, 4, 5, 8]
                .into_iter()
                .filter(|&teams| teams == 1 || teams * team * self.experts <= 800)
                .collect();
        }
        let whole = 32 >> team.trailing_zeros().min(5);
        let mut counts = [128_usize, 160, 256, 320, 384, 512, 640, 960]
            .map(|threads| {
                let teams = threads.div_ceil(team);
                Some(teams.next_multiple_of(whole)).filter(|teams| teams * team <= threads.max(384)).unwrap_or(teams)
            })
            .to_vec();
        counts.retain(|teams| teams * team <= 1024);
        counts.sort_unstable();
        counts.dedup();
        counts
    }

    /// Every tile worth trying for windows of up to `capacity` tokens.
    pub fn candidates(&self, capacity: usize) -> Vec<Tile> {
        let groups = [1, 2, 4, 8].into_iter().filter(|&group| group == capacity || (2..capacity).contains(&group));
        let mut modes: Vec<_> = groups.clone().map(|group| (false, group)).collect();
        if self.stage != Stage::Dense {
            modes.push((true, 1));
        } else if self.normed {
            modes.extend(groups.map(|group| (true, group)));
        }
        let mut tiles = Vec::new();
        for lanes in self.lane_counts() {
            for &(fused, group) in &modes {
                for teams in self.team_counts(lanes, fused) {
                    for rows in [1, 2, 4, 5, 8] {
                        let tile = Tile { lanes, rows, teams, group, fused, ..Tile::PLAIN };
                        if (rows == 1 && teams == self.team_counts(lanes, fused)[0]) || self.has_room_for(&tile) {
                            tiles.push(tile);
                            tiles.extend(self.has_codebook().then_some(Tile { staged: true, ..tile }));
                        }
                    }
                }
            }
        }
        let pairs = tiles.iter().filter(|tile| self.can_pair(tile)).map(|&tile| Tile { paired: true, ..tile });
        tiles.extend(pairs.collect::<Vec<_>>());
        tiles
    }

    /// Pairing pays only where the input is many tokens.
    fn can_pair(&self, tile: &Tile) -> bool {
        self.stage == Stage::Dense && tile.group > 1 && tile.teams.is_multiple_of(2) && !tile.lanes.is_multiple_of(32)
    }

    /// Whether two tiles differ only in their workgroups' size, or in one other way at about the same size.
    pub fn are_neighbours(&self, a: &Tile, b: &Tile) -> bool {
        let modes = (a.group, a.fused) != (b.group, b.fused);
        let changes = [a.lanes != b.lanes, a.rows != b.rows, modes, a.staged != b.staged, a.paired != b.paired];
        let [a, b] = [a, b].map(|tile| self.threads(tile));
        match changes.into_iter().filter(|&changed| changed).count() {
            0 => true,
            1 => 5 * a.abs_diff(b) <= a.max(b),
            _ => false,
        }
    }

    /// In a workgroup.
    fn threads(&self, tile: &Tile) -> usize {
        let experts = if tile.fused && self.stage == Stage::Down { self.experts } else { 1 };
        experts * tile.teams * self.streams * tile.lanes
    }

    fn has_room_for(&self, tile: &Tile) -> bool {
        let strands = tile.rows * self.matrices;
        let parts = self.threads(tile) / tile.run(4);
        strands <= 8 && strands * tile.group <= MOST_SUMS && parts * strands * tile.group <= MOST_PARTS
    }
}

/// At least `units` and at most a tenth more, with as large a power of two in it as that allows.
pub fn lanes_for(units: usize) -> usize {
    let padded = [32, 16, 8, 4].map(|run| units.next_multiple_of(run));
    padded.into_iter().find(|&lanes| 10 * lanes <= 11 * units).unwrap_or(units.next_multiple_of(2))
}

impl Tile {
    pub(super) const PLAIN: Self =
        Self { lanes: 32, rows: 1, teams: 1, group: 1, fused: false, staged: false, paired: false };

    /// Lanes that shuffles can sum.
    pub(super) fn run(&self, subgroup: usize) -> usize {
        subgroup.min(1 << self.lanes.trailing_zeros())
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
        f.write_str(if self.normed { ", normed" } else { "" })
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{},{},{}", self.lanes, self.rows, self.teams)?;
        if self.group > 1 {
            write!(f, " by {}", self.group)?;
        }
        let flags = [(self.fused, " fused"), (self.staged, " staged"), (self.paired, " paired")];
        flags.into_iter().filter(|&(is_set, _)| is_set).try_for_each(|(_, name)| f.write_str(name))
    }
}
