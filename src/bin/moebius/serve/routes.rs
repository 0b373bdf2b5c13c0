//! What each path does.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use axum::body::{self, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::from_fn_with_state;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get, post};
use serde_json::{Value, json};

use super::failure::{Dialect, Failure, Outcome};
use super::fields::Fields;
use super::guard::{self, Guard};
use super::relay::{self, Relay};
use super::request::{self, Prompt, Translate};
use super::{Server, completions, json_response, messages, page, responses};

const MAX_BODY_BYTES: usize = 32 << 20;
const BODY_TIME: Duration = Duration::from_secs(60);

type Shared = State<Arc<Server>>;

#[derive(Clone, Copy, PartialEq)]
enum Goal {
    Reply,
    Count,
}

pub fn router(server: Arc<Server>, guard: Arc<Guard>) -> Router {
    Router::new()
        .route("/v1/chat/completions", api(completions::chat, Goal::Reply))
        .route("/v1/completions", api(completions::text, Goal::Reply))
        .route("/v1/responses", api(responses::translate, Goal::Reply))
        .route("/v1/messages", api(messages::translate_turn, Goal::Reply))
        .route("/v1/messages/count_tokens", api(messages::translate, Goal::Count))
        .route("/v1/models", get(models))
        .route("/v1/models/{*name}", get(async |State(server): Shared| json_response(&model(&server))))
        .route("/experts", get(experts))
        .route("/metrics", get(metrics))
        .route_layer(from_fn_with_state(guard.clone(), guard::check_key))
        .route("/health", get(health))
        .merge(page::routes())
        .fallback(async |request: Request| unrouted(StatusCode::NOT_FOUND, &request))
        .method_not_allowed_fallback(async |request: Request| unrouted(StatusCode::METHOD_NOT_ALLOWED, &request))
        .layer(from_fn_with_state(guard, guard::check_source))
        .with_state(server)
}

fn api(translate: Translate, goal: Goal) -> MethodRouter<Arc<Server>> {
    post(move |State(server): Shared, request: Request| async move {
        let dialect = Dialect::of(request.uri(), request.headers());
        answer(server, request, translate, goal).await.unwrap_or_else(|failure| failure.response(dialect))
    })
}

async fn answer(server: Arc<Server>, request: Request, translate: Translate, goal: Goal) -> Outcome<Response> {
    let bytes = read_body(request).await?;
    let full = |_| Failure::new(StatusCode::TOO_MANY_REQUESTS, "the queue is full; try again shortly");
    let place = server.places.clone().try_acquire_owned().map_err(full)?;
    // Tokenizing a long prompt, or compiling a schema, would hold up the streams.
    let relay = blocking(move || {
        let mut body = Fields::parse(&bytes)?;
        let (name, streams) = (body.optional("model")?, body.or_default::<bool>("stream")?);
        let options = request::sampling(&mut body, &server.defaults)?;
        let request::Request { prompt, options, mut writer } =
            translate(&mut body, name.unwrap_or_else(|| server.name.clone()), options)?;
        let reply = match &prompt {
            Prompt::Messages(messages) if goal == Goal::Count => {
                let count = server.model.count_tokens(messages, &options)?;
                return Ok(Begun::Answered(json_response(&json!({"input_tokens": count}))));
            }
            Prompt::Messages(messages) => server.model.reply(messages, &options),
            Prompt::Text(text) => server.model.complete(text, &options),
            Prompt::Ids(ids) => server.model.complete_ids(ids, &options),
        };
        match reply.map_err(Failure::from) {
            Ok(reply) if streams => Ok(Begun::Answered(Relay::new(server, reply, writer, place).stream())),
            Ok(reply) => Ok(Begun::Awaited(Box::new(Relay::new(server, reply, writer, place)))),
            Err(failure) if streams && failure.overflow.is_some() && writer.streams_overflow() => {
                let frames = [writer.start(&moebius::Counts::default()), vec![writer.fail(&failure)]].concat();
                Ok(Begun::Answered(relay::events(futures_util::stream::iter(frames))))
            }
            Err(failure) => Err(failure),
        }
    });
    match relay.await? {
        Begun::Answered(response) => Ok(response),
        Begun::Awaited(relay) => relay.whole().await,
    }
}

enum Begun {
    Answered(Response),
    Awaited(Box<Relay>),
}

async fn read_body(request: Request) -> Outcome<Bytes> {
    let too_large =
        || Failure::new(StatusCode::PAYLOAD_TOO_LARGE, format!("the body is over {} MiB", MAX_BODY_BYTES >> 20));
    if request.body().size_hint().lower() > MAX_BODY_BYTES as u64 {
        return Err(too_large());
    }
    let read = tokio::time::timeout(BODY_TIME, body::to_bytes(request.into_body(), MAX_BODY_BYTES)).await;
    // Reading also fails for a client that has left, which hears nothing.
    read.map_err(|_| Failure::new(StatusCode::REQUEST_TIMEOUT, "the body did not arrive"))?.map_err(|_| too_large())
}

async fn blocking<T: Send + 'static>(work: impl FnOnce() -> Outcome<T> + Send + 'static) -> Outcome<T> {
    tokio::task::spawn_blocking(work).await.map_err(|error| Failure::new(StatusCode::INTERNAL_SERVER_ERROR, error))?
}

/// The fields of both APIs, with the context under each name that clients look for.
fn model(server: &Server) -> Value {
    let (name, context) = (&server.name, server.model.context());
    json!({
        "id": name, "object": "model", "created": server.start.as_second(), "owned_by": "moebius",
        "type": "model", "display_name": name, "created_at": server.start.to_string(), "lifecycle": "active",
        "context_length": context, "context_window": context, "max_model_len": context, "max_input_tokens": context,
    })
}

async fn models(State(server): Shared) -> Response {
    let name = &server.name;
    json_response(
        &json!({"object": "list", "data": [model(&server)], "has_more": false, "first_id": name, "last_id": name}),
    )
}

async fn health(State(server): Shared) -> Response {
    match server.model.activity().failure {
        None => json_response(&json!({"status": "ok"})),
        Some(cause) => Failure::new(StatusCode::SERVICE_UNAVAILABLE, cause).response(Dialect::OpenAi),
    }
}

async fn metrics(State(server): Shared) -> Response {
    let kind = [(header::CONTENT_TYPE, "application/openmetrics-text; version=1.0.0; charset=utf-8")];
    match blocking(move || Ok(server.metrics.report(&server.model))).await {
        Ok(text) => (kind, text).into_response(),
        Err(failure) => failure.response(Dialect::OpenAi),
    }
}

/// What the page draws. A layer's residency is a string of 0 and 1, a fifth of the size of a list.
async fn experts(State(server): Shared) -> Response {
    let describe = move || {
        let map = server.model.expert_map()?;
        let digits = |layer: &Vec<bool>| String::from_iter(layer.iter().map(|&is_in| if is_in { '1' } else { '0' }));
        let (resident, counts) = (Vec::from_iter(map.resident.iter().map(digits)), server.model.expert_counts());
        Ok(json!({"resident": resident, "routed": map.routed, "hit_rate": counts.and_then(|it| it.hit_rate())}))
    };
    blocking(describe).await.map_or_else(|failure| failure.response(Dialect::OpenAi), |map| json_response(&map))
}

fn unrouted(status: StatusCode, request: &Request) -> Response {
    let failure = Failure::new(status, format!("there is no {} {}", request.method(), request.uri().path()));
    failure.response(Dialect::of(request.uri(), request.headers()))
}
