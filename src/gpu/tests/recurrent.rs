use super::*;

pub fn delta_nets() -> [Arc<Graph>; 3] {
    [(128, 2, 6, 4, false), (16, 3, 6, 3, true), (32, 1, 1, 1, false)].map(|(size, key_heads, heads, taps, variant)| {
        let mut case = Case::new(1);
        let delta = Delta {
            q: case.input(key_heads * size),
            k: case.input(key_heads * size),
            v: case.input(heads * size),
            z: case.input(heads * size),
            beta: case.input(heads),
            alpha: case.input(heads),
            alpha_bias: case.vector(heads, 0.0).iter().map(|bias| 60.0 * bias).collect(),
            decay_rate: case.vector(heads, -0.6),
            convolution: case.vector((2 * key_heads + heads) * size * taps, 0.0),
            head_size: size,
            grouped_heads: variant,
            norm: case.head_norm(size),
            sigmoid_gate: variant,
            out: case.builder.value(heads * size),
        };
        let out = delta.out;
        case.builder.push(Op::Delta(delta));
        case.finish(out)
    })
}

#[test]
fn the_delta_net_matches() {
    for (index, graph) in delta_nets().iter().enumerate() {
        // Each schedule starts again at position 0, on the state that the last one left.
        Script::random(graph, 30, 1).check(&format!("delta net {index}"), graph, &[&[1], &[8, 3, 2]], 2e-5);
    }
}

pub fn ngram_mix() -> Arc<Graph> {
    let (streams, width) = (3, 544);
    let mut case = Case::new(1);
    let mix = NgramMix {
        stream: case.input(streams * width),
        key: case.input(streams * width),
        value: case.input(width),
        key_gain: case.vector(streams * width, 1.0),
        query_gain: case.vector(streams * width, 1.0),
        convolution_gain: case.vector(streams * width, 1.0),
        epsilon: 1e-6,
        convolution: case.vector(streams * width * 4, 0.0),
        dilation: 3,
        out: case.builder.value(streams * width),
    };
    let out = mix.out;
    case.builder.push(Op::NgramMix(mix));
    case.finish(out)
}

#[test]
fn the_ngram_mix_matches() {
    let graph = ngram_mix();
    Script::random(&graph, 30, 1).check("n-gram mix", &graph, &[&[1], &[8, 3, 2]], 1e-5);
}
