//! A checkpoint's tokenizer and chat templates, as GGUF metadata.

use std::collections::{BTreeMap, HashMap};
use std::path::Path;

use serde::Deserialize;
use serde_json::Value as Json;

use super::{CONFIG, Keys, TEMPLATE_FOLDER, read_json};
use crate::gguf::{Value, file_names};
use crate::{Error, Result};

const TOKENIZER: &str = "tokenizer.json";
const SETTINGS: &str = "tokenizer_config.json";
const SPECIAL_TOKENS: &str = "special_tokens_map.json";
const GENERATION: &str = "generation_config.json";
const TEMPLATE: &str = "chat_template.jinja";
const TEMPLATE_JSON: &str = "chat_template.json";
pub const FILES: [&str; 6] = [TOKENIZER, SETTINGS, SPECIAL_TOKENS, GENERATION, TEMPLATE, TEMPLATE_JSON];

/// GGUF's token types.
const NORMAL: i32 = 1;
const CONTROL: i32 = 3;
const USER_DEFINED: i32 = 4;
const UNUSED: i32 = 5;

#[derive(Deserialize)]
struct Tokenizer {
    model: Bpe,
    #[serde(default)]
    added_tokens: Vec<AddedToken>,
    #[serde(default)]
    normalizer: Json,
    #[serde(default)]
    pre_tokenizer: Json,
    #[serde(default)]
    post_processor: Json,
}

#[derive(Deserialize)]
struct Bpe {
    vocab: HashMap<String, usize>,
    merges: Vec<Merge>,
    #[serde(default)]
    ignore_merges: bool,
}

#[derive(Deserialize)]
#[serde(untagged)]
enum Merge {
    Joined(String),
    Pair([String; 2]),
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AddedToken {
    id: usize,
    content: String,
    special: bool,
    lstrip: bool,
    rstrip: bool,
    single_word: bool,
}

/// The `tokenizer.*` keys, for an embedding of `vocabulary` rows.
pub fn keys(folder: &Path, vocabulary: usize) -> Result<Keys> {
    let path = folder.join(TOKENIZER);
    let refuse = |cause| Error::model(&path, cause);
    let tokenizer: Tokenizer = read_json(&path)?;
    let settings = optional_json(&folder.join(SETTINGS))?;
    let (tokens, types) = tokenizer.tokens(vocabulary).map_err(refuse)?;
    let add_bos = tokenizer.prepends_token().map_err(refuse)? || settings["add_bos_token"] == true;

    let mut keys = special_ids(folder, &settings, &tokens)?;
    keys.extend([
        ("model", "gpt2".into()),
        ("pre", tokenizer.splitting().map_err(refuse)?.into()),
        ("tokens", tokens.into()),
        ("token_type", types.into()),
        ("merges", tokenizer.model.merges.into_iter().map(Merge::joined).collect::<Vec<_>>().into()),
        ("add_bos_token", add_bos.into()),
    ]);
    let keys = keys.into_iter().map(|(key, value)| (format!("tokenizer.ggml.{key}"), value));
    Ok(keys.chain(template_keys(folder, &settings)?).collect())
}

impl Tokenizer {
    /// Each id's text and type. Rows of the embedding without a token get a filler.
    fn tokens(&self, vocabulary: usize) -> Result<(Vec<String>, Vec<i32>), String> {
        if let Some(token) = self.added_tokens.iter().find(|token| token.lstrip || token.rstrip || token.single_word) {
            return Err(format!("token {:?}: lstrip, rstrip and single_word are not implemented", token.content));
        }
        let kind = |token: &AddedToken| if token.special { CONTROL } else { USER_DEFINED };
        let added = self.added_tokens.iter().map(|token| (&token.content, token.id, kind(token)));
        let mut tokens: Vec<_> = (0..vocabulary).map(|id| (format!("[PAD{id}]"), UNUSED)).collect();
        for (text, id, kind) in self.model.vocab.iter().map(|(text, &id)| (text, id, NORMAL)).chain(added) {
            let beyond = || format!("token {text:?} has id {id}, but vocab_size is {vocabulary}");
            *tokens.get_mut(id).ok_or_else(beyond)? = (text.clone(), kind);
        }
        Ok(tokens.into_iter().unzip())
    }

