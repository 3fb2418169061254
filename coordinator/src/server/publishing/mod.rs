//! `serve --publish`: copies each finished result to a bucket.
//!
//! `worker` chooses what to upload and when, `upload` orders one result's files, `ledger` remembers
//! them, and `s3` speaks the protocol. Only the last needs the cargo feature.

mod destination;
mod ledger;
#[cfg(feature = "s3")]
mod s3;
mod upload;
mod worker;

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::AtomicU64;
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::Instant;

use anyhow::{Context, Result};
use fleetprof_results::manifest::{MANIFEST, State};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Kind;
use fleetprof_shared::threads::lock;

pub use destination::Destination;

use super::{Coordinator, Store};
use crate::api::PublishState;
use ledger::{Ledger, Stamp};
#[cfg(feature = "s3")]
use s3::connect;
use upload::Bucket;

pub struct Settings {
    pub destination: Destination,
    /// Whether the machine's metadata service may be asked for credentials.
    #[cfg_attr(not(feature = "s3"), expect(dead_code))]
    pub instance_credentials: bool,
}

#[cfg(not(feature = "s3"))]
fn connect(_: &Settings) -> Result<Box<dyn Bucket>> {
    anyhow::bail!(fleetprof_shared::problem::Problem::usage(
        "this fleetprof was built without S3, so it cannot --publish; use one of the packages, or \
         add `--features fleetprof/s3` to `cargo install` or `cargo build`",
    ))
}

pub struct Publisher {
    destination: Destination,
    bucket: Box<dyn Bucket>,
    results: PathBuf,
    standings: Mutex<HashMap<RecordingId, Standing>>,
    worker: OnceLock<Thread>,
    pub uploaded_bytes: AtomicU64,
    pub failures: AtomicU64,
}

/// How a result's last upload ended.
enum Standing {
    /// Whole, as of this version of its manifest. Whatever changes a result ends by rewriting that.
    Published(Stamp),
    Failed(Instant, String),
}

impl Publisher {
    /// Blocks on the disk and on the bucket.
    pub fn open(settings: Settings, results: PathBuf) -> Result<Self> {
        let (bucket, destination) = (connect(&settings)?, settings.destination);
        let ledger_of = |id: RecordingId| {
            let ledger = Ledger::read(&results.join(id.as_str()), &destination.url_of(&id));
            Some((id, Standing::Published(ledger.stamp(MANIFEST)?)))
        };
        let standings = HashMap::from_iter(
            Store::Many(results.clone()).ids().into_iter().filter_map(ledger_of),
        );
        // A key that has expired since must not keep a coordinator from its recordings.
        let has_worked = !standings.is_empty();
        match bucket.check(destination.prefix()) {
            Ok(()) => tracing::info!("publishing finished results to {destination}"),
            Err(problem) if problem.kind == Kind::Usage && !has_worked => {
                return Err(problem).with_context(|| format!("cannot publish to {destination}"));
            }
            Err(problem) => {
                tracing::warn!("cannot check {destination}, but will try it: {problem}")
            }
        }
        Ok(Self {
            destination,
            bucket,
            results,
            standings: standings.into(),
            worker: OnceLock::new(),
            uploaded_bytes: AtomicU64::new(0),
            failures: AtomicU64::new(0),
        })
    }

    /// On a thread of its own, so that hashing and TLS never delay a clock probe.
    pub fn start(self, coordinator: &Arc<Coordinator>) -> Result<()> {
        let publisher = coordinator.publisher.get_or_init(|| self.into());
        let (coordinator, working) = (coordinator.clone(), publisher.clone());
        let thread = std::thread::Builder::new().name("publish".into());
        let worker = thread.spawn(move || worker::keep_publishing(&working, &coordinator))?;
        publisher.worker.get_or_init(|| worker.thread().clone());
        Ok(())
    }

    /// Call when a result may have become ready.
    pub fn wake(&self) {
        self.worker.get().inspect(|worker| worker.unpark());
    }

    pub fn url_of(&self, id: &RecordingId) -> String {
        self.destination.url_of(id)
    }

    /// With the reason for the last failure. `None` unless the recording has left a result.
    pub fn state_of(
        &self,
        id: &RecordingId,
        state: State,
    ) -> Option<(PublishState, Option<String>)> {
        (state == State::Finished).then(|| {
            if self.is_published(id) {
                return (PublishState::Published, None);
            }
            match lock(&self.standings).get(id) {
                Some(Standing::Failed(_, reason)) => (PublishState::Retrying, Some(reason.clone())),
                _ => (PublishState::Pending, None),
            }
        })
    }

    /// Whether the bucket has the result as it is now.
    pub fn is_published(&self, id: &RecordingId) -> bool {
        let current = Stamp::of(&self.folder(id).join(MANIFEST));
        matches!(lock(&self.standings).get(id), Some(Standing::Published(it)) if Some(*it) == current)
    }

    fn folder(&self, id: &RecordingId) -> PathBuf {
        self.results.join(id.as_str())
    }
}
