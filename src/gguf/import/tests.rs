use serde_json::json;
use tempfile::{TempDir, tempdir};

use super::*;
use crate::gguf::Gguf;
use crate::quant::Format;

/// Imports the sample checkpoint, after `change` has had its folder.
fn imported(change: impl FnOnce(&Path)) -> (TempDir, Result<Gguf>) {
    let folder = tempdir().unwrap();
    sample::write(folder.path());
    change(folder.path());
    let target = folder.path().join("out.gguf");
    let result = import(folder.path(), "tiny", &target, &mut |_| {});
    assert_eq!(target.exists(), result.is_ok());
    (folder, result.map(|()| Gguf::open(&target).unwrap()))
}

#[track_caller]
fn assert_refused(cause: &str, change: impl FnOnce(&Path)) {
    let message = imported(change).1.unwrap_err().to_string();
    assert!(message.contains(cause), "{message}");
}

/// A tensor's format, and the source row of each of its rows.
fn rows(gguf: &Gguf, name: &str) -> (Format, Vec<usize>) {
    let tensor = gguf.tensor(&format!("blk.0.{name}.weight")).unwrap();
    let mut values = vec![0.0; tensor.shape.iter().product()];
    tensor.format.decode(tensor.bytes(), &mut values);
    (tensor.format, values.chunks(tensor.shape[0]).map(|row| row[row.len() - 1].round() as usize).collect())
}

#[test]
fn rows_land_where_gguf_wants_them() {
    let (_folder, gguf) = imported(|_| {});
    let gguf = gguf.unwrap();
    assert_eq!(gguf.tensors().len(), 12);
    assert_eq!(rows(&gguf, "attn_k"), (Format::Q8_0, vec![0, 2, 1, 3, 4, 6, 5, 7]));
    assert_eq!(rows(&gguf, "attn_q").1[28..], [28, 30, 29, 31]);
    assert_eq!(rows(&gguf, "attn_v"), (Format::Q8_0, (0..8).collect()));
    assert_eq!(rows(&gguf, "ffn_gate_inp"), (Format::F32, vec![0, 1]));
    assert_eq!(rows(&gguf, "ffn_gate_exps"), (Format::Q8_0, (0..20).chain(40..60).collect()));
    assert_eq!(rows(&gguf, "ffn_up_exps"), (Format::Q8_0, (20..40).chain(60..80).collect()));
    assert_eq!(rows(&gguf, "ffn_down_exps"), (Format::F32, (0..64).collect()), "rows of 20 are not whole blocks");
}

#[test]
fn settings_and_tokenizer_carry_over() {
    let (_folder, gguf) = imported(|folder| {
        sample::edit(&folder.join(CONFIG), "rope_parameters", json!({"rope_type": "default", "rope_theta": 500.0}));
        sample::edit(&folder.join(CONFIG), "eos_token_id", json!([0, 4]));
    });
    let gguf = gguf.unwrap();
    let texts = |texts: &[&str]| Value::from(texts.iter().map(|&text| text.to_owned()).collect::<Vec<_>>());
    let expected = [
        ("granitemoe.rope.freq_base", 500f32.into()),
        ("granitemoe.logit_scale", 6f32.into()),
        ("granitemoe.attention.key_length", 4u32.into()),
        ("tokenizer.ggml.pre", "gpt-2".into()),
        ("tokenizer.ggml.tokens", texts(&["<end>", "a", "b", "ab", "<call>", "[PAD5]"])),
        ("tokenizer.ggml.token_type", vec![3, 1, 1, 1, 4, 5].into()),
        ("tokenizer.ggml.merges", texts(&["a b"])),
        ("tokenizer.ggml.bos_token_id", 1u32.into()),
        ("tokenizer.ggml.eos_token_id", 0u32.into()),
        ("tokenizer.ggml.eot_token_id", 4u32.into()),
        ("tokenizer.ggml.add_bos_token", false.into()),
        ("tokenizer.chat_template", "from settings".into()),
    ];
    for (key, value) in expected {
        assert_eq!(gguf.get(key), Some(&value), "{key}");
    }
}

