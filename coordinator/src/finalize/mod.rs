//! Finalization: one replay of the raw log into Parquet.
//!
//! It follows the log while the recording runs, so little is left to do at the stop. The tables
//! depend only on the log, and so a replay from the beginning gives the same ones.

mod cache;
mod names;
mod node;
mod replay;
mod segment;
mod stacks;
mod symbols;

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use tokio::sync::oneshot;

pub use cache::BinaryCache;
use replay::Replay;

const FOLLOW_EVERY: Duration = Duration::from_millis(250);

enum Order {
    Publish(oneshot::Sender<Result<()>>),
    Stop(oneshot::Sender<()>),
}

/// The thread that replays one recording's log.
pub struct Finalizer(mpsc::Sender<Order>);

impl Finalizer {
    pub fn start(
        result: PathBuf,
        cache: Arc<BinaryCache>,
        log_length: Arc<AtomicU64>,
    ) -> Result<Self> {
        let (orders, received) = mpsc::channel();
        let follower = Follower { result, cache, log_length, replay: None, has_failed: false };
        std::thread::Builder::new()
            .name("finalize".into())
            .spawn(move || follower.run(&received))?;
        Ok(Self(orders))
    }

    /// Writes the tables for all that is synced. It can be called again as more arrives.
    pub async fn publish(&self) -> Result<()> {
        let (done, outcome) = oneshot::channel();
        let _ = self.0.send(Order::Publish(done));
        outcome.await.context("finalization hit a bug; the raw log is intact")?
    }

    /// Resolves once nothing more will be written.
    pub async fn stop(&self) {
        let (done, stopped) = oneshot::channel();
        let _ = self.0.send(Order::Stop(done));
        let _ = stopped.await;
    }
}

struct Follower {
    result: PathBuf,
    cache: Arc<BinaryCache>,
    log_length: Arc<AtomicU64>,
    replay: Option<Replay>,
    has_failed: bool,
}

impl Follower {
    fn run(mut self, orders: &mpsc::Receiver<Order>) {
        loop {
            match orders.recv_timeout(FOLLOW_EVERY) {
                Ok(Order::Publish(done)) => {
                    drop(done.send(self.catch_up().and_then(Replay::publish)))
                }
                Ok(Order::Stop(done)) => {
                    self.replay = None;
                    return done.send(()).unwrap_or(());
                }
                // After a failure the next publish starts over, and reports it if it comes again.
                Err(mpsc::RecvTimeoutError::Timeout) if self.has_failed => {}
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    let has_header =
                        self.log_length.load(Ordering::Acquire) > crate::raw_log::EMPTY_LENGTH;
                    self.has_failed = has_header && self.catch_up().is_err();
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn catch_up(&mut self) -> Result<&mut Replay> {
        let length = self.log_length.load(Ordering::Acquire);
        loop {
            let mut replay = match self.replay.take() {
                Some(replay) => replay,
                None => Replay::begin(&self.result, self.cache.clone())?,
            };
            if replay.advance_to(length)?.is_continue() {
                return Ok(self.replay.insert(replay));
            }
        }
    }
}
