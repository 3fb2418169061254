//! Health and Prometheus metrics, over HTTP.

mod exposition;
mod http;
mod metrics;
mod sample_tally;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetprof_shared::threads::blocking;
use rustix::fs::Access;
use tokio::net::TcpListener;
use tokio::sync::Mutex;

use super::Coordinator;
use http::Response;
use metrics::Metrics;

pub struct Monitor {
    listener: TcpListener,
    results: PathBuf,
    /// Scrapes take turns, so that many of them cannot occupy every thread that may block.
    metrics: Arc<Mutex<Metrics>>,
}

impl Monitor {
    /// Must be called inside a tokio runtime.
    pub fn bind(address: SocketAddr, results: &Path) -> Result<Self> {
        let listener = std::net::TcpListener::bind(address).with_context(|| {
            format!("cannot listen on TCP {address}; choose another address with --metrics")
        })?;
        listener.set_nonblocking(true)?;
        tracing::info!("serving /healthz and /metrics at http://{}", listener.local_addr()?);
        Ok(Self {
            listener: TcpListener::from_std(listener)?,
            results: results.to_owned(),
            metrics: Arc::new(Mutex::new(Metrics::new(results.to_owned()))),
        })
    }

    pub async fn serve(self, coordinator: Arc<Coordinator>) {
        let Self { listener, results, metrics } = self;
        let route = move |path: String| {
            let (coordinator, results, metrics) =
                (coordinator.clone(), results.clone(), metrics.clone());
            async move {
                let answer = match path.as_str() {
                    "/healthz" => blocking(move || health(&results)).await,
                    "/metrics" => {
                        let mut metrics = metrics.lock_owned().await;
                        let page = blocking(move || Ok(metrics.render(&coordinator))).await;
                        page.map(|page| Response::ok(exposition::CONTENT_TYPE, page))
                    }
                    _ => Ok(Response::text("404 Not Found", "there are /healthz and /metrics")),
                };
                answer.unwrap_or_else(|error| {
                    Response::text("503 Service Unavailable", &format!("{error:#}"))
                })
            }
        };
        http::serve(listener, route).await;
    }
}

/// That any answer comes shows that the thread which serves the agents is running.
fn health(results: &Path) -> Result<Response> {
    rustix::fs::access(results, Access::WRITE_OK)
        .context("cannot write to the recordings folder")?;
    Ok(Response::text("200 OK", "ok"))
}