#[test]
fn chat_templates_are_found_wherever_they_are_saved() {
    let templates = |change: &dyn Fn(&Path)| {
        let (_folder, gguf) = imported(change);
        let gguf = gguf.unwrap();
        ["", ".tool_use"].map(|name| {
            gguf.optional::<&str>(&format!("tokenizer.chat_template{name}")).unwrap().unwrap_or_default().to_owned()
        })
    };
    let in_files = |folder: &Path| {
        fs::write(folder.join("chat_template.jinja"), "\u{feff}a").unwrap();
        let config = fs::read_to_string(folder.join(CONFIG)).unwrap();
        fs::write(folder.join(CONFIG), format!("\u{feff}{config}")).unwrap();
        fs::create_dir(folder.join(TEMPLATE_FOLDER)).unwrap();
        fs::write(folder.join(TEMPLATE_FOLDER).join("tool_use.jinja"), "b").unwrap();
    };
    let in_a_list = |folder: &Path| {
        let list = json!([{"name": "tool_use", "template": "b"}, {"name": "default", "template": "a"}]);
        sample::edit(&folder.join("tokenizer_config.json"), "chat_template", list);
    };
    let in_its_own_json = |folder: &Path| {
        fs::rename(folder.join("tokenizer_config.json"), folder.join("chat_template.json")).unwrap();
    };
    assert_eq!(templates(&in_files), ["a", "b"]);
    assert_eq!(templates(&in_a_list), ["a", "b"]);
    assert_eq!(templates(&in_its_own_json), ["from settings", ""]);
}

#[test]
fn a_sharded_checkpoint_gives_the_same_file() {
    let shard = |folder: &Path, second: &str| {
        let weights = sample::weights();
        fs::remove_file(folder.join("model.safetensors")).unwrap();
        sample::save(&folder.join("a.safetensors"), &weights[..4]);
        sample::save(&folder.join("b.safetensors"), &weights[4..]);
        let index = json!({"weight_map": {&weights[0].0: "a.safetensors", &weights[4].0: second}});
        fs::write(folder.join(checkpoint::INDEX), index.to_string()).unwrap();
    };
    let [single, sharded] = [imported(|_| {}), imported(|folder| shard(folder, "b.safetensors"))];
    assert_eq!(fs::read(single.1.unwrap().path()).unwrap(), fs::read(sharded.1.unwrap().path()).unwrap());
    assert_refused("absent.safetensors", |folder| shard(folder, "absent.safetensors"));
    assert_refused("in the same folder", |folder| shard(folder, "sub/b.safetensors"));
}

#[test]
fn unimplemented_or_inconsistent_settings_are_refused_by_name() {
    let cases = [
        (CONFIG, "model_type", json!("llama"), "\"llama\" cannot be imported"),
        (CONFIG, "rope_scaling", json!({"rope_type": "yarn"}), "rope_scaling"),
        (CONFIG, "rope_parameters", json!({"rope_type": "yarn"}), "rope_type = \"yarn\""),
        (CONFIG, "attention_bias", json!(true), "attention_bias"),
        (CONFIG, "hidden_act", json!("gelu"), "hidden_act"),
        (CONFIG, "num_attention_heads", json!(0), "config.json"),
        (CONFIG, "num_hidden_layers", json!(u32::MAX), "model.layers.1.input_layernorm.weight is missing"),
        (CONFIG, "vocab_size", json!(7), "has shape [6, 32], but the configuration implies [7, 32]"),
        (CONFIG, "tie_word_embeddings", json!(false), "lm_head.weight is missing"),
        ("tokenizer.json", "pre_tokenizer", json!({"type": "Metaspace"}), "Metaspace"),
        ("tokenizer.json", "normalizer", json!({"type": "NFKC"}), "NFKC"),
        ("tokenizer.json", "added_tokens", json!([{"id": 6, "content": "x"}]), "vocab_size is 6"),
    ];
    for (file, key, value, cause) in cases {
        assert_refused(cause, |folder| sample::edit(&folder.join(file), key, value));
    }
}

#[test]
fn damaged_or_unknown_weights_are_refused_by_name() {
    let resave = |folder: &Path, change: fn(&mut Vec<sample::Weights>)| {
        let mut weights = sample::weights();
        change(&mut weights);
        sample::save(&folder.join("model.safetensors"), &weights);
    };
    assert_refused("q_proj.weight is damaged", |folder| resave(folder, |weights| weights[4].2[9] = f32::NAN));
    assert_refused("tensor extra.bias is not implemented", |folder| {
        resave(folder, |weights| weights.push(("extra.bias".into(), vec![1], vec![0.0])));
    });
    assert_refused("model.safetensors: not a whole safetensors file", |folder| {
        let bytes = fs::read(folder.join("model.safetensors")).unwrap();
        fs::write(folder.join("model.safetensors"), &bytes[..bytes.len() - 1]).unwrap();
    });
}
