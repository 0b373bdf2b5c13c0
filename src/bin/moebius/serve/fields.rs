//! Reads a request's JSON so that every refusal names its parameter.

use axum::http::StatusCode;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::failure::{Failure, Outcome};

/// A parsed value takes some 40 times the bytes of its shortest spelling.
const MAX_VALUES: usize = 1 << 20;

/// An object, from which the fields are taken one by one. `null` is the same as absent.
#[derive(Default)]
pub struct Fields {
    /// Such as `messages[2].`
    prefix: String,
    map: Map<String, Value>,
}

impl Fields {
    /// serde_json refuses more than 128 levels of nesting.
    pub fn parse(body: &[u8]) -> Outcome<Self> {
        let refuse = |cause| Failure::new(StatusCode::BAD_REQUEST, cause);
        if body.iter().filter(|byte| b",[{".contains(byte)).count() > MAX_VALUES {
            return Err(refuse(format!("the body has more than {MAX_VALUES} commas and brackets")));
        }
        let map =
            serde_json::from_slice(body).map_err(|error| refuse(format!("the body is no JSON object: {error}")))?;
        Ok(Self { prefix: String::new(), map })
    }

    pub fn peek(&self, name: &str) -> &Value {
        self.map.get(name).unwrap_or(&Value::Null)
    }

    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Outcome<Option<T>> {
        let value = self.map.swap_remove(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|error| self.invalid(name, error))
    }

    pub fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Outcome<T> {
        Ok(self.optional(name)?.unwrap_or_default())
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Outcome<T> {
        self.optional(name)?.ok_or_else(|| self.invalid(name, "is required"))
    }

    /// The field, if it is a string. Many are either that or something longer.
    pub fn if_text(&mut self, name: &str) -> Option<String> {
        self.peek(name).is_string().then(|| self.optional(name).ok().flatten()).flatten()
    }

    /// Empty if absent.
    pub fn object(&mut self, name: &str) -> Outcome<Self> {
        Ok(Self { map: self.or_default(name)?, prefix: format!("{}{name}.", self.prefix) })
    }

    /// Empty if absent.
    pub fn objects(&mut self, name: &str) -> Outcome<Vec<Self>> {
        let maps = self.or_default::<Vec<_>>(name)?.into_iter().enumerate();
        Ok(maps.map(|(index, map)| Self { prefix: format!("{}{name}[{index}].", self.prefix), map }).collect())
    }

    pub fn kind(&self) -> &str {
        self.peek("type").as_str().unwrap_or_default()
    }

    /// Refuses each of these unless it has the JSON value with which it changes nothing.
    pub fn refuse(&self, unsupported: &[(&str, &str)]) -> Outcome<()> {
        for (name, neutral) in unsupported {
            let (value, neutral) = (self.peek(name), neutral.parse::<Value>().unwrap_or_default());
            if !(value.is_null() || *value == neutral || value.is_number() && value.as_f64() == neutral.as_f64()) {
                let but = if neutral.is_null() { String::new() } else { format!(", except as {neutral}") };
                return Err(self.invalid(name, format!("is not supported{but}")));
            }
        }
        Ok(())
    }

    pub fn unknown_kind(&self) -> Failure {
        self.invalid("type", format!("{:?} is not supported", self.kind()))
    }

    pub fn invalid(&self, name: &str, cause: impl ToString) -> Failure {
        Failure::invalid(&format!("{}{name}", self.prefix), cause)
    }
}
