//! The tensors of one launch, as `wgsl/quant/weights.wgsl` wants them.

use serde_json::{Value as Json, json};

use crate::gguf::Tensor;
use crate::gpu::memory::{PADDING, codebook};
use crate::gpu::plan::{Bindings, Fixed, Resource, Target};
use crate::gpu::tiles::Tile;
use crate::graph::Matrix;
use crate::quant::Format;

/// The workgroup memory that staged codebooks may take.
const STAGED_BYTES: usize = 12 << 10;

#[derive(Default)]
pub struct Tensors(Vec<Tensor>);

impl Tensors {
    /// Describes a matrix. Views of one tensor share its binding.
    pub fn view(&mut self, matrix: &Matrix) -> Json {
        let known = self.0.iter().position(|tensor| std::ptr::eq(tensor.bytes(), matrix.tensor.bytes()));
        let index = known.unwrap_or_else(|| {
            self.0.push(matrix.tensor.clone());
            self.0.len() - 1
        });
        let stride = if matrix.run >= matrix.rows { matrix.run } else { matrix.stride };
        let format = matrix.tensor.format;
        json!({
            "tensor": format!("t{index}"), "first": matrix.first, "run": matrix.run, "stride": stride,
            "block": { "weights": format.block_weights(), "bytes": format.block_bytes() },
        })
    }

    pub fn formats(&self) -> Vec<Format> {
        let mut formats: Vec<_> = self.0.iter().map(|tensor| tensor.format).collect();
        formats.sort();
        formats.dedup();
        formats
    }

    fn can_stage(&self) -> bool {
        let bytes: usize =
            self.formats().into_iter().filter_map(codebook::table).map(|table| table.entries * table.entry_bytes).sum();
        bytes <= STAGED_BYTES
    }

    /// Describes a tile. It is staged only if all of these codebooks fit, and paired only if two runs fit a subgroup.
    pub fn tile(&self, target: Target, tile: Tile) -> Json {
        let paired = tile.paired && tile.run(target.subgroup) < target.subgroup;
        let mut described = json!(Tile { staged: tile.staged && self.can_stage(), paired, ..tile });
        described["run"] = tile.run(target.subgroup).into();
        described
    }

    /// Adds `tensors` and `codebooks` to a launch. A tensor larger than a binding is cut into banks of whole rows.
    pub fn declare(&self, target: Target, parameters: &mut Json, bindings: &mut Bindings) {
        let mut tensors = Vec::new();
        for (index, tensor) in self.0.iter().enumerate() {
            let (size, row_bytes) = (tensor.bytes().len(), tensor.format.bytes(tensor.shape[0]));
            let bank_rows = ((target.binding_limit - PADDING) / row_bytes).max(1);
            let bank_size = bank_rows * row_bytes;
            for (bank, start) in (0..size).step_by(bank_size).enumerate() {
                let weights = Fixed::Weights(tensor.clone(), start..size.min(start + bank_size));
                bindings.push((format!("t{index}_bank{bank}"), Resource::Fixed(weights)));
            }
            tensors.push(json!({
                "name": format!("t{index}"),
                "format": tensor.format.name(),
                "row_bytes": row_bytes,
                "banks": size.div_ceil(bank_size),
                "bank_rows": bank_rows,
            }));
        }
        let mut codebooks = Vec::new();
        for format in self.formats() {
            if let Some(table) = codebook::table(format) {
                bindings.push((format!("codebook_{format}"), Resource::Fixed(Fixed::Codebook(format))));
                codebooks.push(json!({
                    "format": format.name(), "element": table.element, "entries": table.entries, "compact": table.compact,
                }));
            }
        }
        parameters["tensors"] = tensors.into();
        parameters["codebooks"] = codebooks.into();
    }
}
