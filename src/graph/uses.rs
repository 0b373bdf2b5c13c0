//! What ops read and write: values, weights and state.

use super::*;

impl Op {
    /// The values that the op reads.
    pub fn reads(&self) -> Vec<Value> {
        match self {
            Self::Feed(_) | Self::Embed(_) => vec![],
            Self::Norm(op) => vec![op.x],
            Self::Project(op) => {
                [op.x].into_iter().chain(op.parts.iter().flat_map(|part| part.finish.reads())).collect()
            }
            Self::Attention(op) => {
                let mut values = vec![op.q, op.k, op.v, op.angles];
                values.extend(op.gate);
                if let Reach::Selected(indexer) = &op.reach {
                    values.extend([indexer.q, indexer.k, indexer.block_angles]);
                }
                values
            }
            Self::Delta(op) => vec![op.q, op.k, op.v, op.z, op.beta, op.alpha],
            Self::Moe(op) => {
                let shared = op.shared.iter().flat_map(|shared| [shared.hidden].into_iter().chain(shared.gate));
                [op.x, op.scores].into_iter().chain(shared).chain(op.residual.reads()).collect()
            }
            Self::NgramMix(op) => vec![op.stream, op.key, op.value],
        }
    }

    /// The values that the op writes.
    pub fn writes(&self) -> Vec<Value> {
        match self {
            Self::Project(op) => op.parts.iter().map(|part| part.out).collect(),
            Self::Feed(Feed { out, .. })
            | Self::Embed(Embed { out, .. })
            | Self::Norm(Norm { out, .. })
            | Self::Attention(Attention { out, .. })
            | Self::Delta(Delta { out, .. })
            | Self::Moe(Moe { out, .. })
            | Self::NgramMix(NgramMix { out, .. }) => vec![*out],
        }
    }

    /// The bytes of matrices that one token reads.
    pub fn weight_bytes_per_token(&self) -> usize {
        self.rows_read(Matrix::row_bytes)
    }

    /// Roughly the arithmetic of a token that has `depth` before it.
    pub fn multiply_adds(&self, depth: usize) -> usize {
        match self {
            Self::Attention(op) => match &op.reach {
                Reach::All => 2 * op.q.width * depth,
                Reach::Sliding(size) => 2 * op.q.width * depth.min(*size),
                Reach::Selected(indexer) => {
                    2 * op.q.width * depth.min(indexer.block * indexer.blocks) + indexer.q.width * depth / indexer.block
                }
            },
            Self::Delta(op) => 4 * op.v.width * op.head_size,
            _ => self.rows_read(Matrix::columns),
        }
    }

    /// Sums `per_row` over the rows of matrices that one token reads.
    fn rows_read(&self, per_row: fn(&Matrix) -> usize) -> usize {
        let whole = |matrix: &Matrix| matrix.rows * per_row(matrix);
        match self {
            Self::Feed(Feed { source: Source::Ngram(ngram), .. }) => ngram.heads.len() * per_row(&ngram.table),
            Self::Embed(op) => per_row(&op.table),
            Self::Project(op) => (op.parts.iter())
                .map(|part| whole(&part.matrix) + if let Finish::SwiGlu { up } = &part.finish { whole(up) } else { 0 })
                .sum(),
            Self::Moe(op) => {
                let routed: usize = [&op.gate, &op.up, &op.down].map(|experts| whole(&experts.matrix)).iter().sum();
                routed / op.scores.width * op.top_k + op.shared.as_ref().map_or(0, |shared| whole(&shared.down))
            }
            _ => 0,
        }
    }
}

impl Finish {
    fn reads(&self) -> Vec<Value> {
        match self {
            Self::Mix { normed } => vec![*normed],
            Self::Residual(residual) => residual.reads(),
            Self::Scale(_) | Self::Silu(_) | Self::SwiGlu { .. } => vec![],
        }
    }
}

impl Residual {
    pub(super) fn reads(&self) -> Vec<Value> {
        match self.gain {
            Gain::Constant(_) => vec![self.stream],
            Gain::Gated(gate) => vec![self.stream, gate],
        }
    }
}

impl Graph {
    /// Whether a sequence can go back to any earlier position: no op overwrites its state.
    pub fn can_rewind(&self) -> bool {
        self.ops.iter().all(|op| match op {
            Op::Delta(_) | Op::NgramMix(_) => false,
            Op::Attention(attention) => matches!(attention.reach, Reach::All),
            _ => true,
        })
    }

    /// The bytes of matrices that one token reads: its own experts and table rows, and all the rest.
    pub fn weight_bytes_per_token(&self) -> usize {
        self.ops.iter().map(Op::weight_bytes_per_token).sum()
    }
}
