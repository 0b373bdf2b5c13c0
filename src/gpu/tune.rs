//! Measures tiles on the GPU at hand, inside a real model, and caches the winners.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rayon::prelude::*;

use super::program::capacity;
use super::record;
use super::tiles::{Site, Stage, Tile, Tiles};
use super::{Gpu, GpuExecutor, Kernels, Settings, launch};
use crate::executor::{Executor, Id, Sampling, Token, Want, Window};
use crate::graph::{Graph, Op, Source};
use crate::{Progress, Result};

const CAPACITIES: [usize; 4] = [1, 2, 4, 8];
/// Windows timed per candidate.
const ROUNDS: usize = 5;
/// Steps from a default tile.
const MOST_MOVES: usize = 3;
const WARM_UP: Duration = Duration::from_millis(500);
/// A candidate must take at most this share of the time of the tile in use, so that noise changes nothing.
const MARGIN: f64 = 0.98;

/// What tuning chose for one product and window size.
#[derive(Clone, Debug)]
pub struct Tuned {
    /// The product's stage, formats and shape.
    pub site: String,
    /// The window size.
    pub tokens: usize,
    /// Lanes per row, rows per team and teams per workgroup.
    pub tile: String,
    /// Per window, with the default tile.
    pub before: Duration,
    /// Per window, with the chosen tile.
    pub after: Duration,
}

pub(super) fn load(gpu: &Gpu, cache: &Path) -> Tiles {
    record::load(gpu, &cache.join("tiles"))
}

fn save(gpu: &Gpu, cache: &Path, tuned: Tiles) -> Result<()> {
    let mut tiles = load(gpu, cache);
    tiles.extend(tuned);
    record::save(gpu, &cache.join("tiles"), &tiles)
}

/// Tunes every product of a graph for every window size, and adds the winners to the cache.
pub fn tune(
    gpu: &Gpu,
    graph: Arc<Graph>,
    settings: &Settings,
    cache: &Path,
    progress: &mut dyn FnMut(Progress),
) -> Result<Vec<Tuned>> {
    let mut executor = GpuExecutor::new(gpu, graph.clone(), settings, progress)?;
    let mut report = Vec::new();
    let mut chosen = Tiles::default();
    for (done, capacity) in (0..).zip(CAPACITIES) {
        executor.kernels().set_tiles(Tiles::default());
        executor.warm_up(&graph, capacity)?;
        let defaults = executor.time_sites(&graph, capacity)?;
        // One token settles the lanes, which larger windows must keep.
        for stage in [Stage::Dense, Stage::GateUp, Stage::Down] {
            for (site, (tile, after)) in executor.climb(&graph, capacity, stage, &mut chosen)? {
                let (before, tile) = (defaults[&site], tile.to_string());
                report.push(Tuned { site: site.to_string(), tokens: capacity, tile, before, after });
            }
        }
        progress(Progress { stage: crate::Stage::Tune, done: done + 1, total: CAPACITIES.len() as u64 });
    }
    save(gpu, cache, chosen)?;
    Ok(report)
}

impl Kernels {
    /// Compiles, on all cores, what windows of `tokens` could need with each choice of tiles.
    pub fn precompile(&mut self, gpu: &Gpu, graph: &Graph, choices: &[Tiles], tokens: usize) -> Result<()> {
        let variants = |tiles| {
            let launches = launch::plan(graph, gpu.target, tiles, capacity(tokens))?.launches.into_iter();
            Ok(launches.map(|launch| (launch.variant(), launch)).collect())
        };
        let variants: Vec<HashMap<_, _>> = choices.par_iter().map(variants).collect::<Result<_>>()?;
        self.pipelines.compile(gpu, variants.iter().flatten(), false)
    }
}

impl Gpu {
    /// Repeats `run` until the GPU's clock is up. It drops within moments of idling, as while the first run compiles.
    pub fn warm_up<T>(&self, mut run: impl FnMut() -> Result<T>) -> Result<()> {
        run()?;
        let start = Instant::now();
        while start.elapsed() < WARM_UP && !self.info().software {
            run()?;
        }
        Ok(())
    }
}

impl GpuExecutor {
    /// As [`Gpu::warm_up`], with windows of `tokens`.
    pub fn warm_up(&mut self, graph: &Graph, tokens: usize) -> Result<()> {
        let window = random_window(graph, tokens, 0);
        self.gpu.clone().warm_up(|| self.run(window.clone()))
    }

