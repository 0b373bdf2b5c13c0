use super::*;

/// A key that rounds to the other f16 on one side moves a result by about this much.
const TOLERANCE: f64 = 1e-3;

#[derive(Clone, Copy)]
pub enum Sees {
    All,
    Sliding(usize),
    Blocks(usize),
}

pub struct Layer {
    pub heads: usize,
    pub key_heads: usize,
    pub size: usize,
    pub rotated: usize,
    pub pairing: Pairing,
    /// Head norms, sinks and the output gate.
    pub extras: bool,
    pub sees: Sees,
}

pub const PLAIN: Layer =
    Layer { heads: 4, key_heads: 2, size: 64, rotated: 64, pairing: Pairing::Adjacent, extras: false, sees: Sees::All };

impl Layer {
    /// The indexer's queries, if any, come first in each token's input.
    pub fn graph(&self) -> Arc<Graph> {
        let &Self { heads, key_heads, size, rotated, pairing, extras, sees } = self;
        let mut case = Case::new(1);
        let frequencies = (0..rotated / 2).map(|pair| 1e4_f64.powf(-2.0 * pair as f64 / rotated as f64)).collect();
        let rope = Rope { dimensions: rotated, pairing, frequencies, magnitude: 1.1 };
        let angles = case.feed(Source::Angles { rope: rope.clone(), block: 1 }, 2 * rotated);
        let reach = match sees {
            Sees::All => Reach::All,
            Sees::Sliding(size) => Reach::Sliding(size),
            Sees::Blocks(blocks) => Reach::Selected(Box::new(Indexer {
                q: case.input(3 * 24),
                k: case.input(24),
                q_norm: case.head_norm(24),
                k_norm: case.head_norm(24),
                block_angles: case.feed(Source::Angles { rope, block: 4 }, 2 * rotated),
                block: 4,
                blocks,
            })),
        };
        let attention = Attention {
            q: case.input(heads * size),
            k: case.input(key_heads * size),
            v: case.input(key_heads * size),
            head_size: size,
            q_norm: extras.then(|| case.head_norm(size)),
            k_norm: extras.then(|| case.head_norm(size)),
            angles,
            pairing,
            scale: 1.0 / (size as f32).sqrt(),
            sinks: extras.then(|| case.vector(heads, 1.0)),
            reach,
            gate: extras.then(|| case.input(heads * size)),
            out: case.builder.value(heads * size),
        };
        let out = attention.out;
        case.builder.push(Op::Attention(attention));
        case.finish(out)
    }

    fn check(&self, tokens: usize, schedules: &[&[usize]]) {
        let graph = self.graph();
        Script::random(&graph, tokens, 1).check(&format!("heads of {}", self.size), &graph, schedules, TOLERANCE);
    }
}

#[test]
fn head_shapes_match() {
    PLAIN.check(20, &[&[1], &[8, 3]]);
    Layer { heads: 12, key_heads: 1, size: 256, pairing: Pairing::Halves, extras: true, ..PLAIN }
        .check(20, &[&[1], &[7]]);
    Layer { heads: 3, key_heads: 3, size: 40, rotated: 8, pairing: Pairing::Halves, extras: true, ..PLAIN }
        .check(20, &[&[5]]);
}

/// Past a chunk, the first pool of pages, and the last split, with heads apart and together.
#[test]
fn long_contexts_match() {
    let graph = Layer { heads: 2, key_heads: 1, size: 16, rotated: 8, extras: false, ..PLAIN }.graph();
    let script = Script::random(&graph, 4200, 1);
    let expected = script.on_cpu(&graph);
    for gpu in GPUS.iter() {
        let mut narrow = gpu.clone();
        narrow.target.class = crate::gpu::tiles::Class::Apple;
        script.check_executor("long", &mut guarded(&narrow, &graph), &expected, &[&[8]], TOLERANCE);
    }
}

/// Windows straddle the depth from which heads go together, at 256 positions on Apple's tiles.
#[test]
fn deep_heads_match() {
    for (heads, size) in [(6, 256), (3, 40)] {
        let graph = Layer { heads, key_heads: 1, size, rotated: 8, extras: true, ..PLAIN }.graph();
        let script = Script::random(&graph, 270, 1);
        for gpu in GPUS.iter() {
            let mut narrow = gpu.clone();
            narrow.target.class = crate::gpu::tiles::Class::Apple;
            script.check_executor(
                "deep",
                &mut guarded(&narrow, &graph),
                &script.on_cpu(&graph),
                &[&[8], &[7]],
                TOLERANCE,
            );
        }
    }
}

#[test]
fn a_sliding_window_matches() {
    for (size, tokens) in [(5, 40), (300, 330)] {
        Layer { sees: Sees::Sliding(size), extras: true, ..PLAIN }.check(tokens, &[&[8], &[1, 7]]);
    }
}

#[test]
fn selected_blocks_match() {
    for (blocks, tokens) in [(3, 60), (70, 320)] {
        Layer { sees: Sees::Blocks(blocks), rotated: 16, pairing: Pairing::Halves, ..PLAIN }
            .check(tokens, &[&[8], &[1, 7]]);
    }
}

#[test]
fn tied_blocks_go_to_the_lowest() {
    let graph = Layer { sees: Sees::Blocks(3), rotated: 16, pairing: Pairing::Halves, ..PLAIN }.graph();
    let mut script = Script::random(&graph, 40, 1);
    script.rows().for_each(|row| row[..3 * 24].fill(0.0));
    script.check("ties", &graph, &[&[8]], TOLERANCE);
}

#[test]
fn values_beyond_f16_stay_finite() {
    let graph = PLAIN.graph();
    let mut script = Script::random(&graph, 3, 1);
    script.rows().for_each(|row| row[row.len() - 1] = 1e5);
    script.check("large", &graph, &[&[1]], TOLERANCE);
}
