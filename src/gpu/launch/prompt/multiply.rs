//! Packing inputs, and multiplying them by whole tensors.

use std::ops::RangeInclusive;

use serde_json::{Value as Json, json};

use super::tiles::ProductTile;
use super::{MAX_CHUNK, Planner, bindings};
use crate::Result;
use crate::gguf::Tensor;
use crate::gpu::launch::per_token;
use crate::gpu::launch::tensors::Tensors;
use crate::gpu::plan::{Bindings, Resource, Work};
use crate::graph::{Matrix, Norm, Value};
use crate::quant::Format;

/// Products of different tensors start at multiples of this, a whole fragment on any device.
const ALIGNMENT: usize = 16;
const MOST_SPLITS: usize = 10;
/// Columns in a group of `wgsl/prompt/order.wgsl`.
const GROUP: usize = 128;

/// An input of products, as `wgsl/prompt/packed.wgsl` leaves it.
#[derive(Clone)]
pub struct Packed {
    pub halves: Resource,
    pub scales: Resource,
}

/// The tensors that one input is multiplied by. Their products lie side by side.
pub struct Product {
    experts: usize,
    /// Each tensor, whole, with its first column among the products.
    tensors: Vec<(Matrix, usize)>,
    /// Of an input's products.
    pub width: usize,
    /// Runs of whole groups of columns, whose products are left apart.
    pub splits: usize,
}

/// Pairs sorted by expert, for `wgsl/prompt/multiply.wgsl`.
pub struct Sorted {
    pub spans: Resource,
    pub members: Resource,
    pub top_k: usize,
    /// Pairs that read the same input.
    pub pairs_per_input: usize,
}

impl Product {
    pub fn new(experts: usize) -> Self {
        Self { experts, tensors: Vec::new(), width: 0, splits: 1 }
    }

    /// Lets more workgroups share long rows, if there are few. Only the shape decides, since it changes the sums.
    pub fn split(&mut self) {
        let groups = self.columns().div_ceil(GROUP);
        let most = match self.width {
            ..=512 => (groups / 2).min(4096 / self.width),
            _ => (groups / 5).min(8448 / self.width),
        };
        self.splits = groups.div_ceil(groups.div_ceil(most.clamp(1, MOST_SPLITS)));
    }

    fn columns(&self) -> usize {
        self.tensors[0].0.columns()
    }

    /// Adds a matrix's tensor, if it is new, and describes the view for `wgsl/prompt/columns.wgsl`.
    pub fn view(&mut self, matrix: &Matrix) -> Json {
        let same = |tensor: &Tensor| std::ptr::eq(tensor.bytes(), matrix.tensor.bytes());
        let column = self.tensors.iter().find(|(whole, _)| same(&whole.tensor)).map(|&(_, column)| column);
        let column = column.unwrap_or_else(|| {
            let (whole, column) = (Matrix::whole(matrix.tensor.clone()), self.width);
            self.width += (whole.rows / self.experts).next_multiple_of(ALIGNMENT);
            self.tensors.push((whole, column));
            column
        });
        let stride = if matrix.run >= matrix.rows / self.experts { matrix.run } else { matrix.stride };
        json!({ "column": column, "first": matrix.first, "run": matrix.run, "stride": stride })
    }
}

/// Threads that pack a row of `width`.
pub fn packing_threads(width: usize) -> usize {
    (width / 16).next_power_of_two().clamp(64, 512)
}

