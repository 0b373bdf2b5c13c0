//! What `/metrics` reports.

use moebius::{Counts, ExpertCounts, Model};
use prometheus_client::encoding::text::encode;
use prometheus_client::metrics::counter::{ConstCounter, Counter};
use prometheus_client::metrics::gauge::ConstGauge;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};
use prometheus_client::registry::Registry;
use sysinfo::{ProcessesToUpdate, System};

type Count = fn(&Counts) -> usize;

const COUNTERS: [(&str, &str, Count); 6] = [
    ("replies", "Replies that ended, finished or not", |_| 1),
    ("prompt_tokens", "Tokens of prompts that were computed", |counts| counts.read - counts.reused),
    ("cached_tokens", "Tokens of prompts that were reused", |counts| counts.reused),
    ("generated_tokens", "Tokens generated", |counts| counts.generated),
    ("draft_tokens", "Tokens guessed ahead", |counts| counts.drafted),
    ("accepted_draft_tokens", "Guesses that were right", |counts| counts.accepted),
];
const LATENCIES: [(&str, &str); 3] = [
    ("queue_seconds", "The wait for a turn"),
    ("first_token_seconds", "From the request until the first token"),
    ("token_seconds", "The mean time between a reply's tokens"),
];

pub struct Metrics {
    counters: [Counter; COUNTERS.len()],
    latencies: [Histogram; LATENCIES.len()],
}

impl Default for Metrics {
    fn default() -> Self {
        let latencies = LATENCIES.map(|_| Histogram::new(exponential_buckets(0.001, 2.0, 20)));
        Self { counters: Default::default(), latencies }
    }
}

impl Metrics {
    pub fn record(&self, counts: &Counts) {
        for (counter, (.., count)) in self.counters.iter().zip(COUNTERS) {
            counter.inc_by(count(counts) as u64);
        }
        // Only a reply that ran to its end has its times.
        if counts.windows > 0 {
            let [queue, first_token, token] = &self.latencies;
            queue.observe(counts.queue_time.as_secs_f64());
            first_token.observe((counts.queue_time + counts.prompt_time).as_secs_f64());
            if counts.generated > 1 {
                token.observe(counts.decode_time.as_secs_f64() / (counts.generated - 1) as f64);
            }
        }
    }

    /// This waits for the window that is running.
    pub fn report(&self, model: &Model) -> String {
        let mut registry = Registry::with_prefix("moebius");
        for (counter, (name, help, _)) in self.counters.iter().zip(COUNTERS) {
            registry.register(name, help, counter.clone());
        }
        for (histogram, (name, help)) in self.latencies.iter().zip(LATENCIES) {
            registry.register(name, help, histogram.clone());
        }
        let (gpu, activity) = (model.memory(), model.activity());
        let gauges = [
            ("running_replies", "Replies being generated", Some(activity.running as u64)),
            ("queued_replies", "Replies waiting for a turn", Some(activity.queued as u64)),
            ("cached_state_bytes", "State kept for later prompts", Some(activity.cached_bytes)),
            ("resident_bytes", "The process's memory in RAM", resident_bytes()),
            ("gpu_weight_bytes", "The model on the GPU", gpu.as_ref().map(|memory| memory.weights)),
            ("gpu_expert_cache_bytes", "The cache of streamed experts", gpu.as_ref().map(|memory| memory.experts)),
            ("gpu_budget_bytes", "The most that the model may take on the GPU", model.plan().map(|plan| plan.budget)),
            ("gpu_state_bytes", "KV caches and recurrent states on the GPU", gpu.as_ref().map(|memory| memory.state)),
            ("gpu_scratch_bytes", "Intermediate results on the GPU", gpu.as_ref().map(|memory| memory.scratch)),
        ];
        for (name, help, value) in gauges.into_iter().filter_map(|(name, help, value)| Some((name, help, value?))) {
            registry.register(name, help, ConstGauge::new(value));
        }
        model.expert_counts().into_iter().for_each(|counts| register_experts(&mut registry, counts));
        let mut text = String::new();
        encode(&mut text, &registry).expect("a string takes any text");
        text
    }
}

fn register_experts(registry: &mut Registry, counts: ExpertCounts) {
    let counters = [
        ("expert_hits", "Experts that were wanted and in the cache", counts.hits as f64),
        ("expert_misses", "Experts that had to be waited for", counts.misses as f64),
        ("expert_read_bytes", "Experts read from the model's file", counts.bytes_read as f64),
        ("expert_stall_seconds", "The wait for those reads", counts.stalled.as_secs_f64()),
    ];
    counters.into_iter().for_each(|(name, help, value)| registry.register(name, help, ConstCounter::new(value)));
    if let Some(rate) = counts.hit_rate() {
        registry.register("expert_hit_ratio", "The share of hits since the start", ConstGauge::new(rate));
    }
}

fn resident_bytes() -> Option<u64> {
    let (mut system, id) = (System::new(), sysinfo::get_current_pid().ok()?);
    system.refresh_processes(ProcessesToUpdate::Some(&[id]), false);
    Some(system.process(id)?.memory())
}
