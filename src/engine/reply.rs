//! The two ends of a reply: the caller's and the worker's.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::sync::{Arc, Mutex, PoisonError};
use std::task::Poll;

use super::worker::gone;
use super::{Event, Model, Summary};
use crate::Result;

/// A reply that the model's thread is generating. Its last item is [`Event::End`] or an error.
///
/// Read it as an iterator, which blocks, or with [`poll`](Self::poll). It is generated whether or not it is read.
/// Dropping it cancels it.
pub struct Reply {
    /// `None` once the last item has been read.
    events: Option<Receiver<Result<Event>>>,
    link: Arc<Link>,
    /// Keeps the worker alive.
    _model: Model,
}

#[derive(Default)]
struct Link {
    is_stopped: AtomicBool,
    waker: Mutex<Option<Arc<dyn Fn() + Send + Sync>>>,
}

/// Where the worker puts a reply's events.
pub(super) struct Outlet {
    events: Sender<Result<Event>>,
    /// Dropped after `events`, so that a caller is also woken by a worker that dies.
    link: WakeOnDrop,
}

struct WakeOnDrop(Arc<Link>);

impl Reply {
    pub(super) fn new(model: &Model) -> (Self, Outlet) {
        let ((sender, receiver), link) = (mpsc::channel(), Arc::new(Link::default()));
        let outlet = Outlet { events: sender, link: WakeOnDrop(link.clone()) };
        (Self { events: Some(receiver), link, _model: model.clone() }, outlet)
    }

    /// The next item if there is one, without blocking. `Ready(None)` follows the last.
    pub fn poll(&mut self) -> Poll<Option<Result<Event>>> {
        match self.events.as_ref().map(Receiver::try_recv) {
            None => Poll::Ready(None),
            Some(Err(TryRecvError::Empty)) => Poll::Pending,
            Some(received) => Poll::Ready(Some(self.note(received.ok()))),
        }
    }

    /// Has `wake` called whenever there is something new to [`poll`](Self::poll), and once now.
    ///
    /// It runs on the model's thread, so it should only pass the news on, and must not wait for the model.
    pub fn on_ready(&mut self, wake: impl Fn() + Send + Sync + 'static) {
        *self.link.waker.lock().unwrap_or_else(PoisonError::into_inner) = Some(Arc::new(wake));
        self.link.wake();
    }

    /// Generates no more. What was generated already, and [`Event::End`], still follow.
    pub fn stop(&mut self) {
        self.link.is_stopped.store(true, Ordering::Relaxed);
    }

    /// Waits for the end, passing over the other events.
    ///
    /// # Errors
    /// If the reply fails, or its end has been read already.
    pub fn finish(self) -> Result<Summary> {
        match self.last().transpose()? {
            Some(Event::End(summary)) => Ok(summary),
            _ => Err(crate::Error::Input("the reply has been read to its end".into())),
        }
    }

    fn note(&mut self, received: Option<Result<Event>>) -> Result<Event> {
        let item = received.unwrap_or_else(|| Err(gone()));
        if matches!(item, Err(_) | Ok(Event::End(_))) {
            self.events = None;
        }
        item
    }
}

impl Iterator for Reply {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        let received = self.events.as_ref()?.recv();
        Some(self.note(received.ok()))
    }
}

impl Drop for Reply {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Link {
    fn wake(&self) {
        let waker = self.waker.lock().unwrap_or_else(PoisonError::into_inner).clone();
        waker.inspect(|wake| wake());
    }
}

impl Outlet {
    pub fn send(&self, item: Result<Event>) {
        if self.events.send(item).is_ok() {
            self.link.0.wake();
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.link.0.is_stopped.load(Ordering::Relaxed)
    }
}

impl Drop for WakeOnDrop {
    fn drop(&mut self) {
        self.0.wake();
    }
}
