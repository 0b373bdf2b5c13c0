//! The `tojson` filter of transformers, which is Python's `json.dumps`. Jinja's own escapes HTML.

use minijinja::value::{Kwargs, ValueKind};
use minijinja::{Error, State, Value};

use super::jinja::failure;
use super::meter::pay;
use super::quote::ESCAPE;

pub(super) fn tojson(state: &State, value: &Value, options: Kwargs) -> Result<String, Error> {
    let indent: Option<usize> = options.get("indent")?;
    let (comma, colon) = match options.get::<Option<Value>>("separators")? {
        Some(pair) => (pair.get_item_by_index(0)?.to_string(), pair.get_item_by_index(1)?.to_string()),
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
    };
    let sort_keys = options.get::<Option<bool>>("sort_keys")?.unwrap_or(false);
    let ensure_ascii = options.get::<Option<bool>>("ensure_ascii")?.unwrap_or(false);
    options.assert_all_used()?;
    pay(state, value)?;

    let mut writer = Writer { state, indent, comma: &comma, colon: &colon, sort_keys, json: String::new() };
    writer.value(value, 0)?;
    Ok(if ensure_ascii { to_ascii(&writer.json) } else { writer.json })
}

struct Writer<'a, 'template, 'env> {
    state: &'a State<'template, 'env>,
    indent: Option<usize>,
    comma: &'a str,
    colon: &'a str,
    sort_keys: bool,
    json: String,
}

impl Writer<'_, '_, '_> {
    fn value(&mut self, value: &Value, depth: usize) -> Result<(), Error> {
        match value.kind() {
            ValueKind::Undefined => Err(failure("an undefined value has no JSON form")),
            ValueKind::Map | ValueKind::Seq | ValueKind::Iterable => self.container(value, depth),
            _ => self.write(&python_float(value).map_or_else(|| serde_json::to_string(value), Ok).map_err(failure)?, 1),
        }
    }

    fn container(&mut self, container: &Value, depth: usize) -> Result<(), Error> {
        let is_map = container.kind() == ValueKind::Map;
        let mut items = container.try_iter()?;
        if is_map && self.sort_keys {
            let mut keys: Vec<_> = items.collect();
            keys.sort();
            items = Value::from(keys).try_iter()?;
        }
        self.write(if is_map { "{" } else { "[" }, 1)?;
        let mut is_empty = true;
        for item in items {
            if !std::mem::take(&mut is_empty) {
                self.write(self.comma, 1)?;
            }
            self.new_line(depth + 1)?;
            if is_map {
                self.value(&item.to_string().into(), depth)?;
                self.write(self.colon, 1)?;
                self.value(&container.get_item(&item)?, depth + 1)?;
            } else {
                self.value(&item, depth + 1)?;
            }
        }
        if !is_empty {
            self.new_line(depth)?;
        }
        self.write(if is_map { "}" } else { "]" }, 1)
    }

    fn new_line(&mut self, depth: usize) -> Result<(), Error> {
        let Some(indent) = self.indent else { return Ok(()) };
        self.write("\n", 1)?;
        self.write(" ", indent.saturating_mul(depth))
    }

    /// Pays for the text first, since the template chooses the indent and the separators.
    fn write(&mut self, text: &str, times: usize) -> Result<(), Error> {
        self.state.consume_fuel(text.len().saturating_mul(times).div_ceil(64) as u64)?;
        self.json.extend(std::iter::repeat_n(text, times));
        Ok(())
    }
}

/// A float as Python prints it: like Rust's `Debug`, but an exponent has a sign and two digits.
pub(super) fn python_float(value: &Value) -> Option<String> {
    let number = f64::try_from(value.clone()).ok().filter(|_| value.is_number() && !value.is_integer())?;
    let text = format!("{number:?}");
    Some(match text.split_once('e') {
        Some((digits, exponent)) => format!("{digits}e{:+03}", exponent.parse::<i32>().ok()?),
        None => text,
    })
}

fn to_ascii(json: &str) -> String {
    let mut ascii = String::with_capacity(json.len());
    let mut is_escape = false;
    for c in json.chars() {
        is_escape = c == ESCAPE && !is_escape;
        if c <= '~' || is_escape {
            ascii.push(c);
        } else {
            ascii.extend(c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")));
        }
    }
    ascii
}
