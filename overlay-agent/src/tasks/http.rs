//! Serves `/healthz`, `/readyz` and `/metrics`, and nothing else.

use std::convert::Infallible;
use std::future::ready;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::Full;
use hyper::body::Bytes;
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use crate::metrics::{self, Metrics};
use crate::model::heartbeat::Heartbeat;
use crate::model::status::Status;

const CONNECTION_TIMEOUT: Duration = Duration::from_secs(10);
/// `/healthz` fails once the reconcile loop has not turned for this long.
const MAX_SILENCE: Duration = Duration::from_secs(20);

pub async fn serve(
    listener: TcpListener,
    status: watch::Receiver<Status>,
    metrics: Metrics,
    heartbeat: Option<Heartbeat>,
) {
    let metrics = Arc::new(metrics);
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of descriptors, most likely, which closing connections will mend.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let (status, metrics, heartbeat) = (status.clone(), metrics.clone(), heartbeat.clone());
        let service = service_fn(move |request| {
            let silence = heartbeat
                .as_ref()
                .map_or(Duration::ZERO, Heartbeat::silence);
            let (content_type, (code, text)) = match request.uri().path() {
                "/metrics" => (metrics::CONTENT_TYPE, (StatusCode::OK, metrics.encode())),
                path => (
                    "text/plain; charset=utf-8",
                    answer(path, &status.borrow(), silence),
                ),
            };
            let mut response = Response::new(Full::new(Bytes::from(text)));
            *response.status_mut() = code;
            response
                .headers_mut()
                .insert(CONTENT_TYPE, HeaderValue::from_static(content_type));
            ready(Ok::<_, Infallible>(response))
        });
        let mut builder = http1::Builder::new();
        let connection = builder
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        tokio::spawn(timeout(CONNECTION_TIMEOUT, connection));
    }
}

fn answer(path: &str, status: &Status, silence: Duration) -> (StatusCode, String) {
    match path {
        "/healthz" if silence >= MAX_SILENCE => (
            StatusCode::SERVICE_UNAVAILABLE,
            format!(
                "the reconcile loop has been stuck for {} s, so changes are not applied; restart the agent\n",
                silence.as_secs()
            ),
        ),
        // Liveness ignores readiness errors: a restart would not fix them.
        "/healthz" => (StatusCode::OK, "ok\n".into()),
        "/readyz" if status.is_ready() => (StatusCode::OK, "ok\n".into()),
        "/readyz" => {
            let mut reasons: String = status.errors().map(|p| format!("{p}\n")).collect();
            if reasons.is_empty() {
                reasons = "waiting for the first list of Nodes\n".into();
            }
            (StatusCode::SERVICE_UNAVAILABLE, reasons)
        }
        _ => (
            StatusCode::NOT_FOUND,
            "try /healthz, /readyz or /metrics\n".into(),
        ),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::paths::PinDir;

    #[test]
    fn liveness_fails_only_once_the_loop_has_been_silent_for_20_s() {
        let unready = Status::starting("node", &PinDir("/pins".into()));
        let after = |seconds| answer("/healthz", &unready, Duration::from_secs(seconds));
        assert_eq!(after(19), (StatusCode::OK, "ok\n".into()));
        let (code, text) = after(20);
        assert_eq!(code, StatusCode::SERVICE_UNAVAILABLE);
        assert!(text.contains("reconcile loop has been stuck for 20 s"));
    }
}
