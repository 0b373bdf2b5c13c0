//! A tiny Granite checkpoint, for tests.

use std::fs;
use std::path::Path;

use safetensors::Dtype;
use safetensors::tensor::TensorView;
use serde_json::{Value as Json, json};

/// A tensor's name, its shape as transformers saves it, and its values.
pub type Weights = (String, Vec<usize>, Vec<f32>);

/// Every weight of a row is that row's index, so a test can see where the row went.
pub fn weights() -> Vec<Weights> {
    let shapes: [(_, &[usize]); _] = [
        ("embed_tokens", &[6, 32]),
        ("norm", &[32]),
        ("layers.0.input_layernorm", &[32]),
        ("layers.0.post_attention_layernorm", &[32]),
        ("layers.0.self_attn.q_proj", &[32, 32]),
        ("layers.0.self_attn.k_proj", &[8, 32]),
        ("layers.0.self_attn.v_proj", &[8, 32]),
        ("layers.0.self_attn.o_proj", &[32, 32]),
        ("layers.0.block_sparse_moe.router.layer", &[2, 32]),
        ("layers.0.block_sparse_moe.input_linear", &[2, 40, 32]),
        ("layers.0.block_sparse_moe.output_linear", &[2, 32, 20]),
    ];
    let values = |shape: &[usize]| (0..shape.iter().product()).map(|i| (i / shape[shape.len() - 1]) as f32).collect();
    shapes.map(|(name, shape)| (format!("model.{name}.weight"), shape.to_vec(), values(shape))).into()
}

/// Saves tensors as BF16.
pub fn save(path: &Path, weights: &[Weights]) {
    let encode = |values: &[f32]| values.iter().flat_map(|&value| half::bf16::from_f32(value).to_le_bytes()).collect();
    let bytes: Vec<Vec<u8>> = weights.iter().map(|(_, _, values)| encode(values)).collect();
    let views = (weights.iter().zip(&bytes))
        .map(|((name, shape, _), bytes)| (name, TensorView::new(Dtype::BF16, shape.clone(), bytes).unwrap()));
    fs::write(path, safetensors::serialize(views, None).unwrap()).unwrap();
}

/// Writes the whole checkpoint.
pub fn write(folder: &Path) {
    let config = json!({
        "model_type": "granitemoe", "num_hidden_layers": 1, "hidden_size": 32, "intermediate_size": 20,
        "num_local_experts": 2, "num_experts_per_tok": 1, "num_attention_heads": 8, "num_key_value_heads": 2,
        "vocab_size": 6, "max_position_embeddings": 64, "rms_norm_eps": 1e-6, "rope_theta": 1.5e6,
        "rope_scaling": null, "logits_scaling": 6.0, "tie_word_embeddings": true, "bos_token_id": 1,
    });
    let tokenizer = json!({
        "model": {"vocab": {"<end>": 0, "a": 1, "b": 2, "ab": 3}, "merges": [["a", "b"]]},
        "added_tokens": [{"id": 0, "content": "<end>", "special": true}, {"id": 4, "content": "<call>"}],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false},
    });
    let settings = json!({"eos_token": "<end>", "chat_template": "from settings"});
    fs::create_dir_all(folder).unwrap();
    for (file, json) in [("config.json", config), ("tokenizer.json", tokenizer), ("tokenizer_config.json", settings)] {
        fs::write(folder.join(file), json.to_string()).unwrap();
    }
    save(&folder.join("model.safetensors"), &weights());
}

/// Sets one key of a JSON file.
pub fn edit(path: &Path, key: &str, value: Json) {
    let mut json: Json = super::read_json(path).unwrap();
    json[key] = value;
    fs::write(path, json.to_string()).unwrap();
}
