//! Verifies all that the ops promise, because kernels run without bounds checks.

use std::collections::HashMap;
use std::ops::RangeInclusive;

use super::*;

/// The most parallel copies of the residual.
pub const MAX_STREAMS: usize = 8;
/// The most heads in an attention or delta layer.
pub const MAX_HEADS: usize = 1024;
/// The widest head of attention or of its indexer.
pub const MAX_HEAD_SIZE: usize = 256;
/// The most experts in a layer.
pub const MAX_EXPERTS: usize = 1024;
/// The most experts that a token is routed to.
pub const MAX_TOP_K: usize = 16;
/// The most rows or columns in one matrix of an expert, so that a dispatch can give each row a workgroup.
const MAX_EXPERT_SIZE: usize = 1 << 15;
/// The most taps of a convolution.
pub const MAX_TAPS: usize = 8;
/// The most numbers per token in a value, so that a window's bytes can be counted in 32 bits.
const MAX_WIDTH: usize = 1 << 24;

type Checked<T = ()> = Result<T, String>;

macro_rules! require {
    ($condition:expr, $($message:tt)*) => {
        if !$condition {
            return Err(format!($($message)*));
        }
    };
}

impl Graph {
    /// Says which width, view, vector or limit is wrong, if any is. Executors take only graphs that pass.
    pub fn check(&self) -> Result<(), String> {
        let mut checker = Checker::default();
        for (index, op) in self.ops.iter().enumerate() {
            let keeps_state = matches!(op, Op::Attention(_) | Op::Delta(_) | Op::NgramMix(_));
            require!(index < self.head || !keeps_state, "op {index} keeps state, but is part of the head");
            checker.op(op)?;
        }
        require!(self.head <= self.ops.len(), "the head starts after the last op");
        require!(checker.unprojected.is_empty(), "no projection reads a norm's output");
        self.tap
            .into_iter()
            .chain([self.output])
            .try_for_each(|value| checker.written(value).and_then(|()| checker.plain(value)))
    }
}

#[derive(Default)]
struct Checker<'a> {
    /// By value id, its width and the op that writes it.
    writers: HashMap<usize, (usize, &'a Op)>,
    /// Norms' outputs that no [`Project`] has taken yet.
    unprojected: Vec<Value>,
}

impl<'a> Checker<'a> {
    fn op(&mut self, op: &'a Op) -> Checked {
        op.reads().into_iter().try_for_each(|value| self.written(value))?;
        for value in op.writes() {
            within("a value's width", value.width, 1..=MAX_WIDTH)?;
            require!(self.writers.insert(value.id, (value.width, op)).is_none(), "value {} is written twice", value.id);
        }
        if !matches!(op, Op::Project(_) | Op::Moe(_)) {
            op.reads().into_iter().try_for_each(|value| self.plain(value))?;
        }
        match op {
            Op::Feed(op) => feed(op),
            Op::Embed(op) => {
                matrix(&op.table, op.table.columns(), op.table.rows)?;
                streams(op.out.width, op.table.columns()).map(drop)
            }
            Op::Norm(op) => {
                self.unprojected.push(op.out);
                norm(op)
            }
            Op::Project(op) => {
                self.unprojected.retain(|&normed| normed != op.x);
                require!(!op.parts.is_empty(), "projection {} has no parts", op.name);
                op.parts.iter().try_for_each(|part| self.projection(op.x, part))
            }
            Op::Attention(op) => self.attention(op),
            Op::Delta(op) => delta(op),
            Op::Moe(op) => self.moe(op),
            Op::NgramMix(op) => ngram_mix(op),
        }?;
        let early = op.reads().into_iter().find(|value| self.unprojected.contains(value));
        early.map_or(Ok(()), |value| Err(format!("normed value {} is read before a projection takes it", value.id)))
    }

    fn written(&self, value: Value) -> Checked {
        let (width, _) = self.writers.get(&value.id).ok_or_else(|| format!("value {} is read unwritten", value.id))?;
        equal("a value's width", value.width, *width)
    }

