//! Keeps a chunk's submissions short, by how fast the device has been.

use std::time::Duration;

use super::plan::{Extent, Plan, Target};
use super::tiles::Class;
use crate::graph::Graph;

/// Desktop watchdogs end much longer submissions, and a host application must get to draw.
const SUBMISSION: Duration = Duration::from_millis(100);
/// Launches in a submission, so that the device starts while the rest of a chunk is encoded.
const MOST_LAUNCHES: usize = 96;
/// Shorter chunks would take nearly as long.
const LEAST_TOKENS: usize = 64;

pub struct Pace {
    /// Multiply-adds a second, until a chunk has run.
    assumed: f64,
    /// The best so far. A late reader or a queue ahead makes a chunk seem slower, and nothing makes it seem faster.
    measured: Option<f64>,
}

impl Pace {
    pub fn new(target: Target) -> Self {
        let assumed = match target.class {
            Class::Apple => 5e11,
            Class::Wide => 3e12,
        };
        Self { assumed, measured: None }
    }

    pub fn record(&mut self, graph: &Graph, extent: Extent, time: Duration) {
        let rate = costs(graph, extent).sum::<f64>() / time.as_secs_f64();
        self.measured = Some(self.measured.map_or(rate, |best| best.max(rate)));
    }

    /// Whether each op of such a chunk fits a submission.
    pub fn allows(&self, graph: &Graph, extent: Extent) -> bool {
        extent.tokens <= LEAST_TOKENS || costs(graph, extent).all(|cost| cost <= self.budget())
    }

    /// The launches that start a new submission.
    pub fn cuts(&self, graph: &Graph, plan: &Plan, extent: Extent) -> Vec<usize> {
        let (mut cuts, mut spent) = (Vec::new(), 0.0);
        for (op, cost) in costs(graph, extent).enumerate() {
            let first = plan.launches.partition_point(|launch| launch.op < op);
            let waiting = first - cuts.last().unwrap_or(&0);
            if waiting >= MOST_LAUNCHES || (waiting > 0 && spent + cost > self.budget()) {
                cuts.push(first);
                spent = 0.0;
            }
            spent += cost;
        }
        cuts
    }

    fn budget(&self) -> f64 {
        self.measured.unwrap_or(self.assumed) * SUBMISSION.as_secs_f64()
    }
}

/// The multiply-adds of each op before the head.
fn costs(graph: &Graph, extent: Extent) -> impl Iterator<Item = f64> {
    let mean_depth = extent.depth - extent.tokens / 2;
    graph.ops[..graph.head].iter().map(move |op| op.multiply_adds(mean_depth) as f64 * extent.tokens as f64)
}
