//! A checkpoint's `config.json`.

use std::num::NonZeroU32;
use std::path::Path;

use serde::Deserialize;
use serde_json::{Value as Json, json};

use super::{CONFIG, Keys, read_json};
use crate::gguf::Value;
use crate::{Error, Result};

const ARCHITECTURE: &str = "granitemoe";

/// The settings that decide the model's output, under transformers' names.
#[derive(Deserialize)]
pub struct Config {
    pub num_hidden_layers: NonZeroU32,
    pub hidden_size: NonZeroU32,
    pub intermediate_size: NonZeroU32,
    pub num_local_experts: NonZeroU32,
    pub num_attention_heads: NonZeroU32,
    #[serde(default)]
    pub tie_word_embeddings: bool,
    num_key_value_heads: Option<NonZeroU32>,
    head_dim: Option<NonZeroU32>,
    num_experts_per_tok: NonZeroU32,
    vocab_size: NonZeroU32,
    max_position_embeddings: NonZeroU32,
    rms_norm_eps: f32,
    rope_theta: Option<f32>,
    rope_parameters: Option<Rope>,
    embedding_multiplier: Option<f32>,
    residual_multiplier: Option<f32>,
    attention_multiplier: Option<f32>,
    logits_scaling: Option<f32>,
}

/// Where transformers 5 keeps the base.
#[derive(Deserialize)]
struct Rope {
    rope_theta: Option<f32>,
}

impl Config {
    pub fn read(folder: &Path) -> Result<Self> {
        let path = folder.join(CONFIG);
        Self::parse(read_json(&path)?).map_err(|cause| Error::model(&path, cause))
    }

    fn parse(json: Json) -> Result<Self, String> {
        if json["model_type"] != ARCHITECTURE {
            let found = &json["model_type"];
            return Err(format!("model_type {found} cannot be imported, only {ARCHITECTURE}; use a GGUF of the model"));
        }
        // Each may be absent, null, or this value, which changes nothing.
        let neutral = [
            ("hidden_act", json!("silu")),
            ("attention_bias", json!(false)),
            ("mlp_bias", json!(false)),
            ("shared_intermediate_size", json!(0)),
            ("position_embedding_type", json!("rope")),
            ("partial_rotary_factor", json!(1.0)),
            ("rope_parameters/partial_rotary_factor", json!(1.0)),
            ("rope_parameters/rope_type", json!("default")),
            ("rope_parameters/type", json!("default")),
            ("rope_scaling", json!({"rope_type": "default"})),
            ("sliding_window", Json::Null),
            ("quantization_config", Json::Null),
        ];
        for (key, neutral) in neutral {
            if let Some(value) = json.pointer(&format!("/{key}")).filter(|value| !value.is_null() && **value != neutral)
            {
                return Err(format!("{key} = {value} is not implemented"));
            }
        }

        let config: Self = serde_json::from_value(json).map_err(|error| error.to_string())?;
        if !config.num_attention_heads.get().is_multiple_of(config.kv_heads()) {
            return Err("num_attention_heads is not a multiple of num_key_value_heads".into());
        }
        if config.head_size() == 0 || !config.head_size().is_multiple_of(2) {
            return Err(format!("heads of {} values cannot be rotated in pairs", config.head_size()));
        }
        if config.num_experts_per_tok > config.num_local_experts {
            return Err("num_experts_per_tok is more than num_local_experts".into());
        }
        Ok(config)
    }

    pub fn vocabulary(&self) -> usize {
        self.vocab_size.get() as usize
    }

    pub fn kv_heads(&self) -> u32 {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads).get()
    }

    pub fn head_size(&self) -> u32 {
        self.head_dim.map_or(self.hidden_size.get() / self.num_attention_heads, NonZeroU32::get)
    }

    /// The GGUF metadata, apart from the tokenizer's. Absent settings take transformers' defaults.
    pub fn keys(&self, name: &str) -> Keys {
        const MOSTLY_Q8_0: u32 = 7;
        let general: [(_, Value); _] = [
            ("architecture", ARCHITECTURE.into()),
            ("name", name.into()),
            ("file_type", MOSTLY_Q8_0.into()),
            ("quantization_version", 2u32.into()),
        ];
        let rope_base = self.rope_parameters.as_ref().and_then(|rope| rope.rope_theta).or(self.rope_theta);
        let model: [(_, Value); _] = [
            ("block_count", self.num_hidden_layers.get().into()),
            ("context_length", self.max_position_embeddings.get().into()),
            ("vocab_size", self.vocab_size.get().into()),
            ("embedding_length", self.hidden_size.get().into()),
            ("feed_forward_length", self.intermediate_size.get().into()),
            ("expert_count", self.num_local_experts.get().into()),
            ("expert_used_count", self.num_experts_per_tok.get().into()),
            ("attention.head_count", self.num_attention_heads.get().into()),
            ("attention.head_count_kv", self.kv_heads().into()),
            ("attention.key_length", self.head_size().into()),
            ("attention.value_length", self.head_size().into()),
            ("attention.layer_norm_rms_epsilon", self.rms_norm_eps.into()),
            ("attention.scale", self.attention_multiplier.unwrap_or(1.0).into()),
            ("rope.dimension_count", self.head_size().into()),
            ("rope.freq_base", rope_base.unwrap_or(10_000.0).into()),
            ("embedding_scale", self.embedding_multiplier.unwrap_or(1.0).into()),
            ("residual_scale", self.residual_multiplier.unwrap_or(1.0).into()),
            ("logit_scale", self.logits_scaling.unwrap_or(1.0).into()),
        ];
        let general = general.map(|(key, value)| (format!("general.{key}"), value));
        general.into_iter().chain(model.map(|(key, value)| (format!("{ARCHITECTURE}.{key}"), value))).collect()
    }
}
