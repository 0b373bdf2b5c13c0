//! Times a graph's stages, alone or paired with other kernels.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use moebius::Result;
use moebius::executor::{Executor, Window};
use moebius::gpu::{Gpu, GpuExecutor, Kernels, Router, Settings, Site, random_window};
use moebius::graph::Graph;

/// Stands for the window's wall clock among the stages.
const WHOLE: &str = "whole window";

pub struct Bench<'a> {
    pub executor: GpuExecutor,
    pub graph: &'a Graph,
    pub baselines: Vec<(PathBuf, Kernels)>,
    pub bandwidth: f64,
    pub rounds: usize,
    /// Positions that are cached before each window.
    pub depth: usize,
}

#[derive(Default)]
struct Stage {
    seconds: f64,
    bytes: usize,
    dispatches: usize,
    sites: BTreeSet<Site>,
}

type Round = BTreeMap<String, Stage>;

impl Bench<'_> {
    /// With `shared`, all tokens have the same input, and so the same experts.
    fn window(&self, tokens: usize, shared: bool, seed: usize) -> Window {
        let mut window = random_window(self.graph, tokens, seed as u64);
        window.tokens.iter_mut().for_each(|token| token.position += self.depth);
        if shared {
            window.input = window.input[..window.input.len() / tokens].repeat(tokens);
        }
        window
    }

    fn round(&mut self, window: &Window, other: &Window) -> Result<Round> {
        let mut round = Round::new();
        for (timing, site) in self.executor.profile_sites(window)? {
            let stage = round.entry(timing.name.into()).or_default();
            stage.seconds += timing.time.as_secs_f64();
            stage.bytes += timing.bytes;
            stage.dispatches += 1;
            stage.sites.extend(site);
        }
        let seconds = self.executor.time(other.clone())?.as_secs_f64();
        round.insert(WHOLE.into(), Stage { seconds, dispatches: 1, ..Default::default() });
        Ok(round)
    }

    /// Runs `action` on baseline `index`, or with `None` on the current kernels.
    fn with<T>(&mut self, index: Option<usize>, action: impl FnOnce(&mut Self) -> T) -> T {
        let swap = |bench: &mut Self| {
            index.map(|index| std::mem::swap(bench.executor.kernels(), &mut bench.baselines[index].1))
        };
        swap(self);
        let result = action(self);
        swap(self);
        result
    }

    /// Prints each stage's median time per dispatch, and its ratio to each baseline's with the quartiles.
    pub fn stages(&mut self, label: &str, tokens: usize, shared: bool) -> Result<()> {
        let sides: Vec<_> = [None].into_iter().chain((0..self.baselines.len()).map(Some)).collect();
        let mut outputs = Vec::new();
        for &side in &sides {
            // From position 0, so that no side sees state that another left.
            let window = random_window(self.graph, tokens, 0);
            outputs.push(self.with(side, |bench| {
                let tiles = bench.executor.kernels().tiles().clone();
                bench.executor.kernels().set_tiles(tiles);
                bench.executor.run(window)?;
                bench.executor.read_scratch(tokens)
            })?);
        }
        for &side in &sides {
            self.with(side, |bench| bench.round(&bench.window(tokens, shared, 0), &bench.window(tokens, shared, 0)))?;
        }
        self.executor.warm_up(self.graph, tokens)?;
        let mut rounds: Vec<Vec<Round>> = sides.iter().map(|_| Vec::new()).collect();
        for round in 0..self.rounds {
            let (window, other) =
                (self.window(tokens, shared, 2 * round + 1), self.window(tokens, shared, 2 * round + 2));
            for turn in 0..sides.len() {
                let side = (turn + round) % sides.len();
                rounds[side].push(self.with(sides[side], |bench| bench.round(&window, &other))?);
            }
        }

        println!("{label}, {tokens} token(s){}", if shared { " on the same experts" } else { "" });
        for ((folder, _), theirs) in self.baselines.iter().zip(&outputs[1..]) {
            let differing = theirs.iter().zip(&outputs[0]).filter(|(a, b)| a != b).count();
            println!("  against {}: {differing} of {} buffers differ", folder.display(), theirs.len());
        }
        let one_token =
            if shared { Some(self.round(&self.window(1, false, 0), &self.window(1, false, 0))?) } else { None };
        let tiles: BTreeMap<_, _> = self.executor.sites(tokens)?.into_iter().collect();
        for (name, stage) in &rounds[0][0] {
            let [_, seconds, _] = quartiles(rounds[0].iter().map(|round| round[name].seconds));
            let bytes = one_token.as_ref().and_then(|round| round.get(name)).map_or(stage.bytes, |stage| stage.bytes);
            print!("  {name:<16}{:>4} × {:>8.2} µs", stage.dispatches, 1e6 * seconds / stage.dispatches as f64);
            let rate = bytes as f64 / seconds;
            print!(
                "{:>21}",
                if bytes > 0 {
                    format!("{:.0} GB/s {:>3.0} %", rate / 1e9, 100.0 * rate / self.bandwidth)
                } else {
                    String::new()
                }
            );
            for theirs in &rounds[1..] {
                let [low, median, high] =
                    quartiles(rounds[0].iter().zip(theirs).map(|(a, b)| a[name].seconds / b[name].seconds));
                print!("  {median:.3} ±{:.3}", (high - low) / 2.0);
            }
            let used: BTreeSet<_> = stage.sites.iter().map(|site| tiles[site].to_string()).collect();
            println!("  {}", Vec::from_iter(used).join("; "));
        }
        Ok(())
    }

    /// Prints every candidate tile of each product, the fastest first.
    pub fn tiles(&mut self, label: &str, tokens: usize, filter: &str) -> Result<()> {
        for (site, mut times) in
            self.executor.try_tiles(self.graph, tokens, |site, _, _| site.to_string().contains(filter))?
        {
            let (default, reference) = times[0];
            times.sort_by_key(|&(_, time)| time);
            let listed: Vec<_> =
                times.iter().map(|(tile, time)| format!("{tile} = {:.2}", time.div_duration_f64(reference))).collect();
            println!("{label}, {tokens} token(s), {site}: {reference:.1?} with {default}; {}", listed.join("; "));
        }
        Ok(())
    }
}

