//! The coordinator, and the `fleetprof` command that embeds it or talks to a standing one.

pub mod api;
pub mod cli;
mod client;
mod finalize;
mod fleet;
mod local;
pub mod raw_log;
pub mod recording;
mod server;

use std::sync::{Mutex, MutexGuard, PoisonError};

/// One recording's panic must not take the others' state with it.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps disk work off the threads that time clock probes.
async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> anyhow::Result<T> + Send + 'static,
) -> anyhow::Result<T> {
    tokio::task::spawn_blocking(work).await?
}
