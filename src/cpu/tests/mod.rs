mod choice;
mod executor;
mod mixers;
mod products;

use std::sync::Arc;

use super::CpuExecutor;
use crate::executor::{Executor, Id, MAX_WINDOW, Sampling, Token, Want, Window};
use crate::graph::{Builder, Feed, Op, Source, Value};

/// A graph of a few ops, with the inputs of its tokens.
struct Rig {
    graph: Builder,
    inputs: Vec<Vec<f32>>,
}

impl Rig {
    fn new(tokens: usize) -> Self {
        Self { graph: Builder::default(), inputs: vec![Vec::new(); tokens] }
    }

    fn op(&mut self, width: usize, op: impl FnOnce(Value) -> Op) -> Value {
        let out = self.graph.value(width);
        self.graph.push(op(out));
        out
    }

    /// A value whose numbers are a function of the token and the component.
    fn input(&mut self, width: usize, number: impl Fn(usize, usize) -> f64) -> Value {
        for (token, input) in self.inputs.iter_mut().enumerate() {
            input.extend((0..width).map(|i| number(token, i) as f32));
        }
        self.op(width, |out| Op::Feed(Feed { source: Source::Caller, out }))
    }

    /// Runs the tokens as one sequence, with their positions as ids.
    #[track_caller]
    fn expect(self, output: Value, number: impl Fn(usize, usize) -> f64) {
        let graph = self.graph.finish(output);
        graph.check().unwrap();
        let mut executor = CpuExecutor::new(Arc::new(graph));
        let tokens = Vec::from_iter((0..self.inputs.len()).map(|position| token(0, position, position as u32)));
        let values = tokens.chunks(MAX_WINDOW).zip(self.inputs.chunks(MAX_WINDOW)).flat_map(|(tokens, inputs)| {
            executor.run(Window { tokens: tokens.into(), want: Want::Values, input: inputs.concat() }).unwrap().values
        });
        let values = Vec::from_iter(values);
        assert_eq!(values.len(), tokens.len() * output.width);
        for (index, got) in values.into_iter().enumerate() {
            let (token, i) = (index / output.width, index % output.width);
            let wanted = number(token, i);
            assert!(
                (f64::from(got) - wanted).abs() < 2e-5 * (1.0 + wanted.abs()),
                "[{token}][{i}]: {got} for {wanted}"
            );
        }
    }
}

fn token(sequence: usize, position: usize, id: u32) -> Token {
    Token { id: Id::Known(id), sequence, position, sampling: Sampling::GREEDY }
}

fn logistic(x: f64) -> f64 {
    0.5 + 0.5 * (x / 2.0).tanh()
}

/// 1 where the condition holds.
fn one(condition: bool) -> f64 {
    f64::from(condition)
}
