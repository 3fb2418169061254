//! `--keep-last`: when a segment should end, what may go, and the copying for a snapshot.

use std::time::Duration;

use anyhow::{Result, ensure};
use fleetprof_shared::batch::BatchKey;
use fleetprof_shared::clock::node_now;
use fleetprof_shared::messages::{Peek, Pulled};
use fleetprof_shared::time::NodeTime;

use super::Session;

/// The ring holds up to a segment too much, and each segment repeats its dictionaries.
const SEGMENTS_KEPT: u32 = 4;
const SHORTEST_SEGMENT: Duration = Duration::from_secs(2);

/// For the request of a snapshot, or the news of the end, to arrive.
const SLACK: Duration = Duration::from_secs(5);

/// A stalled pipeline costs a snapshot its last moments, and no more.
const SEAL_PATIENCE: Duration = Duration::from_secs(10);

const TOO_SHORT: &str =
    "its ring is full, so it holds less than --keep-last; lower --frequency or raise --data-limit";

pub struct Retention {
    keep: Duration,
    segment_began: NodeTime,
    /// When the ring last lost something that a snapshot would have had.
    pub troubled_at: Option<NodeTime>,
}

impl Retention {
    pub fn new(keep: Duration, session: &Session) -> Self {
        let troubled_at = session.state().progress.trouble.is_some().then(node_now);
        Self { keep, segment_began: node_now(), troubled_at }
    }

    /// Call at each seal. Returns whether to start a new segment.
    pub fn turn(&mut self, session: &Session, current: BatchKey, until: NodeTime) -> bool {
        if session.spool.evict(until - self.keep - SLACK, current, node_now()) {
            session.state().progress.trouble.get_or_insert(TOO_SHORT.into());
            self.troubled_at = Some(until);
        }
        if self.troubled_at.take_if(|at| until.since(*at) > self.keep).is_some() {
            let state = &mut *session.state();
            state.progress.trouble.take_if(|_| !state.halted);
        }
        let length = SHORTEST_SEGMENT.max(self.keep / SEGMENTS_KEPT);
        let is_due = until.since(self.segment_began) >= length;
        if is_due {
            self.segment_began = until;
        }
        is_due
    }
}

impl Session {
    /// Waits until the span is sealed, and reads the disk.
    pub fn peek(&self, peek: Peek) -> Result<Pulled> {
        let began = node_now();
        self.spool.pin(peek.span.start, began);
        while peek.after.is_none() && node_now().since(began) < SEAL_PATIENCE {
            let mut state = self.state();
            if state.progress.drained || state.sealed_until >= peek.span.end {
                break;
            }
            state.seal_by = state.seal_by.max(peek.span.end);
            drop(state);
            self.wake_drain();
            std::thread::sleep(Duration::from_millis(10));
        }
        let mut pulled = Pulled::default();
        self.spool.peek(peek, &mut pulled)?;
        pulled.progress = self.state().progress.clone();
        // From then on pulls take the batches away.
        ensure!(!pulled.progress.drained, "it has stopped sampling");
        Ok(pulled)
    }
}
