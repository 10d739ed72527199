//! Serves `/healthz`, `/readyz` and `/metrics`, and nothing else.

use std::collections::VecDeque;
use std::convert::Infallible;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::{Semaphore, watch};
use tokio::task::{JoinHandle, spawn_blocking, yield_now};
use tokio::time::{sleep, timeout};

use crate::metrics::{self, Metrics};
use crate::model::heartbeat::Heartbeat;
use crate::model::status::Status;

/// One more closes the oldest that has not sent a whole request.
const MAX_CONNECTIONS: usize = 256;
/// The request line and headers. More gets status 431. A body is never read.
const MAX_REQUEST_BYTES: usize = 16 << 10;
/// From accepting a connection to closing it. It serves one request.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// Each takes a thread while it runs. One more gets status 503.
const MAX_SCRAPES: usize = 4;
/// `/healthz` fails once the reconcile loop has not turned for this long.
const MAX_SILENCE: Duration = Duration::from_secs(20);

const PLAIN_TEXT: &str = "text/plain; charset=utf-8";

struct Endpoints {
    status: watch::Receiver<Status>,
    heartbeat: Option<Heartbeat>,
    metrics: Metrics,
    scrapes: Arc<Semaphore>,
}

/// Dropping it closes the connection.
struct Connection {
    task: JoinHandle<()>,
    has_request: Arc<AtomicBool>,
}

pub async fn serve(
    listener: TcpListener,
    status: watch::Receiver<Status>,
    metrics: Metrics,
    heartbeat: Option<Heartbeat>,
) {
    let endpoints = Arc::new(Endpoints {
        status,
        heartbeat,
        metrics,
        scrapes: Arc::new(Semaphore::new(MAX_SCRAPES)),
    });
    let mut open = VecDeque::<Connection>::new();
    loop {
        let accepted = listener.accept().await;
        open.retain(|connection| !connection.task.is_finished());
        // An error most likely means that the process is out of file descriptors.
        if accepted.is_err() || open.len() >= MAX_CONNECTIONS {
            let oldest_idle = open.iter().position(Connection::is_idle);
            open.remove(oldest_idle.unwrap_or(0));
        }
        match accepted {
            Ok((stream, _)) => open.push_back(Connection::serve(stream, endpoints.clone())),
            Err(_) => sleep(Duration::from_millis(10)).await,
        }
        // Lets a request that has arrived be read before later connections can evict it.
        yield_now().await;
    }
}

impl Connection {
    fn serve(stream: TcpStream, endpoints: Arc<Endpoints>) -> Self {
        let has_request = Arc::new(AtomicBool::new(false));
        let received = has_request.clone();
        let service = service_fn(move |request| {
            received.store(true, Ordering::Relaxed);
            let endpoints = endpoints.clone();
            async move { Ok::<_, Infallible>(endpoints.respond(request.uri().path()).await) }
        });
        let connection = http1::Builder::new()
            .keep_alive(false)
            .max_buf_size(MAX_REQUEST_BYTES)
            .max_header_size(MAX_REQUEST_BYTES)
            .serve_connection(TokioIo::new(stream), service);
        let task = tokio::spawn(async {
            let _ = timeout(CONNECTION_TIMEOUT, connection).await;
        });
        Self { task, has_request }
    }

    fn is_idle(&self) -> bool {
        !self.has_request.load(Ordering::Relaxed)
    }
}

impl Drop for Connection {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Endpoints {
    async fn respond(self: Arc<Self>, path: &str) -> Response<Full<Bytes>> {
        let (code, text) = match path {
            "/healthz" => liveness(self.heartbeat.as_ref().map(Heartbeat::silence)),
            "/readyz" => readiness(&self.status.borrow()),
            "/metrics" => self.scrape().await,
            _ => (
                StatusCode::NOT_FOUND,
                "try /healthz, /readyz or /metrics\n".into(),
            ),
        };
        let content_type = match (path, code) {
            ("/metrics", StatusCode::OK) => metrics::CONTENT_TYPE,
            _ => PLAIN_TEXT,
        };
        let mut response = Response::new(Full::new(Bytes::from(text)));
        *response.status_mut() = code;
        response
            .headers_mut()
            .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
        response
    }

    /// Reading maps and files blocks, so it stays off the thread that serves the health checks.
    async fn scrape(self: Arc<Self>) -> (StatusCode, String) {
        let Ok(permit) = self.scrapes.clone().try_acquire_owned() else {
            let text = format!("{MAX_SCRAPES} scrapes are already running; try again\n");
            return (StatusCode::SERVICE_UNAVAILABLE, text);
        };
        let encode = move || {
            let _running = permit;
            self.metrics.encode()
        };
        match spawn_blocking(encode).await {
            Ok(text) => (StatusCode::OK, text),
            Err(error) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{error}\n")),
        }
    }
}

/// Liveness ignores readiness errors: a restart would not fix them.
fn liveness(silence: Option<Duration>) -> (StatusCode, String) {
    match silence.filter(|&silence| silence >= MAX_SILENCE) {
        None => (StatusCode::OK, "ok\n".into()),
        Some(silence) => (
            StatusCode::SERVICE_UNAVAILABLE,
            format!(
                "the reconcile loop has been stuck for {} s, so changes are not applied; \
                 restart the agent\n",
                silence.as_secs()
            ),
        ),
    }
}

fn readiness(status: &Status) -> (StatusCode, String) {
    if status.is_ready() {
        return (StatusCode::OK, "ok\n".into());
    }
    let mut reasons: String = status.errors().map(|p| format!("{p}\n")).collect();
    if reasons.is_empty() {
        reasons = "waiting for the first list of Nodes\n".into();
    }
    (StatusCode::SERVICE_UNAVAILABLE, reasons)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn liveness_fails_only_once_the_loop_has_been_silent_for_20_s() {
        let after = |seconds| liveness(Some(Duration::from_secs(seconds)));
        assert_eq!(after(19), (StatusCode::OK, "ok\n".into()));
        let (code, text) = after(20);
        assert_eq!(code, StatusCode::SERVICE_UNAVAILABLE);
        assert!(text.contains("reconcile loop has been stuck for 20 s"));
    }
}
