//! Tracks what each connection is doing, to choose which one to evict.

use std::sync::Arc;

use axum::{
    Router,
    body::Body,
    http::{Request, header},
    response::Response,
};
use http_body_util::BodyExt;
use parking_lot::Mutex;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

/// The phase of a connection, in eviction order.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Phase {
    /// The client has yet to send a request or to read a response. Any client can prolong this phase.
    WaitingForClient,
    /// The request has been read, and its handler is running.
    Handling,
    /// The last response is a file, such as an export. Only a client with a token or a session gets one.
    Downloading,
}

/// The connection with the lowest priority is evicted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Priority {
    phase: Phase,
    /// The time of the last phase change or write. Reads do not count, since a client can trickle its request.
    last_progress_at: Instant,
}

/// The state that a connection's task shares with the accept loop.
pub(super) struct Activity {
    priority: Mutex<Priority>,
    closing: CancellationToken,
}

impl Activity {
    /// Creates the state of a connection that has just been accepted.
    pub(super) fn new() -> Arc<Self> {
        let priority = Priority { phase: Phase::WaitingForClient, last_progress_at: Instant::now() };
        Arc::new(Self { priority: Mutex::new(priority), closing: CancellationToken::new() })
    }

    /// Returns the connection's current priority.
    pub(super) fn get_priority(&self) -> Priority {
        *self.priority.lock()
    }

    /// Returns the time of the last phase change or write.
    pub(super) fn get_last_progress_time(&self) -> Instant {
        self.get_priority().last_progress_at
    }

    /// Makes the connection's task end.
    pub(super) fn close_connection(&self) {
        self.closing.cancel();
    }

    /// Returns once [`Self::close_connection`] has been called.
    pub(super) async fn wait_until_closed(&self) {
        self.closing.cancelled().await;
    }

    /// Records that the socket has accepted more bytes.
    pub(super) fn record_write(&self) {
        self.priority.lock().last_progress_at = Instant::now();
    }

    fn set_phase(&self, phase: Phase) {
        *self.priority.lock() = Priority { phase, last_progress_at: Instant::now() };
    }

    /// Passes `request` to `router`, and updates the phase meanwhile.
    pub(super) async fn track_request(self: Arc<Self>, router: Router, request: Request<Body>) -> Response {
        self.set_phase(Phase::WaitingForClient);
        let guard = RequestBodyGuard(self.clone());
        let request = request.map(|body| {
            Body::new(body.map_err(move |error| {
                let _owned_by_body = &guard;
                error
            }))
        });
        let Ok(response) = router.oneshot(request).await;
        self.set_phase(if is_download(&response) { Phase::Downloading } else { Phase::WaitingForClient });
        response
    }
}

/// Whether `response` is a file, such as an export.
pub(super) fn is_download(response: &Response) -> bool {
    response.headers().contains_key(header::CONTENT_DISPOSITION)
}

/// Starts [`Phase::Handling`] when the request body is dropped, which is once a handler has read or ignored it.
struct RequestBodyGuard(Arc<Activity>);

impl Drop for RequestBodyGuard {
    fn drop(&mut self) {
        self.0.set_phase(Phase::Handling);
    }
}