impl Planner<'_> {
    pub(in crate::gpu::launch) fn chunk_norm(&mut self, norm: &Norm) -> Result<()> {
        self.pack(norm.x, Some(norm))
    }

    pub(in crate::gpu::launch) fn packed(&mut self, value: Value) -> Result<Packed> {
        if !self.packed.contains_key(&value) {
            self.pack(value, None)?;
        }
        Ok(self.packed[&value].clone())
    }

    /// Room for `rows` packed inputs per token.
    pub(super) fn packed_scratch(&mut self, rows: usize, width: usize) -> Packed {
        Packed { halves: self.scratch(rows * width.next_multiple_of(GROUP) / 2), scales: self.scratch(rows) }
    }

    fn pack(&mut self, x: Value, norm: Option<&Norm>) -> Result<()> {
        let packed = self.packed_scratch(1, x.width);
        let parameters = json!({
            "width": x.width,
            "threads": packing_threads(x.width),
            "norm": norm.map(|norm| json!({ "streams": norm.streams, "epsilon": norm.epsilon })),
        });
        let bindings = bindings![
            "x" => self.read(x)?,
            "gain" => norm.map(|norm| Resource::from(&norm.gain)),
            "packed" => packed.halves.clone(),
            "scales" => packed.scales.clone(),
        ];
        self.launch("pack", "prompt/pack.wgsl", parameters, bindings, per_token(1));
        self.packed.insert(norm.map_or(x, |norm| norm.out), packed);
        Ok(())
    }

    /// What `choose` gives for chunks that fit the plan, each choice with the lengths that it serves.
    pub(super) fn by_length<T: PartialEq>(&self, choose: impl Fn(usize) -> T) -> Vec<(T, RangeInclusive<usize>)> {
        let mut choices: Vec<(T, RangeInclusive<usize>)> = Vec::new();
        for most in (4..=self.capacity.min(MAX_CHUNK).ilog2()).map(|power| 1 << power) {
            let choice = choose(most);
            let same = choices.pop_if(|(last, _)| *last == choice);
            choices.push((choice, same.map_or(most / 2 + 1, |(_, lengths)| *lengths.start())..=most));
        }
        choices
    }

    /// Returns every token's products.
    pub(super) fn multiply_dense(&mut self, name: &'static str, product: &Product, x: &Packed) -> Resource {
        let width = product.splits * product.width;
        let products = self.scratch(width);
        let unit = self.target.matrices;
        for (tile, lengths) in self.by_length(|tokens| ProductTile::dense(unit, tokens, width)) {
            let bindings = bindings!["x" => x.halves.clone(), "products" => products.clone()];
            self.multiply(name, product, tile, lengths, None, bindings);
        }
        products
    }

    /// `bindings` has `x` and `products`.
    pub(super) fn multiply(
        &mut self,
        name: &'static str,
        product: &Product,
        tile: ProductTile,
        lengths: RangeInclusive<usize>,
        sorted: Option<&Sorted>,
        mut bindings: Bindings,
    ) {
        let &Product { experts, splits, .. } = product;
        let mut tensors = Tensors::default();
        let (mut jobs, mut groups, mut bytes) = (Vec::new(), 0, 0);
        for (whole, column) in &product.tensors {
            let (start, rows) = (groups, whole.rows / experts);
            groups += rows.div_ceil(tile.rows);
            bytes += whole.rows * whole.row_bytes();
            let tensor = tensors.view(whole)["tensor"].take();
            let format = whole.tensor.format;
            jobs.push(json!({
                "tensor": tensor, "rows": rows, "column": column, "groups": start..groups,
                "float_bytes": (format.block_weights() == 1).then(|| format.block_bytes()),
            }));
        }
        let unit = self.target.matrices;
        let mut parameters = json!({
            "unit": unit,
            "tile": tile,
            "jobs": jobs,
            "columns": product.columns(),
            "splits": splits,
            "bodies": if sorted.is_some() { tile.bodies(unit) } else { vec![tile.inputs] },
            "width": product.width,
            "pairs_per_input": sorted.map(|sorted| sorted.pairs_per_input),
        });
        tensors.declare(self.target, &mut parameters, &mut bindings);
        // Its rows are often a multiple of 128 bytes apart, which makes loads of single words take turns.
        let declared = parameters["tensors"].as_array_mut().into_iter().flatten();
        declared
            .filter(|tensor| tensor["format"] == Format::Q8_0.name())
            .for_each(|tensor| tensor["wide"] = true.into());
        bindings.extend(bindings![
            "spans" => sorted.map(|sorted| sorted.spans.clone()),
            "members" => sorted.map(|sorted| sorted.members.clone()),
        ]);
        let top_k = sorted.map(|sorted| sorted.top_k);
        self.launch(name, "prompt/multiply.wgsl", parameters, bindings, move |extent| {
            let spans = match top_k {
                Some(top_k) => most_spans(extent.tokens * top_k, experts, tile.inputs),
                None => extent.tokens.div_ceil(tile.inputs),
            };
            Work { grid: [if lengths.contains(&extent.tokens) { groups } else { 0 }, spans, splits], bytes }
        });
    }
}

/// The spans of up to `inputs` that `pairs` can need, however they are routed.
pub fn most_spans(pairs: usize, experts: usize, inputs: usize) -> usize {
    pairs / inputs + pairs.min(experts)
}
