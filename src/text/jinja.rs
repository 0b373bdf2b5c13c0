//! Jinja as transformers sets it up for chat templates.

use minijinja::machinery::{Token, tokenize};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::ValueKind;
use minijinja::{Environment, Error, ErrorKind, State, Value};

use super::meter::{self, pay, pay_for_bytes};
use super::tojson::{python_float, tojson};

const MAX_TIME_FORMAT: usize = 256;

pub(super) fn environment() -> Result<Environment<'static>, Error> {
    let mut jinja = Environment::new();
    jinja.set_syntax(SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build()?);
    jinja.set_unknown_method_callback(python_method);
    jinja.add_filter("tojson", tojson);
    jinja.add_function("raise_exception", |message: &str| Err::<Value, _>(failure(message)));
    jinja.add_function("strftime_now", |format: &str| {
        if format.len() > MAX_TIME_FORMAT {
            return Err(failure(format!("a time format is over {MAX_TIME_FORMAT} bytes long")));
        }
        jiff::fmt::strtime::format(format, &jiff::Zoned::now()).map_err(failure)
    });
    jinja.set_formatter(|output, state, value| minijinja::escape_formatter(output, state, &string(state, value)?));
    // minijinja has these three too, with other results than Python's.
    jinja.add_filter("string", string);
    jinja.add_test("iterable", |value: &Value| !value.is_none() && value.try_iter().is_ok());
    jinja.add_test("sequence", |value: &Value| {
        minijinja::tests::is_sequence(value) || matches!(value.kind(), ValueKind::String | ValueKind::Map)
    });
    // Python has neither, and the meter cannot see what they cost.
    jinja.remove_global("debug");
    jinja.remove_filter("chain");
    meter::install(&mut jinja);
    Ok(jinja)
}

/// The same template in the syntax that minijinja reads.
pub(super) fn respell(jinja: &Environment, source: &str) -> String {
    // Python's Jinja reads every line ending as a newline.
    let source = source.replace("\r\n", "\n");
    let (mut respelled, mut done, mut starts_tag) = (String::new(), 0, false);
    for (token, span) in tokenize(&source, false, jinja.syntax().clone()).map_while(Result::ok) {
        // These tags only mark the assistant's text for training.
        if let (true, Token::Ident(name @ ("generation" | "endgeneration"))) = (starts_tag, &token) {
            respelled.extend([&source[done..span.start_offset as usize], &name.replace("generation", "with")]);
            done = span.end_offset as usize;
        }
        starts_tag = matches!(token, Token::BlockStart);
    }
    respelled + &source[done..]
}

fn python_method(state: &mut State, value: &Value, method: &str, arguments: &[Value]) -> Result<Value, Error> {
    if let (Some(pattern), "format") = (value.as_str(), method) {
        // Any number in the pattern may be a width to pad to.
        for number in pattern.split(|c: char| !c.is_ascii_digit()).filter_map(|digits| digits.parse().ok()) {
            pay_for_bytes(state, number)?;
        }
    }
    minijinja_contrib::pycompat::unknown_method_callback(state, value, method, arguments)
}

/// Python's `str`.
fn string(state: &State, value: &Value) -> Result<Value, Error> {
    pay(state, value)?;
    python_float(value).map_or_else(|| minijinja::filters::string(state, value), |text| Ok(text.into()))
}

pub(super) fn failure(cause: impl ToString) -> Error {
    Error::new(ErrorKind::InvalidOperation, cause.to_string())
}
