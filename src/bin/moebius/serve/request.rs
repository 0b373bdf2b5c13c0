//! The one request that every API is translated to, and the parameters that the APIs share.

use std::collections::BTreeMap;

use moebius::{Effort, Message, ReplyOptions, Thinking, ToolChoice};
use serde_json::{Map, Value, json};

use super::failure::Outcome;
use super::fields::Fields;
use super::relay::Writer;

/// What would change the answer, in these APIs or other local servers, each with the value at which it does not.
const UNSUPPORTED: [(&str, &str); 18] = [
    ("n", "1"),
    ("best_of", "1"),
    ("moderation", "null"),
    ("grammar", "\"\""),
    ("json_schema", "null"),
    ("guided_json", "null"),
    ("guided_regex", "null"),
    ("guided_choice", "null"),
    ("structured_outputs", "null"),
    ("continue_final_message", "false"),
    ("ignore_eos", "false"),
    ("min_tokens", "0"),
    ("mirostat", "0"),
    ("typical_p", "1"),
    ("top_a", "0"),
    ("dry_multiplier", "0"),
    ("xtc_probability", "0"),
    ("dynatemp_range", "0"),
];

pub struct Request {
    pub prompt: Prompt,
    pub options: ReplyOptions,
    pub writer: Box<dyn Writer>,
}

pub enum Prompt {
    Messages(Vec<Message>),
    Text(String),
    Ids(Vec<u32>),
}

/// Reads the rest of an API's body, given the model's name to answer with and the options that all APIs share.
pub type Translate = fn(&mut Fields, String, ReplyOptions) -> Outcome<Request>;

/// The sampling parameters, which every API takes under the same names.
pub fn sampling(body: &mut Fields, defaults: &ReplyOptions) -> Outcome<ReplyOptions> {
    body.refuse(&UNSUPPORTED)?;
    let mut options = defaults.clone();
    for name in ["max_tokens", "max_completion_tokens", "max_output_tokens"] {
        options.max_tokens = body.optional(name)?.or(options.max_tokens);
    }
    options.temperature = body.optional("temperature")?.or(options.temperature);
    options.top_p = body.optional("top_p")?.or(options.top_p);
    options.min_p = body.optional("min_p")?.or(options.min_p);
    // Clients write -1 for no limit, and for no seed.
    options.top_k = body.optional("top_k")?.map(|top_k: i32| top_k.max(0) as u32).or(options.top_k);
    options.seed = body.optional("seed")?.filter(|&seed: &i128| seed != -1).map(|seed| seed as u64).or(options.seed);
    let penalties = &mut options.penalties;
    penalties.presence = body.optional("presence_penalty")?.unwrap_or(penalties.presence);
    penalties.frequency = body.optional("frequency_penalty")?.unwrap_or(penalties.frequency);
    for name in ["repeat_penalty", "repetition_penalty"] {
        penalties.repetition = body.optional(name)?.unwrap_or(penalties.repetition);
    }
    options.logit_bias = body.or_default::<BTreeMap<u32, f32>>("logit_bias")?.into_iter().collect();
    for name in ["stop", "stop_sequences"] {
        options.stop.extend(body.if_text(name).into_iter().chain(body.or_default::<Vec<_>>(name)?));
    }
    options.reuse = body.optional("cache_prompt")?.unwrap_or(options.reuse);
    options.single_call = body.optional("parallel_tool_calls")? == Some(false);
    options.template.variables = body.or_default("chat_template_kwargs")?;
    Ok(options)
}

/// A tool as templates take it. `schema` names the field that describes its arguments.
pub fn tool(fields: &mut Fields, schema: &str) -> Outcome<Value> {
    let (name, description): (String, String) = (fields.required("name")?, fields.or_default("description")?);
    let parameters =
        fields.optional::<Map<_, _>>(schema)?.map_or(json!({"type": "object", "properties": {}}), Value::from);
    Ok(json!({"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}))
}

/// OpenAI's `tool_choice`. Chat completions nest what responses keep flat.
pub fn tool_choice(body: &mut Fields) -> Outcome<ToolChoice> {
    match body.if_text("tool_choice").as_deref() {
        Some("auto") => return Ok(ToolChoice::Auto),
        Some("none") => return Ok(ToolChoice::None),
        Some("required") => return Ok(ToolChoice::Required),
        Some(other) => return Err(body.invalid("tool_choice", format!("{other:?} is not supported"))),
        None if body.peek("tool_choice").is_null() => return Ok(ToolChoice::Auto),
        None => {}
    }
    let mut choice = body.object("tool_choice")?;
    match choice.kind() {
        "function" | "custom" if choice.peek("function").is_null() => choice.required("name"),
        "function" => choice.object("function")?.required("name"),
        _ => Err(choice.unknown_kind()),
    }
    .map(ToolChoice::Named)
}

pub fn effort(fields: &mut Fields, name: &str) -> Outcome<Option<Thinking>> {
    Ok(Some(match fields.optional::<String>(name)?.as_deref() {
        None => return Ok(None),
        Some("none") => Thinking::Off,
        Some("minimal" | "low") => Thinking::Effort(Effort::Low),
        Some("medium") => Thinking::Effort(Effort::Medium),
        Some("high" | "xhigh" | "max") => Thinking::Effort(Effort::High),
        Some(other) => return Err(fields.invalid(name, format!("{other:?} is not supported"))),
    }))
}

/// The schema that a format asks for, whether it is nested in `json_schema` or not.
pub fn schema(mut format: Fields) -> Outcome<Option<Value>> {
    match format.kind() {
        "" | "text" => Ok(None),
        "json_object" => Ok(Some(format.optional("schema")?.unwrap_or(json!({"type": "object"})))),
        "json_schema" if format.peek("json_schema").is_null() => format.required("schema").map(Some),
        "json_schema" => format.object("json_schema")?.required("schema").map(Some),
        _ => Err(format.unknown_kind()),
    }
}
