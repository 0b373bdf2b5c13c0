use std::collections::HashMap;
use std::path::PathBuf;

use moebius::executor::{Executor, Id, Sampling, Token, Want, Window};
use moebius::experts::{self, ExpertCounts, Streaming};
use moebius::gpu::{Gpu, GpuExecutor};
use moebius::text::Tokenizer;

use super::{Model, Result};

#[derive(clap::Args)]
pub struct Arguments {
    #[arg(default_value = "benches/experts/prose.txt")]
    text: PathBuf,
    /// Tokens that are scored.
    #[arg(long, default_value_t = 448)]
    tokens: usize,
    /// Tokens before those, which warm the arena.
    #[arg(long, default_value_t = 64)]
    warm: usize,
    /// Bonuses of cache-aware routing, with 0 for none.
    #[arg(long, value_delimiter = ',', default_value = "0,0.85")]
    bonus: Vec<f32>,
    /// Writes what each layer chose for each token, as JSON.
    #[arg(long, value_name = "FILE")]
    trace: Option<PathBuf>,
}

/// `[token][layer]`: the chosen experts.
type Trace = Vec<Vec<Vec<u32>>>;

pub fn run(gpu: &Gpu, model: &Model, cached: &[u64], arguments: &Arguments) -> Result<()> {
    let ids = Tokenizer::from_gguf(&model.file)?.encode_prompt(&std::fs::read_to_string(&arguments.text)?);
    let ids = ids.get(..=arguments.warm + arguments.tokens).ok_or("the text is too short")?;
    let (trace, perplexity, _) = score(&mut model.load(gpu, None)?, ids, arguments.warm)?;
    println!("resident: perplexity {perplexity:.4}");
    if let Some(path) = &arguments.trace {
        std::fs::write(path, serde_json::to_string(&trace)?)?;
    }
    let experts: usize = experts::layers(&model.graph).iter().map(|layer| layer.experts).sum();
    for &percent in cached {
        let [lru, optimal] =
            [false, true].map(|foresees| replay(&trace, experts * percent as usize / 100, arguments.warm, foresees));
        println!("{percent} %: LRU hits {:.1} %, the optimal policy {:.1} %", 100.0 * lru, 100.0 * optimal);
        for (&bonus, prefetch) in arguments.bonus.iter().flat_map(|bonus| [(bonus, false), (bonus, true)]) {
            let streaming = Streaming { bonus: (bonus > 0.0).then_some(bonus), prefetch, ..model.streaming(percent) };
            let (_, perplexity, counts) = score(&mut model.load(gpu, Some(streaming))?, ids, arguments.warm)?;
            let (hits, read) =
                (100.0 * counts.hit_rate().unwrap_or(0.0), counts.bytes_read as f64 / arguments.tokens as f64 / 1e6);
            println!(
                "  bonus {bonus}, prefetch {prefetch}: hits {hits:.1} %, {read:.1} MB a token, perplexity {perplexity:.4}"
            );
        }
    }
    Ok(())
}

/// The perplexity and the counts are those after `warm` tokens.
fn score(executor: &mut GpuExecutor, ids: &[u32], warm: usize) -> Result<(Trace, f64, ExpertCounts)> {
    let (mut trace, mut loss, mut warmed) = (Trace::new(), 0.0, ExpertCounts::default());
    for (position, &[id, next]) in ids.array_windows().enumerate() {
        let token = Token { id: Id::Known(id), sequence: 0, position, sampling: Sampling::GREEDY };
        let logits = executor.run(Window { tokens: vec![token], want: Want::Values, input: Vec::new() })?.values;
        trace.push(executor.expert_map()?.routed);
        if position < warm {
            warmed = executor.expert_counts().unwrap_or_default();
        } else {
            let odds = logits.iter().map(|&logit| f64::from(logit - logits[next as usize]).exp());
            loss += odds.sum::<f64>().ln();
        }
    }
    let perplexity = (loss / (trace.len() - warm) as f64).exp();
    Ok((trace, perplexity, executor.expert_counts().unwrap_or_default() - warmed))
}

/// The hit rate of one cache for all layers, which evicts the expert that was used longest ago or, if it `foresees`,
/// the one that will be used last. Neither evicts what the current layer has chosen.
fn replay(trace: &Trace, slots: usize, warm: usize, foresees: bool) -> f64 {
    let mut cache = HashMap::<(usize, u32), i64>::new();
    let (mut hits, mut wanted) = (0, 0);
    for (token, layers) in trace.iter().enumerate() {
        for (layer, chosen) in layers.iter().enumerate() {
            if token >= warm {
                hits += chosen.iter().filter(|&&expert| cache.contains_key(&(layer, expert))).count();
                wanted += chosen.len();
            }
            cache.extend(chosen.iter().map(|&expert| ((layer, expert), i64::MAX)));
            while let Some((&victim, _)) =
                cache.iter().min_by_key(|&(key, worth)| (worth, key)).filter(|_| cache.len() > slots)
            {
                cache.remove(&victim);
            }
            for &expert in chosen {
                let next = (token + 1..trace.len()).find(|&later| trace[later][layer].contains(&expert));
                let time = |token: usize| (token * layers.len() + layer) as i64;
                cache.insert((layer, expert), if foresees { -time(next.unwrap_or(trace.len())) } else { time(token) });
            }
        }
    }
    hits as f64 / wanted as f64
}
