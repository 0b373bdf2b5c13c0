//! Tiny random models of every architecture and variant, for tests and `moebius check`.
//!
//! A name that ends in `-merged` has the same weights as the name without it, in fewer tensors.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use fastrand::Rng;

use crate::gguf::{self, Tensor, Value};
use crate::quant::Format;
use crate::text::fixture::tokenizer_keys;

pub const NAMES: [&str; 12] = [
    "granitemoe",
    "granitemoe-shared",
    "qwen3moe",
    "qwen3moe-yarn",
    "gpt-oss",
    "gpt-oss-merged",
    "qwen3next",
    "qwen3next-merged",
    "qwen35moe",
    "qwen35moe-merged",
    "qwen4exp",
    "qwen4exp-merged",
];
/// That of the tokenizer in which token N is byte N.
pub const VOCABULARY: usize = 271;
pub const CONTEXT: usize = 4096;
pub const WIDTH: usize = 256;
/// The id that ends an n-gram.
pub const END_TOKEN: u32 = 7;

const EXPERTS: usize = 7;
const HEADS: usize = 6;
const KEY_HEADS: usize = 2;
const STREAMS: usize = 4;
const RANK: usize = 32;
/// Matrices are small numbers. At this gain, a normed input gives products of unit variance.
const GAIN: f32 = 3.1;
const TEMPLATE: &str = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}\
                        {% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}";

/// Writes the model of one of [`NAMES`] into `folder`, without a tokenizer.
pub fn write(name: &str, folder: &Path) -> PathBuf {
    Fixture::new(name).write(folder)
}

/// A model that can be changed before it is written.
pub struct Fixture {
    pub keys: BTreeMap<String, Value>,
    pub tensors: Vec<Tensor>,
    name: String,
    architecture: &'static str,
    block: String,
    experts: usize,
    rng: Rng,
}

impl Fixture {
    pub fn new(name: &str) -> Self {
        Self::with_experts(name, EXPERTS)
    }

    pub fn with_experts(name: &str, experts: usize) -> Self {
        assert!(NAMES.contains(&name), "no fixture is named {name}");
        let architecture = NAMES.into_iter().find(|&first| name.starts_with(first)).unwrap();
        let seed = NAMES.iter().position(|&plain| plain == name.trim_end_matches("-merged")).unwrap();
        let mut fixture = Self {
            keys: BTreeMap::from([("general.architecture".into(), architecture.into())]),
            tensors: Vec::new(),
            name: name.into(),
            architecture,
            block: String::new(),
            experts,
            rng: Rng::with_seed(seed as u64),
        };
        fixture.model();
        fixture
    }

    /// Adds a byte-level tokenizer and a ChatML template.
    pub fn with_text(mut self) -> Self {
        self.keys.extend(tokenizer_keys("qwen2", &[]).into_iter().map(|(key, value)| (key.into(), value)));
        self.keys.insert("tokenizer.chat_template".into(), TEMPLATE.into());
        self
    }

    /// Adds a whole MTP block to a hybrid model that is not merged.
    pub fn with_draft_block(mut self) -> Self {
        self.size("block_count", 5);
        self.size("nextn_predict_layers", 1);
        self.block = "blk.4.".into();
        self.norms();
        self.attention();
        self.experts();
        self.matrix("nextn.eh_proj", &[2 * WIDTH, WIDTH]);
        self.gain("nextn.enorm", WIDTH, GAIN);
        if self.is("qwen4exp") {
            self.gain("nextn.hnorm", STREAMS * WIDTH, GAIN);
            self.gain("nextn.hc_head_norm", STREAMS * WIDTH, GAIN);
            self.matrix("nextn.hc_head_down", &[STREAMS * WIDTH, RANK]);
            self.matrix("nextn.hc_head_up", &[RANK, STREAMS * WIDTH]);
        } else {
            self.gain("nextn.hnorm", WIDTH, GAIN);
            self.gain("nextn.shared_head_norm", WIDTH, GAIN);
        }
        self
    }

    pub fn write(&self, folder: &Path) -> PathBuf {
        self.try_write(folder).unwrap()
    }

    pub fn try_write(&self, folder: &Path) -> crate::Result<PathBuf> {
        let path = folder.join(format!("{}.gguf", self.name));
        gguf::write(&path, &Vec::from_iter(self.keys.clone()), &self.tensors).map(|()| path)
    }

