//! Serves `/metrics` and `/readyz`.

use super::metrics::Metrics;
use http::{Request, Response, StatusCode};
use hyper_util::rt::{TokioIo, TokioTimer};
use std::sync::Arc;
use std::time::Duration;
use tokio::net::TcpListener;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";

pub async fn serve(listener: TcpListener, metrics: Arc<Metrics>) {
    loop {
        let Ok((stream, _)) = listener.accept().await else {
            // Out of file descriptors, most likely.
            tokio::time::sleep(Duration::from_secs(1)).await;
            continue;
        };
        let metrics = metrics.clone();
        let service = hyper::service::service_fn(move |request: Request<_>| {
            let (status, kind, body) = match request.uri().path() {
                "/metrics" => (StatusCode::OK, OPEN_METRICS, metrics.text()),
                "/readyz" if metrics.is_ready() => (StatusCode::OK, "text/plain", "ready\n".into()),
                "/readyz" => {
                    (StatusCode::SERVICE_UNAVAILABLE, "text/plain", "not every cluster has been checked yet\n".into())
                }
                _ => (StatusCode::NOT_FOUND, "text/plain", "try /metrics or /readyz\n".into()),
            };
            std::future::ready(Response::builder().status(status).header("content-type", kind).body(body))
        });
        tokio::spawn(
            hyper::server::conn::http1::Builder::new()
                .timer(TokioTimer::new())
                .serve_connection(TokioIo::new(stream), service),
        );
    }
}