    fn writer(&self, value: Value) -> &'a Op {
        self.writers[&value.id].1
    }

    fn plain(&self, value: Value) -> Checked {
        require!(!matches!(self.writer(value), Op::Norm(_)), "only matrix products may read normed value {}", value.id);
        Ok(())
    }

    fn projection(&self, x: Value, part: &Projection) -> Checked {
        let rows = part.matrix.rows;
        matrix(&part.matrix, x.width, rows)?;
        bias(&part.matrix, &part.bias)?;
        let width = match &part.finish {
            Finish::Scale(_) | Finish::Silu(_) => rows,
            Finish::SwiGlu { up } => matrix(up, x.width, rows).map(|()| rows)?,
            Finish::Mix { normed } => {
                let Op::Norm(norm) = self.writer(*normed) else { return Err("a mix needs a norm's output".into()) };
                require!(part.bias.is_none(), "tensor {} cannot have a bias", part.matrix.tensor.name);
                equal("a mix's row count", rows, normed.width)?;
                rows / norm.streams
            }
            Finish::Residual(residual) => self.residual(residual, rows)?,
        };
        equal("a projection's width", part.out.width, width)
    }

    /// The width of the sum.
    fn residual(&self, residual: &Residual, added: usize) -> Checked<usize> {
        residual.reads().into_iter().try_for_each(|value| self.plain(value))?;
        let streams = streams(residual.stream.width, added)?;
        if let Gain::Gated(gate) = residual.gain {
            equal("the count of stream gates", gate.width, streams)?;
        }
        Ok(residual.stream.width)
    }

    fn attention(&self, op: &Attention) -> Checked {
        head_size("the attention head size", op.head_size)?;
        let heads = parts("attention heads", op.q.width, op.head_size, MAX_HEADS)?;
        let key_heads = parts("key heads", op.k.width, op.head_size, MAX_HEADS)?;
        parts("attention heads per key head", heads, key_heads, MAX_HEADS)?;
        equal("the attention values' width", op.v.width, op.k.width)?;
        equal("the attention output's width", op.out.width, op.q.width)?;
        op.gate.iter().try_for_each(|gate| equal("the attention gate's width", gate.width, op.q.width))?;
        op.sinks.iter().try_for_each(|sinks| equal("the count of sinks", sinks.len(), heads))?;
        op.q_norm.iter().chain(&op.k_norm).try_for_each(|norm| head_norm(norm, op.head_size))?;
        self.angles(op.angles, op, 1, op.head_size)?;
        match &op.reach {
            Reach::All => Ok(()),
            Reach::Sliding(window) => within("the sliding window", *window, 1..=MAX_WIDTH),
            Reach::Selected(indexer) => {
                let (size, block) = (indexer.k.width, indexer.block);
                head_size("the indexer's head size", size)?;
                parts("indexer heads", indexer.q.width, size, 8)?;
                head_norm(&indexer.q_norm, size)?;
                head_norm(&indexer.k_norm, size)?;
                require!(block.is_power_of_two() && block <= 64, "the indexer's block of {block} is not 1, 2, 4 … 64");
                within("the count of selected blocks", indexer.blocks, 1..=MAX_WIDTH / block)?;
                equal("the block angles' width", indexer.block_angles.width, op.angles.width)?;
                self.angles(indexer.block_angles, op, block, size)
            }
        }
    }

    fn angles(&self, value: Value, op: &Attention, wanted_block: usize, head_size: usize) -> Checked {
        match self.writer(value) {
            Op::Feed(Feed { source: Source::Angles { rope, block }, .. })
                if rope.pairing == op.pairing && *block == wanted_block =>
            {
                within("the count of rotated dimensions", rope.dimensions, 8..=head_size)
            }
            _ => Err(format!("value {} does not hold the angles that attention needs", value.id)),
        }
    }

    fn moe(&self, op: &Moe) -> Checked {
        let experts = op.scores.width;
        self.plain(op.scores)?;
        within("the count of experts", experts, 1..=MAX_EXPERTS)?;
        within("the count of experts per token", op.top_k, 1..=MAX_TOP_K.min(experts))?;
        let hidden = op.down.matrix.columns();
        let width = parts("an expert's outputs", op.down.matrix.rows, experts, MAX_EXPERT_SIZE)
            .map_err(|cause| format!("tensor {}: {cause}", op.down.matrix.tensor.name))?;
        within("an expert's width", hidden, 1..=MAX_EXPERT_SIZE)?;
        for (part, columns, rows) in
            [(&op.gate, op.x.width, hidden), (&op.up, op.x.width, hidden), (&op.down, hidden, width)]
        {
            matrix(&part.matrix, columns, rows * experts)?;
            bias(&part.matrix, &part.bias)?;
        }
        if let Some(shared) = &op.shared {
            matrix(&shared.down, shared.hidden.width, width)?;
            if let Some(gate) = shared.gate {
                self.plain(gate)?;
                equal("the shared expert's gate's width", gate.width, 1)?;
            }
        }
        equal("the experts' output's width", op.out.width, self.residual(&op.residual, width)?)
    }
}

fn feed(op: &Feed) -> Checked {
    match &op.source {
        Source::Caller => Ok(()),
        Source::Angles { rope, block } => {
            head_size("the count of rotated dimensions", rope.dimensions)?;
            within("the angles' block", *block, 1..=MAX_WIDTH)?;
            equal("the count of frequencies", rope.frequencies.len(), rope.dimensions / 2)?;
            equal("the angles' width", op.out.width, 2 * rope.dimensions)
        }
        Source::Ngram(Ngram { table, multipliers, heads, .. }) => {
            view(table)?;
            within("the longest n-gram", multipliers.len(), 2..=MAX_HEADS)?;
            parts("heads per n-gram", heads.len(), multipliers.len() - 1, MAX_HEADS)?;
            for &(first, count) in heads {
                let fits = count > 0 && first.checked_add(count).is_some_and(|end| end <= table.rows as u64);
                require!(fits, "tensor {} lacks a head's {count} rows from row {first} on", table.tensor.name);
            }
            equal("the n-gram rows' width", op.out.width, heads.len().saturating_mul(table.columns()))
        }
    }
}