    /// Sets one of the architecture's keys.
    pub fn set(&mut self, key: &str, value: impl Into<Value>) {
        self.keys.insert(format!("{}.{key}", self.architecture), value.into());
    }

    /// Sets one of the architecture's keys to a size, and returns that.
    fn size(&mut self, key: &str, size: usize) -> usize {
        self.set(key, size as u32);
        size
    }

    fn is(&self, architecture: &str) -> bool {
        self.architecture == architecture
    }

    fn is_hybrid(&self) -> bool {
        self.is("qwen3next") || self.is("qwen35moe") || self.is("qwen4exp")
    }

    fn is_merged(&self) -> bool {
        self.name.ends_with("-merged")
    }

    fn model(&mut self) {
        let layers = self.size("block_count", if self.is_hybrid() { 4 } else { 2 });
        self.size("context_length", CONTEXT);
        self.size("embedding_length", WIDTH);
        self.set("attention.layer_norm_rms_epsilon", 1e-6f32);
        self.matrix("token_embd", &[WIDTH, VOCABULARY]);
        if self.is("granitemoe") {
            let scales =
                [("embedding_scale", 3f32), ("residual_scale", 0.7), ("logit_scale", 0.5), ("attention.scale", 0.3)];
            scales.into_iter().for_each(|(key, scale)| self.set(key, scale));
        } else {
            self.matrix("output", &[WIDTH, VOCABULARY]);
        }
        if self.is_hybrid() {
            self.size("full_attention_interval", 2);
        }
        if self.is("qwen4exp") {
            self.ngrams();
            self.streams("output_hc");
        } else {
            self.gain("output_norm", WIDTH, GAIN);
        }
        for layer in 0..layers {
            self.block = format!("blk.{layer}.");
            self.norms();
            if self.is_hybrid() && layer % 2 == 0 {
                self.delta()
            } else {
                self.attention()
            }
            self.experts();
        }
        if self.is_hybrid() && self.is_merged() {
            self.size("block_count", layers + 1);
            self.size("nextn_predict_layers", 1);
            self.block.clear();
            self.matrix("v.blk.0.attn_q", &[32, 32]);
            // One architecture declares its draft block and omits it.
            if !self.is("qwen3next") {
                self.matrix(&format!("blk.{layers}.nextn.eh_proj"), &[2 * WIDTH, WIDTH]);
            }
        }
    }

    fn norms(&mut self) {
        if self.is("qwen4exp") {
            self.streams("hc_attn");
            self.streams("hc_ffn");
        } else {
            self.gain("attn_norm", WIDTH, GAIN);
            let plain = self.is("granitemoe") || self.is("qwen3moe");
            // The larger gain reaches gpt-oss's clamps.
            let gain = if self.is("gpt-oss") { 3.0 * GAIN } else { GAIN };
            self.gain(if plain { "ffn_norm" } else { "post_attention_norm" }, WIDTH, gain);
        }
    }

    fn streams(&mut self, name: &str) {
        let wide = self.size("hyper_connection.count", STREAMS) * WIDTH;
        let [norm, up, down, inject, merged] =
            ["norm", "up", "down", "inject", "down_inject"].map(|part| format!("{name}_{part}"));
        self.size("hyper_connection.low_rank", RANK);
        self.gain(&norm, wide, 2.0 * GAIN);
        self.matrix(&up, &[RANK, wide]);
        if self.block.is_empty() {
            self.matrix(&down, &[wide, RANK]);
        } else {
            self.mergeable(&merged, [(&down, RANK), (&inject, STREAMS)], wide, 1);
        }
    }

