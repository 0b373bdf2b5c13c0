//! Refuses the keys and tensors that building a model did not read, unless they cannot change its logits.

use std::ops::Range;

use super::Reader;
use crate::Result;

/// Keys that repeat a tensor's shape, record history, serve only images, or are read if their feature is on.
const HARMLESS_KEYS: &[&str] = &[
    "attention.layer_norm_epsilon",
    "expert_feed_forward_length",
    "expert_shared_count",
    "expert_shared_feed_forward_length",
    "feed_forward_length",
    "image_token_id",
    "ple.image_token_id",
    "rope.scaling.finetuned",
    "rope.scaling.original_context_length",
    "rope.scaling.yarn_attn_factor",
    "rope.scaling.yarn_beta_fast",
    "rope.scaling.yarn_beta_slow",
    "rope.scaling.yarn_truncate",
    "rope.section_order",
    "video_token_id",
    "vision_end_token_id",
    "vision_start_token_id",
    "vocab_size",
];

/// Keys of features that are not implemented, with the values that turn them off. Booleans count as 0 and 1,
/// and a list has a value for each layer.
const NEUTRAL_VALUES: &[(&str, &[f32])] = &[
    ("attention.causal", &[1.0]),
    ("attention.clamp_kqv", &[0.0]),
    ("attention.max_alibi_bias", &[0.0]),
    ("attention.rope_pattern", &[1.0]),
    ("attention.sliding_window", &[0.0]),
    ("attn_logit_softcapping", &[0.0]),
    // 3 is a softmax over the chosen experts, which equals one over all, renormalised.
    ("expert_gating_func", &[0.0, 1.0, 3.0]),
    ("expert_group_count", &[0.0, 1.0]),
    ("expert_group_used_count", &[0.0, 1.0]),
    ("expert_weights_norm", &[1.0]),
    ("expert_weights_scale", &[0.0, 1.0]),
    ("final_logit_softcapping", &[0.0]),
    ("leading_dense_block_count", &[0.0]),
    ("n_deepstack_layers", &[0.0]),
    ("pooling_type", &[0.0]),
    ("rope.scale_linear", &[0.0, 1.0]),
    ("rope.scaling.alpha", &[0.0]),
    ("rope.scaling.yarn_ext_factor", &[-1.0, 1.0]),
    ("rope.scaling.yarn_log_multiplier", &[0.0]),
    ("use_parallel_residual", &[0.0]),
];

/// A vision encoder and its projector.
const VISION_TENSORS: [&str; 2] = ["v.", "mm."];
/// Describes weights that are stored rotated.
const ROTATION_KEYS: &str = "prism.hadamard.";

impl Reader<'_> {
    /// The `draft_blocks` are not part of the main pass.
    pub fn refuse_unread(&self, draft_blocks: Range<usize>) -> Result<()> {
        let read = self.read.borrow();
        if let Some(key) = self.gguf.keys().find(|&key| !read.contains(key) && !self.is_harmless(key)) {
            let value = self.gguf.get(key).map(ToString::to_string).unwrap_or_default();
            return Err(self.gguf.error(format!("key {key} = {value} is not supported")));
        }
        let is_skipped = |name: &str| {
            let block = name.strip_prefix("blk.").and_then(|rest| rest.split('.').next()?.parse().ok());
            block.is_some_and(|block| draft_blocks.contains(&block))
                || VISION_TENSORS.iter().any(|prefix| name.starts_with(prefix))
        };
        match self.gguf.tensors().iter().find(|tensor| !read.contains(&tensor.name) && !is_skipped(&tensor.name)) {
            Some(tensor) => Err(self.gguf.error(format!("tensor {} is not supported", tensor.name))),
            None => Ok(()),
        }
    }

    fn is_harmless(&self, key: &str) -> bool {
        let Some(own) = key.strip_prefix(self.architecture).and_then(|rest| rest.strip_prefix('.')) else {
            return !key.starts_with(ROTATION_KEYS);
        };
        let is_neutral =
            |number: &f32| NEUTRAL_VALUES.iter().any(|(name, values)| *name == own && values.contains(number));
        // Sliding layers may have settings of their own, which is no matter if those are the same.
        let repeats = |usual| self.numbers(key).is_some_and(|numbers| Some(numbers) == self.numbers(usual));
        HARMLESS_KEYS.contains(&own)
            || own.starts_with("vision.")
            || self.numbers(key).is_some_and(|numbers| !numbers.is_empty() && numbers.iter().all(is_neutral))
            || key.strip_suffix("_swa").is_some_and(repeats)
    }

    fn numbers(&self, key: &str) -> Option<Vec<f32>> {
        let file = self.gguf;
        let one = file.required::<f32>(key).or_else(|_| file.required::<bool>(key).map(f32::from)).map(|one| vec![one]);
        let flags = |_| file.required::<Vec<bool>>(key).map(|flags| flags.into_iter().map(f32::from).collect());
        one.or_else(|_| file.required(key)).or_else(flags).ok()
    }
}