    /// GGUF's name for the way that text is cut up before merging.
    fn splitting(&self) -> Result<&'static str, String> {
        if !self.normalizer.is_null() {
            return Err(format!("normalizer {} is not implemented", self.normalizer));
        }
        if self.model.ignore_merges {
            return Err("ignore_merges is not implemented".into());
        }
        let words = |step: &Json| {
            step["type"] == "ByteLevel" && step["use_regex"] != false && step["add_prefix_space"] == false
        };
        let digits = |step: &Json| step["type"] == "Digits" && step["individual_digits"] == true;
        match steps(&self.pre_tokenizer, "pretokenizers") {
            [only] if words(only) => Ok("gpt-2"),
            [first, second] if digits(first) && words(second) => Ok("refact"),
            _ => Err(format!("pre_tokenizer {} is not implemented", self.pre_tokenizer)),
        }
    }

    /// Whether a token goes before every text.
    fn prepends_token(&self) -> Result<bool, String> {
        let mut steps = steps(&self.post_processor, "processors").iter();
        let Some(step) = steps.find(|step| !step.is_null() && step["type"] != "ByteLevel") else { return Ok(false) };
        match step["single"].as_array().map(Vec::as_slice) {
            Some([_]) => Ok(false),
            Some([_, text]) if text["Sequence"].is_object() => Ok(true),
            _ => Err(format!("post_processor {step} is not implemented")),
        }
    }
}

impl Merge {
    fn joined(self) -> String {
        match self {
            Self::Joined(text) => text,
            Self::Pair(pair) => pair.join(" "),
        }
    }
}

/// The items of the list under `key`, or else the value alone.
fn steps<'a>(value: &'a Json, key: &str) -> &'a [Json] {
    value[key].as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}

/// Roles go by the tokenizer's settings, and failing those by the model's.
fn special_ids(folder: &Path, settings: &Json, tokens: &[String]) -> Result<Vec<(&'static str, Value)>> {
    let [map, generation, config] = [SPECIAL_TOKENS, GENERATION, CONFIG].map(|file| optional_json(&folder.join(file)));
    let (map, generation, config) = (map?, generation?, config?);
    let ids = |role: &str| {
        let (by_text, by_id) = (format!("{role}_token"), format!("{role}_token_id"));
        let texts = [&settings[&by_text], &map[&by_text]].map(|token| token.get("content").unwrap_or(token).as_str());
        let named = texts.into_iter().flatten().filter_map(|text| tokens.iter().position(|token| token == text));
        let listed =
            [&generation, &config].into_iter().flat_map(|file| steps(file, &by_id).iter().chain([&file[&by_id]]));
        let numbered = listed.filter_map(Json::as_u64).filter(|&id| id < tokens.len() as u64);
        named.map(|id| id as u32).chain(numbered.map(|id| id as u32)).collect::<Vec<_>>()
    };
    let ends = ids("eos");
    let roles = [
        ("bos_token_id", ids("bos").first().copied()),
        ("eos_token_id", ends.first().copied()),
        ("eot_token_id", ends.iter().copied().find(|&id| id != ends[0])),
        ("unknown_token_id", ids("unk").first().copied()),
        ("padding_token_id", ids("pad").first().copied()),
    ];
    Ok(roles.into_iter().filter_map(|(key, id)| Some((key, id?.into()))).collect())
}

/// Later places override earlier ones, as in transformers.
fn template_keys(folder: &Path, settings: &Json) -> Result<Keys> {
    const DEFAULT: &str = "default";
    let mut templates = BTreeMap::new();
    for file in [&optional_json(&folder.join(TEMPLATE_JSON))?, settings] {
        let named = steps(file, "chat_template").iter().map(|item| (item["name"].as_str(), &item["template"]));
        for (name, template) in named.chain([(Some(DEFAULT), &file["chat_template"])]) {
            templates.extend(name.map(str::to_owned).zip(template.as_str().map(str::to_owned)));
        }
    }
    let mut files = vec![(DEFAULT.to_owned(), folder.join(TEMPLATE))];
    let more = folder.join(TEMPLATE_FOLDER);
    if more.is_dir() {
        for file in file_names(&more)? {
            files.extend(file.strip_suffix(".jinja").map(|name| (name.to_owned(), more.join(&file))));
        }
    }
    for (name, path) in files.into_iter().filter(|(_, path)| path.exists()) {
        templates.insert(name, super::read_text(&path)?);
    }

    let key = "tokenizer.chat_template";
    let mut keys = Keys::from_iter(templates.remove(DEFAULT).map(|template| (key.to_owned(), template.into())));
    if !templates.is_empty() {
        keys.push((format!("{key}s"), templates.keys().cloned().collect::<Vec<_>>().into()));
    }
    keys.extend(templates.into_iter().map(|(name, template)| (format!("{key}.{name}"), template.into())));
    Ok(keys)
}

fn optional_json(path: &Path) -> Result<Json> {
    if path.exists() { read_json(path) } else { Ok(Json::Null) }
}