    fn ngrams(&mut self) {
        let wide = STREAMS * WIDTH;
        self.set("ple.layers", vec![2]);
        self.size("ple.ngram_size", 3);
        self.size("ple.heads_per_ngram", 2);
        self.set("ple.eos_token_id", END_TOKEN);
        self.set("ple.layer_multipliers", vec![0x9e37_79b9_7f4a_7c15u64, 20_109_073_645_365, 8_052_911_324_071]);
        self.set("ple.head_vocab_sizes", vec![101u64, 103, 107, 109]);
        self.set("ple.head_offsets", vec![0u64, 101, 204, 311]);
        let columns = self.size("embedding_length_per_layer_input", 32);
        self.matrix("per_layer_token_embd", &[columns, 423]);
        self.numbers("per_layer_token_embd.scale", &[1], 30.0, 1.0);
        self.matrix("blk.2.ple_key", &[4 * columns, wide]);
        self.matrix("blk.2.ple_value", &[4 * columns, WIDTH]);
        for part in ["key", "query", "conv"] {
            self.gain(&format!("blk.2.ple_norm_{part}"), wide, 1.0);
        }
        let taps = self.size("ple.conv_kernel", 4);
        self.numbers("blk.2.ple_conv1d.weight", &[taps, wide], 0.0, 0.2);
    }

    fn attention(&mut self) {
        let size = self.size("attention.key_length", if self.is("qwen3moe") { 48 } else { 32 });
        let width = self.size("attention.head_count", HEADS) * size;
        let key_width = self.size("attention.head_count_kv", KEY_HEADS) * size;
        self.size("rope.dimension_count", if self.is_hybrid() { 16 } else { size });
        self.set("rope.freq_base", 1000f32);
        let q_rows = if self.is_hybrid() { 2 * width } else { width };
        let parts = [("attn_q", q_rows), ("attn_k", key_width), ("attn_v", key_width)];
        self.mergeable("attn_qkv", parts, WIDTH, 1);
        self.matrix("attn_output", &[width, WIDTH]);
        if self.is("gpt-oss") || self.name == "qwen3moe-yarn" {
            self.set("rope.scaling.type", "yarn");
            self.set("rope.scaling.factor", 8f32);
            self.size("rope.scaling.original_context_length", 512);
        }
        if self.is("gpt-oss") {
            self.size("attention.sliding_window", 5);
            self.numbers("attn_sinks.weight", &[HEADS], 1.0, 1.5);
            for (name, rows) in parts {
                self.numbers(&format!("{name}.bias"), &[rows], 0.0, 0.3);
            }
            self.numbers("attn_output.bias", &[WIDTH], 0.0, 0.05);
        } else if !self.is("granitemoe") {
            self.gain("attn_q_norm", size, 1.4);
            self.gain("attn_k_norm", size, 1.4);
        }
        if self.is("qwen4exp") {
            self.set("attention.compress_ratios", vec![0, 4, 0, 4, 4]);
            self.size("attention.indexer.top_k", 8);
            let size = self.size("attention.indexer.key_length", 24);
            let heads = self.size("attention.indexer.head_count", 3);
            self.matrix("indexer.q_proj", &[WIDTH, heads * size]);
            self.matrix("indexer.k_proj", &[WIDTH, size]);
            self.gain("indexer.q_norm", size, 1.0);
            self.gain("indexer.k_norm", size, 1.0);
        }
    }

    fn delta(&mut self) {
        let size = self.size("ssm.state_size", if self.is("qwen3next") { 16 } else { 32 });
        let key_width = self.size("ssm.group_count", KEY_HEADS) * size;
        let width = self.size("ssm.time_step_rank", HEADS) * size;
        if self.is("qwen3next") {
            let [q, k, v, z] = self.parts([key_width, key_width, width, width], WIDTH);
            if self.is_merged() {
                self.stack("ssm_in", &[q, k, v, z], KEY_HEADS, 1);
            } else {
                self.stack("attn_qkv", &[q, k, v], 1, 1);
                self.stack("attn_gate", &[z], 1, 1);
            }
            self.matrix("ssm_ba", &[WIDTH, 2 * HEADS]);
        } else {
            self.mergeable("attn_qkv_gate", [("attn_qkv", 2 * key_width + width), ("attn_gate", width)], WIDTH, 1);
            self.mergeable("ssm_beta_alpha", [("ssm_beta", HEADS), ("ssm_alpha", HEADS)], WIDTH, 1);
        }
        let taps = self.size("ssm.conv_kernel", 4);
        self.numbers("ssm_conv1d.weight", &[taps, 2 * key_width + width], 0.0, 0.8);
        self.numbers("ssm_dt.bias", &[HEADS], 0.0, 0.8);
        self.numbers("ssm_a", &[HEADS], -0.3, 0.2);
        self.gain("ssm_norm", size, 1.0);
        self.matrix("ssm_out", &[width, WIDTH]);
    }

