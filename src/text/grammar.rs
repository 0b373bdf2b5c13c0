//! Grammars that hold a reply to a JSON schema or to a tool call.

use std::sync::Arc;

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::{Value, json};

use super::calls::CallFormat;
use super::{Template, Tokenizer};
use crate::{Error, Result};

/// Compiles grammars for one vocabulary.
pub(crate) struct Grammars(ParserFactory);

impl Grammars {
    pub fn new(tokenizer: &Tokenizer) -> Result<Self> {
        let word = |id| match tokenizer.marker(id).is_some() || tokenizer.is_end(id) {
            true => [&[TokTrie::SPECIAL_TOKEN_MARKER], tokenizer.bytes(id)].concat(),
            false => tokenizer.bytes(id).to_vec(),
        };
        let words: Vec<_> = (0..tokenizer.len() as u32).map(word).collect();
        let ends = tokenizer.ends();
        let end = *ends.first().ok_or_else(|| refused("the model has no token that ends a reply"))?;
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(ends);
        let environment: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&environment).map_err(refused)?;
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(Self(factory))
    }

    pub fn json(&self, schema: &Value) -> Result<Matcher> {
        self.compile(TopLevelGrammar::from_json_schema(compact(schema)?))
    }

    /// A whole reply that is one call to one of `tools`.
    pub fn call(&self, tokenizer: &Tokenizer, template: &Template, tools: &[&Value]) -> Result<Matcher> {
        let unknown = || Error::Input("the model's template has no known way to call tools".into());
        let format = template.calls.ok_or_else(unknown)?;
        let marker = |spelling| tokenizer.markers.id(spelling).map(|id| format!("<[{id}]>")).ok_or_else(unknown);
        let literal = |text: String| Value::from(text).to_string();
        let mut choices = Vec::new();
        let mut rules = String::new();
        for (index, tool) in tools.iter().enumerate() {
            let name = tool["function"]["name"].as_str().ok_or_else(|| Error::Input("a tool has no name".into()))?;
            let opening = format!("{{\"name\": {}, \"arguments\": ", Value::from(name));
            choices.push(match format {
                CallFormat::List => format!("{} arguments{index} \"}}]\"", literal(format!("[{opening}"))),
                CallFormat::Json => {
                    format!(
                        "{} arguments{index} \"}}\\n\" {}",
                        literal(format!("\n{opening}")),
                        marker("</tool_call>")?
                    )
                }
                CallFormat::Xml => {
                    let opening = literal(format!("\n<function={name}>\n"));
                    format!(
                        "{opening} /(<parameter=(.|\\n)*<\\/parameter>\\n)?<\\/function>\\n/ {}",
                        marker("</tool_call>")?
                    )
                }
                CallFormat::Harmony => {
                    let header = literal(format!("commentary to=functions.{name}"));
                    format!("{header} {} arguments{index}", marker("<|message|>")?)
                }
            });
            let parameters = tool["function"].get("parameters").filter(|schema| !schema.is_null());
            let mut schema = compact(parameters.unwrap_or(&json!({})))?;
            schema["type"] = "object".into();
            // A tool's schema describes it, and was not written with a grammar in mind.
            schema["x-guidance"]["lenient"] = true.into();
            rules += &format!("arguments{index}: %json {schema}\n");
        }
        let start = format!("start: {} ({})\n", marker(format.opener())?, choices.join(" | "));
        self.compile(TopLevelGrammar::from_lark(start + &rules))
    }

    fn compile(&self, grammar: TopLevelGrammar) -> Result<Matcher> {
        let matcher = Matcher::new(Ok(self.0.create_parser(grammar).map_err(refused)?));
        matcher.get_error().map_or(Ok(matcher), |cause| Err(refused(cause)))
    }
}

/// With free white space, a model can fill its context with it.
fn compact(schema: &Value) -> Result<Value> {
    let mut schema = schema.as_object().ok_or_else(|| refused("it is not an object"))?.clone();
    let layout = json!({"whitespace_flexible": false, "item_separator": ", ", "key_separator": ": "});
    schema.insert("x-guidance".into(), layout);
    Ok(schema.into())
}

pub(crate) fn refused(cause: impl ToString) -> Error {
    Error::Input(format!("the schema cannot be followed: {}", cause.to_string().lines().next().unwrap_or_default()))
}
