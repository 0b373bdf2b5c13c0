//! `moebius serve`. Each API's file translates a body to a `request`, and gives the `relay` a writer for its reply.

mod completions;
mod failure;
mod fields;
mod guard;
mod history;
mod messages;
mod metrics;
mod page;
mod relay;
mod request;
mod responses;
mod routes;

use std::net::{TcpListener, ToSocketAddrs};
use std::sync::Arc;
use std::time::Duration;
use std::{env, io};

use axum::http::header;
use axum::response::{IntoResponse, Response};
use axum::serve::ListenerExt;
use clap::Args;
use jiff::{SignedDuration, Timestamp};
use moebius::{LoadOptions, Model, ReplyOptions};
use tokio::sync::{Notify, Semaphore, watch};

use crate::Result;
use crate::setup::{ModelName, Sampling, Setup, load};
use crate::terminal::note;
use guard::Guard;
use metrics::Metrics;

/// Replies that the model generates at once.
const RUNNING: usize = 8;
/// How long clients get to take their last bytes when the server ends.
const FAREWELL: Duration = Duration::from_secs(2);

#[derive(Args)]
pub struct Serve {
    #[command(flatten)]
    model: ModelName,
    /// The address to listen on; any but loopback needs a key
    #[arg(long, value_name = "H", default_value = "127.0.0.1")]
    host: String,
    /// 0 takes any free port
    #[arg(long, value_name = "P", default_value_t = 8080)]
    port: u16,
    /// The key that clients must send [default: $MOEBIUS_API_KEY]
    #[arg(long, value_name = "K")]
    api_key: Option<String>,
    /// Another name under which the server may be reached
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,
    /// A web origin that may call the server, such as http://localhost:3000
    #[arg(long, value_name = "ORIGIN")]
    allow_origin: Vec<String>,
    /// Requests that may wait, beyond the eight that run
    #[arg(long, value_name = "N", default_value_t = 64)]
    queue: u16,
    /// Free the state of earlier chats, and the expert cache, after this long without a request, such as 30s or 2h
    #[arg(long, value_name = "TIME", default_value = "10m", value_parser = duration)]
    idle: Duration,
    /// The most tokens in a reply whose request names none [default: until the context is full]
    #[arg(short = 'n', long, value_name = "N", allow_negative_numbers = true)]
    max_tokens: Option<usize>,
    /// The most tokens in a chat [default: what the model was trained for, or all that fits]
    #[arg(long, value_name = "N", allow_negative_numbers = true)]
    context: Option<usize>,
    #[command(flatten)]
    sampling: Sampling,
}

struct Server {
    model: Model,
    name: String,
    start: Timestamp,
    /// For what a request leaves out.
    defaults: ReplyOptions,
    places: Arc<Semaphore>,
    metrics: Metrics,
    was_used: Notify,
    is_stopping: watch::Sender<bool>,
}

impl Serve {
    pub fn execute(self, setup: &Setup) -> Result {
        let defaults = ReplyOptions { max_tokens: self.max_tokens, ..self.sampling.options()? };
        let (listener, guard) = self.listen()?;
        let (device, file) = setup.open(&self.model)?;
        file.check_tokenizer()?;
        let name = file.path().file_stem().unwrap_or_default().to_string_lossy().into_owned();
        let model = load(file, &device, &LoadOptions { context: self.context, ..setup.options_for(&defaults) })?;
        model.file().tokenizer()?;
        let server = Arc::new(Server {
            model,
            name,
            start: Timestamp::now(),
            defaults,
            places: Arc::new(Semaphore::new(self.places())),
            metrics: Metrics::default(),
            was_used: Notify::new(),
            is_stopping: watch::Sender::new(false),
        });
        // Few threads prepare requests, since each may need many times its body in memory.
        let mut runtime = tokio::runtime::Builder::new_multi_thread();
        runtime
            .worker_threads(2)
            .max_blocking_threads(4)
            .enable_all()
            .build()?
            .block_on(self.run(server, listener, guard))
    }

    fn places(&self) -> usize {
        RUNNING + usize::from(self.queue)
    }

    /// This comes before the model, so that a wrong address costs no load.
    fn listen(&self) -> Result<(TcpListener, Guard)> {
        let key = self.api_key.clone().or_else(|| env::var("MOEBIUS_API_KEY").ok()).filter(|key| !key.is_empty());
        let failed = |error: io::Error| format!("cannot listen on {}:{}: {error}", self.host, self.port);
        let addresses =
            Vec::from_iter((self.host.trim_matches(['[', ']']), self.port).to_socket_addrs().map_err(failed)?);
        let is_exposed = addresses.iter().any(|address| !address.ip().is_loopback());
        if is_exposed && key.is_none() {
            return Err(format!("listening on {} lets other machines in, so it needs --api-key", self.host).into());
        }
        let listener = TcpListener::bind(&addresses[..]).map_err(failed)?;
        listener.set_nonblocking(true)?;
        let hosts = self.allow_host.iter().chain([&self.host]).cloned().collect();
        Ok((listener, Guard { key, hosts, is_exposed, origins: self.allow_origin.clone() }))
    }

    async fn run(&self, server: Arc<Server>, listener: TcpListener, guard: Guard) -> Result {
        let signal = termination()?;
        note!("Serving {} on {} at http://{}", server.name, server.model.device(), listener.local_addr()?);
        let listener = tokio::net::TcpListener::from_std(listener)?.tap_io(|stream| _ = stream.set_nodelay(true));
        let mut stop = server.is_stopping.subscribe();
        let serving = axum::serve(listener, routes::router(server.clone(), Arc::new(guard)))
            .with_graceful_shutdown(async move { _ = stop.changed().await });
        let ending = async {
            signal.await;
            server.is_stopping.send_replace(true);
            tokio::time::sleep(FAREWELL).await;
        };
        tokio::select! {
            served = serving => Ok(served?),
            () = ending => Ok(()),
            () = self.forget_when_idle(&server) => Ok(()),
        }
    }

    async fn forget_when_idle(&self, server: &Server) {
        loop {
            while tokio::time::timeout(self.idle, server.was_used.notified()).await.is_ok() {}
            // A reply that is under way starts the wait anew when it ends.
            if server.places.available_permits() == self.places() {
                server.model.forget();
            }
            server.was_used.notified().await;
        }
    }
}

#[cfg(unix)]
fn termination() -> io::Result<impl Future<Output = ()>> {
    use tokio::signal::unix::{SignalKind, signal};
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    Ok(async move {
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    })
}

#[cfg(not(unix))]
fn termination() -> io::Result<impl Future<Output = ()>> {
    Ok(async { _ = tokio::signal::ctrl_c().await })
}

fn duration(text: &str) -> Result<Duration> {
    Ok(text.parse::<SignedDuration>()?.try_into()?)
}

fn json_response(value: &serde_json::Value) -> Response {
    ([(header::CONTENT_TYPE, "application/json")], value.to_string()).into_response()
}
