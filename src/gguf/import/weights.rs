//! Which of a Granite checkpoint's tensors becomes which GGUF tensor.

use std::collections::BTreeMap;

use super::config::Config;
use super::convert::{Conversion, Rows};
use crate::gguf::{Entry, Tensor};
use crate::quant::Format::{self, F32, Q8_0};

/// Checks every tensor of the checkpoint against the configuration, and says how to convert it.
pub fn plan(config: &Config, sources: BTreeMap<String, Tensor>) -> Result<Vec<Conversion>, String> {
    let [width, inner, experts, heads] =
        [config.hidden_size, config.intermediate_size, config.num_local_experts, config.num_attention_heads]
            .map(|size| size.get() as usize);
    let head = config.head_size() as usize;
    let (queries, keys) = (heads * head, config.kv_heads() as usize * head);

    let mut plan = Plan { sources, conversions: Vec::new() };
    plan.add("token_embd", "model.embed_tokens", &[width, config.vocabulary()], Q8_0, Rows::Same)?;
    plan.add("output_norm", "model.norm", &[width], F32, Rows::Same)?;
    if !config.tie_word_embeddings {
        plan.add("output", "lm_head", &[width, config.vocabulary()], Q8_0, Rows::Same)?;
    }
    for layer in 0..config.num_hidden_layers.get() {
        let mut add = |name: &str, source: &str, shape: &[usize], format, rows| {
            plan.add(&format!("blk.{layer}.{name}"), &format!("model.layers.{layer}.{source}"), shape, format, rows)
        };
        add("attn_norm", "input_layernorm", &[width], F32, Rows::Same)?;
        add("attn_q", "self_attn.q_proj", &[width, queries], Q8_0, Rows::Interleaved { head })?;
        add("attn_k", "self_attn.k_proj", &[width, keys], Q8_0, Rows::Interleaved { head })?;
        add("attn_v", "self_attn.v_proj", &[width, keys], Q8_0, Rows::Same)?;
        add("attn_output", "self_attn.o_proj", &[queries, width], Q8_0, Rows::Same)?;
        add("ffn_norm", "post_attention_layernorm", &[width], F32, Rows::Same)?;
        add("ffn_gate_inp", "block_sparse_moe.router.layer", &[width, experts], F32, Rows::Same)?;
        for (half, name) in ["ffn_gate_exps", "ffn_up_exps"].into_iter().enumerate() {
            add(name, "block_sparse_moe.input_linear", &[width, inner, experts], Q8_0, Rows::Half(half))?;
        }
        add("ffn_down_exps", "block_sparse_moe.output_linear", &[inner, width, experts], Q8_0, Rows::Same)?;
    }
    plan.finish()
}

struct Plan {
    sources: BTreeMap<String, Tensor>,
    conversions: Vec<Conversion>,
}

impl Plan {
    fn add(&mut self, name: &str, source: &str, shape: &[usize], format: Format, rows: Rows) -> Result<(), String> {
        let source = format!("{source}.weight");
        let source = self.sources.get(&source).ok_or_else(|| format!("tensor {source} is missing"))?.clone();
        let format = if shape[0].is_multiple_of(format.block_weights()) { format } else { F32 };
        let entry = Entry::new(format!("{name}.weight"), shape, format);
        let entry = entry.map_err(|cause| format!("tensor {}: {cause}", source.name))?;
        let expected = rows.source_shape(entry.shape);
        if source.shape != expected {
            let [found, expected] = [source.shape, expected].map(as_saved);
            return Err(format!(
                "tensor {} has shape {found:?}, but the configuration implies {expected:?}",
                source.name
            ));
        }
        self.conversions.push(Conversion { entry, source, rows });
        Ok(())
    }

    fn finish(mut self) -> Result<Vec<Conversion>, String> {
        // Some tools save a tied head all the same.
        self.sources.remove("lm_head.weight");
        for conversion in &self.conversions {
            self.sources.remove(&conversion.source.name);
        }
        match self.sources.keys().next() {
            Some(name) => Err(format!("tensor {name} is not implemented")),
            None => Ok(self.conversions),
        }
    }
}

/// A shape as transformers shows it.
fn as_saved(shape: [usize; 4]) -> Vec<usize> {
    shape.into_iter().rev().skip_while(|&size| size == 1).collect()
}
