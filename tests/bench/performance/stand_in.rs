//! Agents that speak real QUIC but sample nothing, so that many fit in one process. Each hands over
//! a real agent's batches, byte for byte, as they come due on a clock that is set back to match.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use fleetprof::raw_log::{LogReader, NodeRecord, Record};
use fleetprof_shared::batch::{Batch, BatchKey};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::messages::*;
use fleetprof_shared::net::{DialError, Identity, answer, dial, receive, send};
use fleetprof_shared::steering::Steering;
use fleetprof_shared::ticket::Ticket;
use fleetprof_shared::time::NodeTime;
use quinn::{Connection, RecvStream, SendStream};

use support::sandbox::Sandbox;

/// What one node sent in a real recording.
pub struct Tape {
    armed: Armed,
    start: NodeTime,
    /// Each with the end of its span.
    batches: Vec<(BatchKey, NodeTime, Vec<u8>)>,
    pub samples_a_second: f64,
    binaries: PathBuf,
}

impl Tape {
    /// From a result of `record --no-finalize`, which must last for `length`.
    pub fn read(sandbox: &Sandbox, result: &str, length: Duration) -> Self {
        let mut log = LogReader::open(&sandbox.path(result)).unwrap();
        let (mut armed, mut batches) = (Armed::default(), Vec::new());
        while let Some(record) = log.next_before(u64::MAX).unwrap() {
            match record {
                Record::Node(_, NodeRecord::Armed(found)) => armed = found,
                Record::Node(_, NodeRecord::Batch { key, bytes }) => {
                    batches.push((key, Batch::decode(&bytes).unwrap(), bytes))
                }
                _ => {}
            }
        }
        let start = batches[0].1.account.covered[0].start;
        let recorded = batches[batches.len() - 1].1.account.until.since(start);
        assert!(recorded >= length, "the recording lasted only {recorded:?}");
        let samples: usize = batches.iter().map(|(_, batch, _)| batch.samples.len()).sum();
        Self {
            armed,
            start,
            batches: batches
                .into_iter()
                .map(|(key, it, bytes)| (key, it.account.until, bytes))
                .collect(),
            samples_a_second: samples as f64 / recorded.as_secs_f64(),
            binaries: sandbox.path(result).join("binaries"),
        }
    }
}

struct StandIn {
    tape: Arc<Tape>,
    connection: Connection,
    /// How far its clock is behind the machine's, from when it is armed.
    lag: OnceLock<Duration>,
    steering: Mutex<Option<Steering>>,
    ended_at: OnceLock<NodeTime>,
}

/// Returns once it has joined. It serves one recording.
pub async fn join(ticket: &Ticket, name: String, tape: Arc<Tape>) {
    let facts = NodeFacts { boot_id: tape.armed.boot_id.clone(), ..NodeFacts::default() };
    let (name, (labels, holds, allows_launch)) = (name.parse().unwrap(), Default::default());
    let hello = AgentHello { name, labels, allows_launch, facts, holds };
    let identity = Identity::generate().unwrap();
    let dialled = loop {
        match dial(ticket, &identity, Some(hello.clone())).await {
            Err(DialError::Unreachable { .. }) => {}
            outcome => break outcome.unwrap(),
        }
    };
    let (connection, (lag, steering, ended_at)) = (dialled.connection.clone(), Default::default());
    let this = Arc::new(StandIn { tape, connection, lag, steering, ended_at });
    tokio::spawn(async move {
        while let Ok(stream) = dialled.connection.accept_bi().await {
            tokio::spawn(this.clone().respond(stream));
        }
    });
}

impl StandIn {
    fn now(&self) -> NodeTime {
        node_now() - *self.lag.get_or_init(|| node_now().since(self.tape.start))
    }

    async fn respond(
        self: Arc<Self>,
        (mut out, mut incoming): (SendStream, RecvStream),
    ) -> Result<()> {
        match receive(&mut incoming).await? {
            AgentRequest::Arm(..) => answer(&mut out, Ok(self.tape.armed.clone())).await,
            AgentRequest::Probe => {
                answer(&mut out, Ok(0i64)).await?;
                loop {
                    incoming.read_exact(&mut [0]).await?;
                    out.write_all(&self.now().0.to_le_bytes()).await?;
                }
            }
            AgentRequest::Steer(id, steering) => {
                answer(&mut out, Ok(self.now())).await?;
                let has_end = steering.timeline.end().is_some();
                *self.steering.lock().unwrap() = Some(steering);
                drop((out, incoming));
                if has_end {
                    self.wait_for_end().await;
                    send(&mut self.connection.open_uni().await?, &Nudge(id)).await?;
                }
                Ok(())
            }
            AgentRequest::Pull(_, pull) => answer(&mut out, Ok(self.pull(pull))).await,
            AgentRequest::Binary(_, digest) => {
                let bytes = std::fs::read(self.tape.binaries.join(digest.to_string()))?;
                answer(&mut out, Ok(())).await?;
                Ok(out.write_all(&bytes).await?)
            }
            _ => answer(&mut out, Ok(())).await,
        }
    }

    async fn wait_for_end(&self) {
        let directive = || self.steering.lock().unwrap().as_ref().unwrap().directive(self.now());
        while !directive().finished {
            tokio::time::sleep(directive().valid_for).await;
        }
        self.ended_at.get_or_init(|| self.now());
    }

    fn pull(&self, pull: Pull) -> Pulled {
        let (batches, end) = (&self.tape.batches, self.ended_at.get());
        let sealed = batches.partition_point(|(_, until, _)| *until < *end.unwrap_or(&self.now()));
        // The batch that was being filled at the end is handed over whole, and the coordinator cuts it.
        let due = batches.iter().take(sealed + usize::from(end.is_some()));
        let unstored = due.filter(|(key, ..)| Some(*key) > pull.acknowledged);
        let command = if end.is_some() { CommandState::Detached } else { CommandState::Attached };
        Pulled {
            progress: Progress { command, drained: end.is_some(), ..Progress::default() },
            batches: unstored.map(|(key, _, bytes)| (*key, bytes.clone())).collect(),
            ..Pulled::default()
        }
    }
}