fn norm(op: &Norm) -> Checked {
    within("the count of streams", op.streams, 1..=MAX_STREAMS)?;
    require!(op.x.width.is_multiple_of(op.streams * UNIT), "a normed stream's width must be a multiple of {UNIT}");
    equal("the count of a norm's gains", op.gain.len(), op.x.width)?;
    equal("a norm's width", op.out.width, op.x.width)
}

fn delta(op: &Delta) -> Checked {
    let size = op.head_size;
    require!(matches!(size, 16 | 32 | 64 | 128), "the delta net's head size of {size} is not 16, 32, 64 or 128");
    let key_heads = parts("the delta net's key heads", op.k.width, size, MAX_HEADS)?;
    let heads = parts("the delta net's value heads", op.v.width, size, MAX_HEADS)?;
    parts("value heads per key head", heads, key_heads, MAX_HEADS)?;
    equal("the delta net's queries' width", op.q.width, op.k.width)?;
    for width in [op.z.width, op.out.width] {
        equal("the delta net's output's width", width, op.v.width)?;
    }
    for count in [op.beta.width, op.alpha.width, op.alpha_bias.len(), op.decay_rate.len()] {
        equal("the count of the delta net's gates", count, heads)?;
    }
    parts("the delta net's taps", op.convolution.len(), 2 * op.k.width + op.v.width, MAX_TAPS)?;
    head_norm(&op.norm, size)
}

fn ngram_mix(op: &NgramMix) -> Checked {
    streams(op.stream.width, op.value.width)?;
    for width in [op.key.width, op.out.width, op.key_gain.len(), op.query_gain.len(), op.convolution_gain.len()] {
        equal("a width in the n-gram mix", width, op.stream.width)?;
    }
    parts("the n-gram mix's taps", op.convolution.len(), op.stream.width, MAX_TAPS)?;
    within("the n-gram mix's dilation", op.dilation, 1..=8)
}

fn view(matrix: &Matrix) -> Checked {
    let Matrix { tensor, rows, first, run, stride } = matrix;
    let held = tensor.shape[1..].iter().product();
    let sane = [rows, run, stride].iter().all(|size| (1..=held).contains(*size)) && *first < held && run <= stride;
    let last = || ((rows - 1) / run).checked_mul(*stride)?.checked_add(first + (rows - 1) % run);
    require!(sane && last().is_some_and(|last| last < held), "tensor {} lacks rows that a view takes", tensor.name);
    Ok(())
}

fn matrix(matrix: &Matrix, columns: usize, rows: usize) -> Checked {
    view(matrix)?;
    let (name, found) = (&matrix.tensor.name, [matrix.columns(), matrix.rows]);
    require!(found == [columns, rows], "tensor {name} gives {found:?} weights where {:?} are needed", [columns, rows]);
    require!(columns.is_multiple_of(UNIT), "tensor {name} has rows of {columns} weights, not a multiple of {UNIT}");
    require!(u32::try_from(matrix.tensor_row(rows - 1)).is_ok(), "tensor {name} has too many rows");
    Ok(())
}

fn bias(matrix: &Matrix, bias: &Option<Vector>) -> Checked {
    let fits = bias.as_ref().is_none_or(|bias| bias.len() == matrix.rows);
    require!(fits, "the bias of tensor {} must have {} numbers", matrix.tensor.name, matrix.rows);
    Ok(())
}

fn head_norm(norm: &HeadNorm, size: usize) -> Checked {
    equal("the count of a head norm's gains", norm.gain.len(), size)
}

fn head_size(what: &str, size: usize) -> Checked {
    require!(size.is_multiple_of(8), "{what} is {size}, but must be a multiple of 8");
    within(what, size, 8..=MAX_HEAD_SIZE)
}

fn streams(width: usize, stream: usize) -> Checked<usize> {
    parts("streams", width, stream, MAX_STREAMS)
}

/// How many parts of `size` make up `total`.
fn parts(what: &str, total: usize, size: usize, most: usize) -> Checked<usize> {
    require!(total.is_multiple_of(size), "the count of {what}, {total} / {size}, is not whole");
    within(&format!("the count of {what}"), total / size, 1..=most)?;
    Ok(total / size)
}

fn within(what: &str, number: usize, range: RangeInclusive<usize>) -> Checked {
    require!(range.contains(&number), "{what} is {number}, but must be {} to {}", range.start(), range.end());
    Ok(())
}

fn equal(what: &str, number: usize, expected: usize) -> Checked {
    require!(number == expected, "{what} is {number}, but must be {expected}");
    Ok(())
}
