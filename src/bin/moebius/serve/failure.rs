//! Refusals and faults, in the shape that each API gives them.

use axum::http::{HeaderMap, StatusCode, Uri, header};
use axum::response::{IntoResponse, Response};
use moebius::Error;
use serde_json::{Value, json};

use super::json_response;

pub type Outcome<T> = Result<T, Failure>;

/// Whose error shape a client expects.
#[derive(Clone, Copy, PartialEq)]
pub enum Dialect {
    OpenAi,
    Anthropic,
}

pub struct Failure {
    pub status: StatusCode,
    message: String,
    parameter: Option<String>,
    /// The tokens of a prompt that is too long, and of the context.
    pub overflow: Option<(usize, usize)>,
}

impl Dialect {
    pub fn of(uri: &Uri, headers: &HeaderMap) -> Self {
        match uri.path().starts_with("/v1/messages") || headers.contains_key("anthropic-version") {
            true => Self::Anthropic,
            false => Self::OpenAi,
        }
    }
}

impl Failure {
    pub fn new(status: StatusCode, message: impl ToString) -> Self {
        Self { status, message: message.to_string(), parameter: None, overflow: None }
    }

    pub fn invalid(parameter: &str, cause: impl ToString) -> Self {
        let message = format!("{parameter}: {}", cause.to_string());
        Self { parameter: Some(parameter.into()), ..Self::new(StatusCode::BAD_REQUEST, message) }
    }

    pub fn body(&self, dialect: Dialect) -> Value {
        let kind = match (self.status.as_u16(), dialect) {
            (401, _) => "authentication_error",
            (403, _) => "permission_error",
            (429, _) => "rate_limit_error",
            (404, Dialect::Anthropic) => "not_found_error",
            (413, Dialect::Anthropic) => "request_too_large",
            (500.., Dialect::Anthropic) => "api_error",
            (500.., Dialect::OpenAi) => "server_error",
            _ => "invalid_request_error",
        };
        // Clients look for these very words to decide that they should compact their history.
        let message = match (self.overflow, dialect) {
            (None, _) => self.message.clone(),
            (Some((tokens, most)), Dialect::Anthropic) => {
                format!("prompt is too long: {tokens} tokens > {most} maximum")
            }
            (Some((tokens, most)), Dialect::OpenAi) => format!(
                "This model's maximum context length is {most} tokens. However, your messages resulted in {tokens} \
                 tokens, which exceeds the context window."
            ),
        };
        let code = self.overflow.map(|_| "context_length_exceeded");
        match dialect {
            Dialect::Anthropic => json!({"type": "error", "error": {"type": kind, "message": message}}),
            Dialect::OpenAi => {
                json!({"error": {"message": message, "type": kind, "param": self.parameter, "code": code}})
            }
        }
    }

    pub fn response(&self, dialect: Dialect) -> Response {
        let retry = (self.status == StatusCode::TOO_MANY_REQUESTS).then_some([(header::RETRY_AFTER, "1")]);
        (self.status, retry, json_response(&self.body(dialect))).into_response()
    }
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        let status = match error {
            Error::Input(_) | Error::Template(_) | Error::ContextOverflow { .. } => StatusCode::BAD_REQUEST,
            Error::OutOfMemory(_) | Error::Device(_) => StatusCode::SERVICE_UNAVAILABLE,
            _ => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let overflow = match error {
            Error::ContextOverflow { tokens, context } => Some((tokens, context)),
            _ => None,
        };
        Self { overflow, ..Self::new(status, error) }
    }
}