/// Prints the route kernel's median time: resident, streaming, and streaming with cache-aware routing.
pub fn routes(gpu: &Gpu, shaders: &Path, sizes: &[u8], rounds: usize) -> Result<()> {
    const REPEATS: usize = 32;
    let settings = Settings { shaders: Some(shaders.to_owned()), ..Default::default() };
    for (experts, top_k) in [(256, 8), (512, 10)] {
        let slots = || (0..experts as u32).map(|expert| if expert % 3 == 0 { expert } else { u32::MAX }).collect();
        for (label, residency) in
            [("resident", None), ("streaming", Some((slots(), None))), ("with a bonus", Some((slots(), Some(0.85))))]
        {
            let (mut executor, graph) =
                Router { experts, top_k, group_size: 4, residency, repeats: REPEATS }.load(gpu, &settings)?;
            executor.warm_up(&graph, 1)?;
            print!("route {top_k} of {experts}, {label}:");
            for &tokens in sizes {
                let mut times = Vec::new();
                for round in 0..rounds {
                    let timings = executor.profile(random_window(&graph, tokens.into(), round as u64))?;
                    times.extend(timings[..REPEATS].iter().map(|timing| timing.time.as_secs_f64()));
                }
                print!("  {tokens} token(s) {:.2} µs", 1e6 * quartiles(times.into_iter())[1]);
            }
            println!();
        }
    }
    Ok(())
}

fn quartiles(values: impl Iterator<Item = f64>) -> [f64; 3] {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[quarter * values.len() / 4])
}
