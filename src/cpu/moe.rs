//! [`Moe`]: each chosen expert runs once, on all the tokens that chose it.

use std::collections::{BTreeMap, HashMap};

use rayon::prelude::*;

use super::math::{add_scaled, sigmoid, silu};
use super::pass::Values;
use super::product::Precision;
use super::route;
use crate::graph::{Activation, Experts, Moe};

pub fn run(op: &Moe, values: &Values, precision: Precision, routed: &mut Vec<u32>) -> Vec<Vec<f64>> {
    let inputs = values.all(op.x);
    let routes: Vec<_> = values.all(op.scores).into_iter().map(|scores| route(scores, op.top_k, None)).collect();
    routed.extend(routes.iter().flatten().map(|&(expert, _)| expert as u32));
    let mut groups = BTreeMap::<usize, Vec<usize>>::new();
    for (token, route) in routes.iter().enumerate() {
        route.iter().for_each(|&(expert, _)| groups.entry(expert).or_default().push(token));
    }
    let outputs: HashMap<(usize, usize), Vec<f64>> = (groups.into_par_iter())
        .flat_map_iter(|(id, tokens)| {
            let outputs = expert(op, id, precision, &Vec::from_iter(tokens.iter().map(|&token| inputs[token])));
            tokens.into_iter().map(move |token| (token, id)).zip(outputs)
        })
        .collect();
    let shared = (op.shared.as_ref()).map(|shared| {
        (shared.gate, precision.product(&shared.down, None, 0..shared.down.rows, &values.all(shared.hidden)))
    });

    let combine = |(token, route): (usize, Vec<(usize, f64)>)| {
        let values = values.of(token);
        let mut mix = vec![0.0; op.down.matrix.rows / op.scores.width];
        route.into_iter().for_each(|(expert, weight)| add_scaled(&mut mix, weight, &outputs[&(token, expert)]));
        if let Some((gate, outputs)) = &shared {
            add_scaled(&mut mix, gate.map_or(1.0, |gate| sigmoid(values.get(gate)[0])), &outputs[token]);
        }
        values.add_residual(&op.residual, &mix)
    };
    routes.into_par_iter().enumerate().with_min_len(4).map(combine).collect()
}

fn expert(op: &Moe, id: usize, precision: Precision, inputs: &[&[f64]]) -> Vec<Vec<f64>> {
    let apply = |Experts { matrix, bias }: &Experts, inputs: &[&[f64]]| {
        let rows = matrix.rows / op.scores.width;
        precision.product(matrix, bias.as_ref(), id * rows..(id + 1) * rows, inputs)
    };
    let mut hidden = apply(&op.gate, inputs);
    for (gate, up) in hidden.iter_mut().flatten().zip(apply(&op.up, inputs).into_iter().flatten()) {
        *gate = activate(op.activation, *gate, up);
    }
    apply(&op.down, &Vec::from_iter(hidden.iter().map(Vec::as_slice)))
}

fn activate(activation: Activation, gate: f64, up: f64) -> f64 {
    match activation {
        Activation::SwiGlu => silu(gate) * up,
        Activation::ClampedSwiGlu => {
            // Unlike `min`, this keeps a NaN.
            let gate = gate.clamp(f64::NEG_INFINITY, 7.0);
            gate * sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1.0)
        }
    }
}
