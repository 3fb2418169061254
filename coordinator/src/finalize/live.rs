//! The thread that follows a running recording's log, so that little is left to do at the stop.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use anyhow::{Context, Result};
use fleetprof_results::StagedTable;
use tokio::sync::oneshot;

use super::packing::pack_pulled_files;
use super::progress::{Progress, Work};
use super::replay::{Replay, Settings};
use crate::raw_log::EMPTY_LENGTH;

const FOLLOW_EVERY: Duration = Duration::from_millis(250);

enum Order {
    Publish(oneshot::Sender<Result<()>>),
    Stop(oneshot::Sender<()>),
}

pub struct Finalizer {
    orders: mpsc::Sender<Order>,
    progress: Arc<Progress>,
}

impl Finalizer {
    /// Without `makes_tables` it only keeps the binaries with the result, for a later `finalize`.
    pub fn start(
        result: PathBuf,
        cache: PathBuf,
        log_length: Arc<AtomicU64>,
        makes_tables: bool,
    ) -> Result<Self> {
        let (orders, received) = mpsc::channel();
        let settings = Settings { caches: vec![cache], ..Settings::default() };
        let progress = settings.progress.clone();
        let follower = Follower {
            result,
            settings,
            log_length,
            makes_tables,
            replay: None,
            has_failed: false,
        };
        std::thread::Builder::new()
            .name("finalize".into())
            .spawn(move || follower.run(&received))?;
        Ok(Self { orders, progress })
    }

    pub fn progress(&self) -> Work {
        self.progress.now()
    }

    /// Writes the tables for all that is synced. It can be called again as more arrives.
    pub async fn publish(&self) -> Result<()> {
        let (done, outcome) = oneshot::channel();
        let _ = self.orders.send(Order::Publish(done));
        outcome.await.context("finalization hit a bug; the raw log is intact")?
    }

    /// Resolves once nothing more will be written.
    pub async fn stop(&self) {
        let (done, stopped) = oneshot::channel();
        let _ = self.orders.send(Order::Stop(done));
        let _ = stopped.await;
    }
}

struct Follower {
    result: PathBuf,
    settings: Settings,
    log_length: Arc<AtomicU64>,
    makes_tables: bool,
    replay: Option<Replay>,
    has_failed: bool,
}

impl Follower {
    fn run(mut self, orders: &mpsc::Receiver<Order>) {
        loop {
            match orders.recv_timeout(FOLLOW_EVERY) {
                Ok(Order::Publish(done)) => drop(done.send(self.publish())),
                Ok(Order::Stop(done)) => {
                    self.replay = None;
                    return done.send(()).unwrap_or(());
                }
                // After a failure the next publish starts over, and reports it if it comes again.
                // So it does once the rows are outdated, and until then more would be wasted.
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    let is_idle =
                        self.has_failed || self.replay.as_ref().is_some_and(Replay::is_outdated);
                    if self.makes_tables && !is_idle && self.log_length() > EMPTY_LENGTH {
                        self.has_failed = self.catch_up().is_err();
                    }
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn log_length(&self) -> u64 {
        self.log_length.load(Ordering::Acquire)
    }

    fn catch_up(&mut self) -> Result<&mut Replay> {
        let length = self.log_length();
        let mut replay = match self.replay.take().filter(|replay| !replay.is_outdated()) {
            Some(replay) => replay,
            None => Replay::begin(&self.result, length, &self.settings)?.0,
        };
        replay.advance_to(length)?;
        Ok(self.replay.insert(replay))
    }

    fn publish(&mut self) -> Result<()> {
        if !self.makes_tables {
            return pack_pulled_files(&self.result, &self.settings.caches).map(drop);
        }
        while self.catch_up()?.is_outdated() {}
        let mut replay = self.replay.take().context("there is no replay")?;
        let closed = replay.close()?;
        let (summaries, _) = replay.stage_summaries()?;
        if let Some(closed) = closed {
            closed.names.publish()?;
            closed.tables.into_iter().try_for_each(StagedTable::publish)?;
        }
        summaries.into_iter().try_for_each(StagedTable::publish)?;
        self.replay = Some(replay);
        Ok(())
    }
}
