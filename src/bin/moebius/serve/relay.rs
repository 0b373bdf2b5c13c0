//! Carries a reply from the model to a client, as events or whole.

use std::convert::Infallible;
use std::mem::take;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use axum::http::StatusCode;
use axum::response::sse::{self, Sse};
use axum::response::{IntoResponse, Response};
use moebius::text::Tokenizer;
use moebius::{Counts, Event, Odds, Reply, Summary, ToolCall};
use serde_json::{Value, json};
use tokio::sync::{Notify, OwnedSemaphorePermit, mpsc};
use tokio::time::{Instant, timeout_at};

use super::failure::{Failure, Outcome};
use super::{Server, json_response};

const KEEP_ALIVE: Duration = Duration::from_secs(5);
/// How long a client may take nothing, once its connection's buffers are full.
const STALL: Duration = Duration::from_secs(10);

/// The data of server-sent events. An object's `type` names its event, and `null` is a comment.
pub type Frames = Vec<Value>;

pub enum Piece {
    Reasoning(String),
    /// With the log-probabilities of its tokens, in OpenAI's shape, if they were asked for.
    Text(String, Vec<Value>),
    Call(ToolCall),
}

/// Puts a reply in an API's words. A plain reply passes through the same calls as a streamed one.
pub trait Writer: Send {
    fn start(&mut self, counts: &Counts) -> Frames;
    fn push(&mut self, piece: Piece, counts: &Counts) -> Frames;
    fn keep_alive(&mut self) -> Value;
    /// The last frames, and the body for a client that does not stream.
    fn finish(&mut self, summary: &Summary) -> (Frames, Value);
    fn fail(&mut self, failure: &Failure) -> Value;
    /// Whether streaming clients expect to hear of a prompt that is too long in an event, not in the status.
    fn streams_overflow(&self) -> bool {
        false
    }
}

/// Dropping it cancels the reply and frees its place.
pub struct Relay {
    server: Arc<Server>,
    reply: Reply,
    news: Arc<Notify>,
    writer: Box<dyn Writer>,
    has_started: bool,
    counts: Counts,
    odds: Vec<Value>,
    _place: OwnedSemaphorePermit,
}

impl Relay {
    pub fn new(server: Arc<Server>, mut reply: Reply, writer: Box<dyn Writer>, place: OwnedSemaphorePermit) -> Self {
        let news = Arc::new(Notify::new());
        let wake = news.clone();
        reply.on_ready(move || wake.notify_one());
        let counts = Counts::default();
        Self { server, reply, news, writer, has_started: false, counts, odds: Vec::new(), _place: place }
    }

    pub async fn whole(mut self) -> Outcome<Response> {
        loop {
            let event = self.next().await?;
            if let (_, Some(body)) = self.write(event)? {
                return Ok(json_response(&body));
            }
        }
    }

    /// A task of its own does the writing, because the connection's does not run while the client takes nothing.
    pub fn stream(self) -> Response {
        let (sender, mut receiver) = mpsc::channel(16);
        tokio::spawn(async move {
            tokio::select! {
                () = sender.closed() => {}
                () = self.send_all(&sender) => {}
            }
        });
        events(futures_util::stream::poll_fn(move |context| receiver.poll_recv(context)))
    }

    async fn send_all(mut self, sender: &mpsc::Sender<Value>) {
        let (mut deadline, mut is_over) = (Instant::now() + KEEP_ALIVE, false);
        while !is_over {
            let step = match timeout_at(deadline, self.next()).await {
                Ok(event) => event.and_then(|event| self.write(event)),
                Err(_) => Ok(([self.start(), vec![self.writer.keep_alive()]].concat(), None)),
            };
            is_over = !matches!(step, Ok((_, None)));
            for frame in step.map_or_else(|failure| vec![self.writer.fail(&failure)], |(frames, _)| frames) {
                if sender.send_timeout(frame, STALL).await.is_err() {
                    return;
                }
                deadline = Instant::now() + KEEP_ALIVE;
            }
        }
    }

    async fn next(&mut self) -> Outcome<Event> {
        let stopping = || Failure::new(StatusCode::SERVICE_UNAVAILABLE, "the server is shutting down");
        loop {
            if let Poll::Ready(event) = self.reply.poll() {
                return Ok(event.ok_or_else(stopping)??);
            }
            let mut stop = self.server.is_stopping.subscribe();
            tokio::select! {
                () = self.news.notified() => {}
                _ = stop.wait_for(|&is_stopping| is_stopping) => return Err(stopping()),
            }
        }
    }

    fn start(&mut self) -> Frames {
        if std::mem::replace(&mut self.has_started, true) { Vec::new() } else { self.writer.start(&self.counts) }
    }

    fn write(&mut self, event: Event) -> Outcome<(Frames, Option<Value>)> {
        if let Event::Progress(counts) = event {
            self.counts = counts;
        }
        let mut frames = self.start();
        let piece = match event {
            Event::Reasoning(text) => Piece::Reasoning(text),
            Event::Text(text) => Piece::Text(text, take(&mut self.odds)),
            Event::ToolCall(call) => Piece::Call(call),
            Event::Token(token) => {
                self.counts.generated += 1;
                if let Some(odds) = token.odds.filter(|_| token.is_text) {
                    self.odds.push(odds_json(self.server.model.file().tokenizer()?, token.id, &odds));
                }
                return Ok((frames, None));
            }
            Event::End(summary) => {
                self.counts = summary.counts;
                let (last, body) = self.writer.finish(&summary);
                return Ok(([frames, last].concat(), Some(body)));
            }
            _ => return Ok((frames, None)),
        };
        frames.extend(self.writer.push(piece, &self.counts));
        Ok((frames, None))
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.server.metrics.record(&self.counts);
        self.server.was_used.notify_one();
    }
}

pub fn events(frames: impl futures_util::Stream<Item = Value> + Send + 'static) -> Response {
    let event = |frame: Value| match (&frame, frame["type"].as_str()) {
        (Value::Null, _) => sse::Event::default().comment("keep-alive"),
        (Value::String(text), _) => sse::Event::default().data(text),
        (_, Some(kind)) => sse::Event::default().event(kind).data(frame.to_string()),
        (_, None) => sse::Event::default().data(frame.to_string()),
    };
    Sse::new(futures_util::StreamExt::map(frames, move |frame| Ok::<_, Infallible>(event(frame)))).into_response()
}

pub fn new_id(prefix: &str) -> String {
    format!("{prefix}{:024x}", fastrand::u128(..) >> 32)
}

fn odds_json(tokenizer: &Tokenizer, id: u32, odds: &Odds) -> Value {
    let entry = |id, log_probability: f32| {
        let bytes = tokenizer.bytes(id);
        json!({"token": String::from_utf8_lossy(bytes), "logprob": log_probability, "bytes": bytes})
    };
    let mut chosen = entry(id, odds.log_probability);
    chosen["top_logprobs"] = odds.likeliest.iter().map(|&(id, log_probability)| entry(id, log_probability)).collect();
    chosen
}