    fn experts(&mut self) {
        let hidden = if self.name == "granitemoe" { 256 } else { 96 };
        let experts = self.size("expert_count", self.experts);
        self.size("expert_used_count", 3);
        self.matrix("ffn_gate_inp", &[WIDTH, experts]);
        self.mergeable("ffn_gate_up_exps", [("ffn_gate_exps", hidden), ("ffn_up_exps", hidden)], WIDTH, experts);
        self.matrix("ffn_down_exps", &[hidden, WIDTH, experts]);
        if self.is("gpt-oss") {
            self.numbers("ffn_gate_inp.bias", &[experts], 0.0, 1.0);
            for (part, rows) in [("gate", hidden), ("up", hidden), ("down", WIDTH)] {
                self.numbers(&format!("ffn_{part}_exps.bias"), &[rows, experts], 0.0, 0.5);
            }
        }
        if self.is_hybrid() || self.name == "granitemoe-shared" {
            let hidden = self.size("expert_shared_feed_forward_length", 64);
            self.matrix("ffn_gate_shexp", &[WIDTH, hidden]);
            self.matrix("ffn_up_shexp", &[WIDTH, hidden]);
            self.matrix("ffn_down_shexp", &[hidden, WIDTH]);
        }
        if self.is_hybrid() {
            self.matrix("ffn_gate_inp_shexp", &[WIDTH]);
        }
    }

    fn gain(&mut self, name: &str, length: usize, mean: f32) {
        self.numbers(&format!("{name}.weight"), &[length], mean, 0.3 * mean);
    }

    /// Uniform within `spread` of `mean`.
    fn numbers(&mut self, name: &str, shape: &[usize], mean: f32, spread: f32) {
        let numbers = (0..shape.iter().product()).map(|_| mean + spread * (2.0 * self.rng.f32() - 1.0));
        let bytes = numbers.flat_map(f32::to_le_bytes).collect();
        self.tensors.push(Tensor::from_bytes(format!("{}{name}", self.block), shape, Format::F32, bytes));
    }

    fn matrix(&mut self, name: &str, shape: &[usize]) {
        let part = self.parts([shape[1..].iter().product()], shape[0]);
        self.stack(name, &part, 1, *shape.get(2).unwrap_or(&1));
    }

    /// Matrices of so many rows for each of `experts`, which a merged variant stores as one.
    fn mergeable<const N: usize>(&mut self, merged: &str, parts: [(&str, usize); N], columns: usize, experts: usize) {
        if self.is("granitemoe") || self.is("qwen3moe") {
            // These have no merged variant, so that each part can have a format of its own.
            return parts.into_iter().for_each(|(name, rows)| self.matrix(name, &[columns, rows, experts]));
        }
        let tensors = self.parts(parts.map(|(_, rows)| rows * experts), columns);
        if self.is_merged() {
            self.stack(merged, &tensors, experts, experts);
        } else {
            parts.iter().zip(tensors).for_each(|((name, _), tensor)| self.stack(name, &[tensor], 1, experts));
        }
    }

    /// Random matrices, all in one random format.
    fn parts<const N: usize>(&mut self, rows: [usize; N], columns: usize) -> [Tensor; N] {
        let fitting = Format::ALL.into_iter().filter(|format| columns.is_multiple_of(format.block_weights()));
        let format = self.rng.choice(Vec::from_iter(fitting)).unwrap();
        rows.map(|rows| {
            Tensor::from_bytes("", [columns, rows], format, format.random(columns * rows, self.rng.u64(..)))
        })
    }

    /// Stores the parts as one tensor: the first of `turns` slices of each, then the second, and so on.
    fn stack(&mut self, name: &str, parts: &[Tensor], turns: usize, experts: usize) {
        let slices =
            |turn| parts.iter().flat_map(move |part| part.bytes().chunks(part.bytes().len() / turns).nth(turn));
        let bytes = Vec::from_iter((0..turns).flat_map(slices)).concat();
        let shape = [parts[0].shape[0], parts.iter().map(|part| part.shape[1]).sum::<usize>() / experts, experts];
        self.tensors.push(Tensor::from_bytes(format!("{}{name}.weight", self.block), shape, parts[0].format, bytes));
    }
}