    /// Moves each site of a stage to its fastest neighbouring tile while that pays, and returns where they end.
    fn climb(
        &mut self,
        graph: &Graph,
        capacity: usize,
        stage: Stage,
        chosen: &mut Tiles,
    ) -> Result<BTreeMap<Site, (Tile, Duration)>> {
        let (mut best, mut settled) = (BTreeMap::new(), BTreeSet::new());
        for _ in 0..MOST_MOVES {
            self.kernels().set_tiles(chosen.clone());
            let trials = self.try_tiles(graph, capacity, |site, current, tile| {
                site.stage == stage
                    && !settled.contains(site)
                    && site.are_neighbours(current, tile)
                    && (capacity == 1 || tile.lanes == current.lanes)
            })?;
            for (site, times) in trials {
                let fastest = times.iter().min_by_key(|(_, time)| *time);
                let better = fastest.filter(|(_, time)| *time < times[0].1.mul_f64(MARGIN));
                settled.extend(better.is_none().then(|| site.clone()));
                let &(tile, time) = better.unwrap_or(&times[0]);
                chosen.set(&site, capacity, tile);
                best.insert(site, (tile, time));
            }
        }
        Ok(best)
    }

    /// Times each site's `wanted` candidates, given the site, its current tile and the candidate.
    /// The current tile comes first. Sites are independent, so all try their n-th candidate in the same windows.
    pub fn try_tiles(
        &mut self,
        graph: &Graph,
        tokens: usize,
        wanted: impl Fn(&Site, &Tile, &Tile) -> bool,
    ) -> Result<BTreeMap<Site, Vec<(Tile, Duration)>>> {
        let capacity = capacity(tokens);
        let original = self.kernels().tiles().clone();
        let mut trials = BTreeMap::new();
        for (site, current) in self.sites(tokens)? {
            let mut tiles = site.candidates(capacity);
            tiles.retain(|tile| wanted(&site, &current, tile));
            if !tiles.is_empty() {
                let others = tiles.into_iter().filter(|&tile| tile != current);
                trials.insert(
                    site,
                    std::iter::once(current).chain(others).map(|tile| (tile, Duration::ZERO)).collect::<Vec<_>>(),
                );
            }
        }
        if trials.is_empty() {
            return Ok(trials);
        }
        let rounds: Vec<_> = (0..trials.values().map(Vec::len).max().unwrap_or(0))
            .map(|round| {
                let mut tiles = original.clone();
                for (site, candidates) in trials.iter().filter(|(_, candidates)| round < candidates.len()) {
                    tiles.set(site, capacity, candidates[round].0);
                }
                tiles
            })
            .collect();
        let gpu = self.gpu.clone();
        self.kernels().precompile(&gpu, graph, &rounds, tokens)?;
        self.warm_up(graph, tokens)?;
        for (round, tiles) in rounds.into_iter().enumerate() {
            self.kernels().set_tiles(tiles);
            let times = self.time_sites(graph, tokens)?;
            for (site, candidates) in trials.iter_mut().filter(|(_, candidates)| round < candidates.len()) {
                candidates[round].1 = times[site];
            }
        }
        self.kernels().set_tiles(original);
        Ok(trials)
    }

    /// The median time that each site takes in a window, with the route or combine that it could have fused.
    fn time_sites(&mut self, graph: &Graph, tokens: usize) -> Result<BTreeMap<Site, Duration>> {
        let mut rounds: BTreeMap<Site, [Duration; ROUNDS]> = BTreeMap::new();
        for round in 0..ROUNDS {
            let launches = self.profile_sites(&random_window(graph, tokens, round as u64))?;
            for (timing, site) in launches {
                if let Some(site) = site {
                    rounds.entry(site).or_default()[round] += timing.time;
                }
            }
        }
        let median = |(site, mut times): (Site, [Duration; ROUNDS])| (site, *times.select_nth_unstable(ROUNDS / 2).1);
        Ok(rounds.into_iter().map(median).collect())
    }
}

/// A window that starts sequence 0 with random ids and inputs.
pub fn random_window(graph: &Graph, tokens: usize, seed: u64) -> Window {
    let mut rng = fastrand::Rng::with_seed(seed);
    let (mut vocabulary, mut input_width) = (1, 0);
    for op in &graph.ops {
        match op {
            Op::Embed(embed) => vocabulary = embed.table.rows as u32,
            Op::Feed(feed) if matches!(feed.source, Source::Caller) => input_width += feed.out.width,
            _ => {}
        }
    }
    let token =
        |position| Token { id: Id::Known(rng.u32(..vocabulary)), sequence: 0, position, sampling: Sampling::GREEDY };
    let tokens: Vec<_> = (0..tokens).map(token).collect();
    let input = (0..tokens.len() * input_width).map(|_| 3.4 * (rng.f32() - 0.5)).collect();
    Window { tokens, want: Want::Values, input }
}
