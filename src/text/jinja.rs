//! Jinja as transformers sets it up for chat templates.

use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::tojson::{python_float, tojson};

/// As deep as `serde_json` reads.
const MAX_DEPTH: usize = 128;

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(minijinja_contrib::pycompat::unknown_method_callback);
    jinja.add_filter("tojson", tojson);
    jinja.add_function("raise_exception", |message: &str| Err::<Value, _>(failure(message)));
    jinja.add_function("strftime_now", |format: &str| {
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
    });
    jinja.set_formatter(|output, state, value| minijinja::escape_formatter(output, state, &string(state, value)?));
    // minijinja has these three too, with other results than Python's.
    jinja.add_filter("string", string);
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        minijinja::tests::is_sequence(value) || matches!(value.kind(), ValueKind::String | ValueKind::Map)
    });
    Ok(jinja)
}

/// Python's `str`.
fn string(state: &State, value: &Value) -> Result<Value, Error> {
    pay_for_items(state, value, 0)?;
    python_float(value).map_or_else(|| minijinja::filters::string(state, value), |text| Ok(text.into()))
}

/// Charges for a container before it is written out. minijinja does so afterwards, which is too late for one
/// that holds itself, or the same list many times over.
pub(super) fn pay_for_items(state: &State, value: &Value, depth: usize) -> Result<(), Error> {
    if depth > MAX_DEPTH {
        return Err(failure("a value is nested too deeply"));
    }
    if !matches!(value.kind(), ValueKind::Map | ValueKind::Seq | ValueKind::Iterable) {
        return Ok(());
    }
    for item in value.try_iter()? {
        let entry = (value.kind() == ValueKind::Map).then(|| value.get_item(&item)).transpose()?;
        for part in std::iter::once(item).chain(entry) {
            state.consume_fuel(1 + part.as_str().map_or(0, str::len) as u64 / 64)?;
            pay_for_items(state, &part, depth + 1)?;
        }
    }
    Ok(())
}

pub(super) fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
