//! Sharing work and state between threads.

use std::sync::{Mutex, MutexGuard, PoisonError};

use anyhow::Result;

/// One recording's panic must not take the others' state with it.
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Keeps disk work off the thread that times clock probes.
pub async fn blocking<T: Send + 'static>(
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<T> {
    tokio::task::spawn_blocking(work).await?
}
