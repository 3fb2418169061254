//! `audit.log`: a line of JSON for each thing that was started, changed, taken or refused.

use std::collections::VecDeque;
use std::fs::{self, File};
use std::io::Write;
use std::net::SocketAddr;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fleetprof_shared::threads::{blocking, lock};
use serde::Serialize;
use serde_json::{Value, json};

use super::retry_write;

const FILE_BYTES: u64 = 64 << 20;

/// Besides the one that is being written.
const OLDER_FILES: u32 = 9;

/// Anyone can be refused, and must not be able to push the rest out of the log.
const REFUSALS_A_MINUTE: u64 = 10;

/// Enough for every node of the largest fleet to join, in a few megabytes.
const MOST_UNWRITTEN_LINES: usize = 20_000;

/// Who did it.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Actor {
    /// From the ticket, and so proven.
    pub holder: Option<String>,
    /// As the peer gave it.
    pub user: Option<String>,
    pub address: Option<SocketAddr>,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    action: &'a str,
    #[serde(flatten)]
    actor: &'a Actor,
    #[serde(flatten)]
    details: Value,
}

/// The default, which an embedded coordinator has, keeps nothing.
#[derive(Clone, Default)]
pub struct Audit {
    log: Option<Arc<Mutex<Log>>>,
    refusals: Arc<Mutex<Refusals>>,
}

struct Log {
    path: PathBuf,
    /// Lines that found no room, oldest first.
    unwritten: VecDeque<String>,
}

#[derive(Default)]
struct Refusals {
    since: Option<Instant>,
    written: u64,
    left_out: u64,
}

impl Audit {
    pub fn in_state(state: &Path) -> Self {
        let log = Log { path: state.join("audit.log"), unwritten: VecDeque::new() };
        Self { log: Some(Arc::new(log.into())), ..Self::default() }
    }

    /// For what must not happen unrecorded.
    pub async fn require(&self, actor: &Actor, action: &str, details: Value) -> Result<()> {
        let Some(log) = self.log.clone() else { return Ok(()) };
        let line = line(actor, action, details);
        blocking(move || lock(&log).write(&line)).await
    }

    /// For what must go on even on a full disk, such as a stop. The line waits for room.
    pub async fn note(&self, actor: &Actor, action: &str, details: Value) {
        let Some(log) = self.log.clone() else { return };
        let line = line(actor, action, details);
        let noted = blocking(move || {
            let mut locked = lock(&log);
            let Err(error) = locked.write(&line) else { return Ok(()) };
            let error = error.context(format!("the audit log lacks {}", line.trim_end()));
            if locked.unwritten.is_empty() {
                let log = log.clone();
                retry_write(move || Ok(lock(&log).flush()?));
            }
            if locked.unwritten.len() < MOST_UNWRITTEN_LINES {
                locked.unwritten.push_back(line);
            }
            Err(error)
        });
        if let Err(error) = noted.await {
            tracing::warn!("{error:#}");
        }
    }

    pub async fn refused(&self, actor: &Actor, reason: &str) {
        let Some(left_out) = lock(&self.refusals).admit() else { return };
        let address = actor.address.map(|it| it.to_string()).unwrap_or_default();
        tracing::info!("turned away {address}: {reason}");
        self.note(actor, "refused", json!({"reason": reason, "refusals_left_out": left_out})).await;
    }
}

fn line(actor: &Actor, action: &str, details: Value) -> String {
    let time = format!("{:.3}", jiff::Timestamp::now());
    serde_json::to_string(&Line { time, action, actor, details }).expect("details are an object")
        + "\n"
}

impl Log {
    fn write(&mut self, line: &str) -> Result<()> {
        self.flush()
            .and_then(|()| append(&self.path, line))
            .with_context(|| format!("cannot write {}", self.path.display()))
    }

    fn flush(&mut self) -> std::io::Result<()> {
        while let Some(line) = self.unwritten.front() {
            append(&self.path, line)?;
            self.unwritten.pop_front();
        }
        Ok(())
    }
}

impl Refusals {
    /// How many were left out before this one, unless it is too.
    fn admit(&mut self) -> Option<u64> {
        if self.since.is_none_or(|since| since.elapsed() >= Duration::from_secs(60)) {
            (self.since, self.written) = (Some(Instant::now()), 0);
        }
        self.written += 1;
        self.left_out += 1;
        (self.written <= REFUSALS_A_MINUTE).then(|| std::mem::take(&mut self.left_out) - 1)
    }
}

fn append(path: &Path, line: &str) -> std::io::Result<()> {
    if path.metadata().is_ok_and(|found| found.len() >= FILE_BYTES) {
        let older = |age: u32| path.with_added_extension(age.to_string());
        (1..OLDER_FILES).rev().for_each(|age| drop(fs::rename(older(age), older(age + 1))));
        fs::rename(path, older(1))?;
    }
    let mut file = File::options().create(true).append(true).mode(0o600).open(path)?;
    let length = file.metadata()?.len();
    // Half a line would spoil the next one too.
    file.write_all(line.as_bytes()).inspect_err(|_| drop(file.set_len(length)))
}
