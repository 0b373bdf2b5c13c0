//! Who may use the server.

use std::net::IpAddr;
use std::sync::Arc;

use axum::extract::{Request, State};
use axum::http::header::{self, HeaderName};
use axum::http::uri::Authority;
use axum::http::{HeaderMap, HeaderValue, Method, StatusCode};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use subtle::ConstantTimeEq;

use super::failure::{Dialect, Failure, Outcome};

pub struct Guard {
    pub key: Option<String>,
    /// Besides `localhost` and loopback addresses.
    pub hosts: Vec<String>,
    /// Whether it listens beyond loopback, and so may be reached under any of the machine's addresses.
    pub is_exposed: bool,
    /// Besides the server's own.
    pub origins: Vec<String>,
}

/// Refuses what a web page could send without the user's consent, and answers for the origins that were allowed.
pub async fn check_source(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    if let Err(failure) = guard.check_source(headers) {
        return failure.response(Dialect::of(request.uri(), headers));
    }
    let Some(origin) = headers.get(header::ORIGIN).cloned() else { return next.run(request).await };
    let mut response = if request.method() == Method::OPTIONS {
        let asked = headers.get(header::ACCESS_CONTROL_REQUEST_HEADERS).cloned();
        let allowed = asked.map(|asked| [(header::ACCESS_CONTROL_ALLOW_HEADERS, asked)]);
        (StatusCode::NO_CONTENT, allowed, [(header::ACCESS_CONTROL_ALLOW_METHODS, "GET, POST")]).into_response()
    } else {
        next.run(request).await
    };
    response.headers_mut().insert(header::ACCESS_CONTROL_ALLOW_ORIGIN, origin);
    response.headers_mut().insert(header::VARY, HeaderValue::from_static("origin"));
    response
}

pub async fn check_key(State(guard): State<Arc<Guard>>, request: Request, next: Next) -> Response {
    let headers = request.headers();
    let bearer = text(headers, header::AUTHORIZATION).and_then(|value| value.split_once(' '));
    let bearer = bearer.filter(|(scheme, _)| scheme.eq_ignore_ascii_case("bearer")).map(|(_, key)| key);
    let mut offered = bearer.into_iter().chain(text(headers, HeaderName::from_static("x-api-key")));
    if guard.key.as_ref().is_some_and(|key| !offered.any(|offered| key.as_bytes().ct_eq(offered.as_bytes()).into())) {
        let failure = Failure::new(StatusCode::UNAUTHORIZED, "the API key is missing or wrong");
        return failure.response(Dialect::of(request.uri(), headers));
    }
    next.run(request).await
}

impl Guard {
    fn check_source(&self, headers: &HeaderMap) -> Outcome<()> {
        let refuse =
            |what, flag| Err(Failure::new(StatusCode::FORBIDDEN, format!("{what} is refused; {flag} allows it")));
        let host = text(headers, header::HOST).unwrap_or_default();
        if !host.parse().is_ok_and(|authority: Authority| self.answers_to(authority.host())) {
            return refuse(format!("the host {host:?}"), "--allow-host");
        }
        let Some(origin) = text(headers, header::ORIGIN) else { return Ok(()) };
        let is_own = origin.split_once("://").is_some_and(|(_, authority)| authority.eq_ignore_ascii_case(host));
        if is_own || self.origins.iter().any(|allowed| allowed.trim_end_matches('/').eq_ignore_ascii_case(origin)) {
            return Ok(());
        }
        refuse(format!("the origin {origin:?}"), "--allow-origin")
    }

    /// A page can make its own name resolve to this machine, so unknown names are refused.
    fn answers_to(&self, host: &str) -> bool {
        let address = host.trim_matches(['[', ']']).parse::<IpAddr>();
        address.is_ok_and(|address| self.is_exposed || address.is_loopback())
            || self.hosts.iter().map(String::as_str).chain(["localhost"]).any(|known| known.eq_ignore_ascii_case(host))
    }
}

/// A value that is not ASCII counts as empty, and so matches nothing.
fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}
