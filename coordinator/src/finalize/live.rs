//! The thread that follows a running recording's log, so that little is left to do at the stop.

use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fleetprof_results::StagedTable;
use tokio::sync::oneshot;

use super::packing::Packer;
use super::progress::{Progress, Work};
use super::replay::{Replay, Settings};
use crate::raw_log::EMPTY_LENGTH;

const FOLLOW_EVERY: Duration = Duration::from_millis(250);

/// A replay that late names have outdated starts over, but only after this many times as long as
/// the last such start took, so that it cannot be kept at nothing else.
const REST_PER_RESTART: u32 = 10;

/// Binaries are packed long before the cache could drop them.
const PACK_EVERY: Duration = Duration::from_secs(30);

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
            packer: Packer::default(),
            rests_until: Instant::now(),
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
    packer: Packer,
    rests_until: Instant,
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
                Err(mpsc::RecvTimeoutError::Timeout) => {
                    self.has_failed = self.has_failed || self.follow().is_err();
                }
                Err(mpsc::RecvTimeoutError::Disconnected) => return,
            }
        }
    }

    fn follow(&mut self) -> Result<()> {
        let (began, is_afresh) =
            (Instant::now(), self.replay.as_ref().is_none_or(Replay::is_outdated));
        if self.log_length() == EMPTY_LENGTH || (is_afresh && began < self.rests_until) {
            return Ok(());
        }
        if !self.makes_tables {
            self.rests_until = began + PACK_EVERY;
            return self.packer.pack(&self.result, &self.settings.caches).map(drop);
        }
        self.catch_up()?;
        if is_afresh {
            self.rests_until = Instant::now() + began.elapsed() * REST_PER_RESTART;
        }
        Ok(())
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
            for (path, _) in self.packer.pack(&self.result, &self.settings.caches)? {
                tracing::warn!(
                    "{path:?} is not kept with the result, so it will need --search-dir"
                );
            }
            return Ok(());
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
