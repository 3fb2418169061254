//! Agents that speak real QUIC but sample nothing, so that many fit in one process. Each sends a
//! real agent's batches unchanged, as they come due on a clock that is set back to match them.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::{Duration, Instant};

use anyhow::Result;
use fleetprof::store::raw_log::{LogReader, LogRecord, NodeRecord};
use fleetprof_core::batch::{Batch, BatchKey, Rank, Sample};
use fleetprof_core::clock::node_now;
use fleetprof_core::limits::MAX_MESSAGE_BYTES;
use fleetprof_core::node_timeline::NodeTimeline;
use fleetprof_core::time::NodeTime;
use fleetprof_shared::net::{DialError, KeyPair, answer, answer_pull, dial, receive, send};
use fleetprof_shared::protocol::messages::*;
use fleetprof_shared::ticket::{Role, Ticket};
use quinn::{Connection, RecvStream, SendStream};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use support::sandbox::Sandbox;
use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinSet;

/// What one node sent in a real recording.
pub struct Tape {
    armed: Armed,
    start: NodeTime,
    /// Each batch with its key and the end of its span.
    batches: Vec<(BatchKey, NodeTime, Vec<u8>)>,
    pub samples_a_second: f64,
    binaries: PathBuf,
}

impl Tape {
    /// Reads a result of `record --no-finalize`, which must last for at least `length`.
    pub fn read(sandbox: &Sandbox, result: &str, length: Duration) -> Self {
        let mut log = LogReader::open(&sandbox.path(result)).unwrap();
        let (mut armed, mut batches) = (Armed::default(), Vec::new());
        while let Some(record) = log.next_before(u64::MAX).unwrap() {
            match record {
                LogRecord::Node(_, NodeRecord::Armed(found)) => armed = found,
                LogRecord::Node(_, NodeRecord::Batch { key, bytes }) => {
                    batches.push((key, Batch::decode(&bytes).unwrap(), bytes))
                }
                _ => {}
            }
        }
        let start = batches[0].1.stats.covered[0].start;
        let recorded = batches[batches.len() - 1].1.stats.until.since(start);
        assert!(recorded >= length, "the recording lasted only {recorded:?}");
        let samples: usize = batches.iter().map(|(_, batch, _)| batch.samples.len()).sum();
        Self {
            armed,
            start,
            batches: batches
                .into_iter()
                .map(|(key, batch, bytes)| (key, batch.stats.until, bytes))
                .collect(),
            samples_a_second: samples as f64 / recorded.as_secs_f64(),
            binaries: sandbox.path(".cache/fleetprof/binaries"),
        }
    }

    /// A stack dump of `ranks` ranks, as one of `nodes` would send it. Only on the first node does
    /// rank 1 differ from rank 0.
    pub fn as_node_of_job(&self, node: usize, nodes: usize, ranks: usize) -> Self {
        let [(key, until, bytes)] = &self.batches[..] else { panic!("a dump has one batch") };
        let (mut batch, first) = (Batch::decode(bytes).unwrap(), (node * ranks) as u32);
        let main_thread = |rank| {
            batch
                .threads
                .iter()
                .position(|one| one.rank == Some(rank) && one.pid.0 == one.tid.0)
                .unwrap()
        };
        let [usual, blocked] = [0, 1].map(main_thread);
        if node > 0 {
            let like_usual = batch.samples.iter().filter(|sample| sample.thread == usual as u32);
            let like_usual = Vec::from_iter(
                like_usual.map(|sample| Sample { thread: blocked as u32, ..*sample }),
            );
            batch.samples.retain(|sample| sample.thread != blocked as u32);
            batch.samples.extend(like_usual);
            let state = batch
                .thread_states
                .iter_mut()
                .find(|state| state.tid == batch.threads[blocked].tid)
                .unwrap();
            (state.state, state.call) = ('R', None);
        }
        batch
            .threads
            .iter_mut()
            .filter_map(|thread| thread.rank.as_mut())
            .for_each(|rank| *rank += first);
        let started = batch.target.rank_starts.iter_mut().map(|start| &mut start.rank);
        for rank in
            started.chain(batch.arrivals.iter_mut().filter_map(|arrival| arrival.rank.as_mut()))
        {
            *rank = Rank { number: rank.number + first, size: Some((nodes * ranks) as u32) };
        }
        let batches = vec![(*key, *until, batch.encode().unwrap())];
        Self { armed: self.armed.clone(), batches, binaries: self.binaries.clone(), ..*self }
    }
}

struct StandIn {
    tape: Arc<Tape>,
    connection: Connection,
    /// How far the stand-in's clock is behind the machine's, fixed at its first reading.
    lag: OnceLock<Duration>,
    timeline: Mutex<Option<NodeTimeline>>,
    ended_at: OnceLock<NodeTime>,
    dump_start: OnceLock<NodeTime>,
}

/// Starts a stand-in for each tape, named n0, n1... They last as long as the returned runtime.
pub fn join_all(sandbox: &Sandbox, tapes: Vec<Arc<Tape>>) -> Runtime {
    let files = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: files.maximum, ..files }).unwrap();
    let ticket = Ticket::read(&sandbox.path("state/agent.ticket"), Role::Agent).unwrap();
    let runtime = Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
    let join = |(node, tape)| {
        let ticket = ticket.clone();
        async move { join(&ticket, format!("n{node}"), tape).await }
    };
    let start = Instant::now();
    runtime.block_on(async {
        JoinSet::from_iter(tapes.into_iter().enumerate().map(join)).join_all().await
    });
    println!("  (all joined in {:.1?})", start.elapsed());
    runtime
}

/// Starts a stand-in that serves one recording, and returns once it has joined.
async fn join(ticket: &Ticket, name: String, tape: Arc<Tape>) {
    let facts = NodeFacts { boot_id: tape.armed.boot_id.clone(), ..NodeFacts::default() };
    let (name, (labels, recordings, allows_launch)) = (name.parse().unwrap(), Default::default());
    let hello = AgentHello { name, labels, allows_launch, facts, recordings };
    let identity = KeyPair::generate().unwrap();
    let client = loop {
        match dial(ticket, &identity, Some(hello.clone())).await {
            Err(DialError::Unreachable { .. }) => {}
            outcome => break outcome.unwrap(),
        }
    };
    let (connection, (lag, timeline, ended_at, dump_start)) =
        (client.connection.clone(), Default::default());
    let this = Arc::new(StandIn { tape, connection, lag, timeline, ended_at, dump_start });
    tokio::spawn(async move {
        while let Ok(stream) = client.connection.accept_bi().await {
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
        match receive(&mut incoming, MAX_MESSAGE_BYTES).await? {
            AgentRequest::ArmRecording { .. } => {
                answer(&mut out, Ok(self.tape.armed.clone())).await
            }
            AgentRequest::ProbeClock {} => {
                answer(&mut out, Ok(0i64)).await?;
                loop {
                    incoming.read_exact(&mut [0]).await?;
                    out.write_all(&self.now().0.to_le_bytes()).await?;
                }
            }
            AgentRequest::SetTimeline { recording, timeline } => {
                answer(&mut out, Ok(self.now())).await?;
                let has_end = timeline.timeline.end().is_some();
                // A dump's only batch is from the start on, however long the arming took.
                if self.tape.armed.frequency_hz == 0 {
                    self.dump_start
                        .get_or_init(|| timeline.sync_point.to_node(timeline.timeline.start()));
                }
                *self.timeline.lock().unwrap() = Some(timeline);
                drop((out, incoming));
                if has_end {
                    self.wait_for_end().await;
                    send(
                        &mut self.connection.open_uni().await?,
                        &AgentNotice::PullHint { recording },
                    )
                    .await?;
                }
                Ok(())
            }
            AgentRequest::PullBatches { options, .. } => {
                answer_pull(&mut out, Ok(self.pull(options))).await
            }
            AgentRequest::GetBinary { digest, .. } => {
                let bytes = std::fs::read(self.tape.binaries.join(digest.to_string()))?;
                answer(&mut out, Ok(())).await?;
                Ok(out.write_all(&bytes).await?)
            }
            _ => answer(&mut out, Ok(())).await,
        }
    }

    async fn wait_for_end(&self) {
        let directive = || self.timeline.lock().unwrap().as_ref().unwrap().directive(self.now());
        while !directive().is_finished {
            tokio::time::sleep(directive().valid_for).await;
        }
        self.ended_at.get_or_init(|| self.now());
    }

    fn retimed(&self, bytes: &[u8]) -> Vec<u8> {
        let Some(start) = self.dump_start.get() else { return bytes.to_vec() };
        let mut batch = Batch::decode(bytes).unwrap();
        let shift = start.0 - batch.thread_states[0].span.start.0;
        let spans = batch.thread_states.iter_mut().map(|state| &mut state.span);
        let spans = spans
            .chain(batch.metrics.iter_mut().map(|reading| &mut reading.span))
            .chain(&mut batch.stats.covered);
        let times = spans.flat_map(|span| [&mut span.start, &mut span.end]);
        let times = times.chain(batch.samples.iter_mut().map(|sample| &mut sample.time));
        times.chain([&mut batch.stats.until]).for_each(|time| time.0 += shift);
        batch.encode().unwrap()
    }

    fn pull(&self, pull: PullRequest) -> PullResponse {
        let (batches, end) = (&self.tape.batches, self.ended_at.get());
        let is_sealed =
            |until| self.dump_start.get().is_none() && until < *end.unwrap_or(&self.now());
        let sealed = batches.partition_point(|(_, until, _)| is_sealed(*until));
        // The batch that was open at the end is sent whole, and the coordinator clips it.
        let due = batches.iter().take(sealed + usize::from(end.is_some()));
        let unstored = due.filter(|(key, ..)| Some(*key) > pull.acknowledged);
        let command = if end.is_some() { CommandState::Detached } else { CommandState::Attached };
        PullResponse {
            progress: NodeProgress {
                command,
                all_sealed: end.is_some(),
                ..NodeProgress::default()
            },
            batches: unstored.map(|(key, _, bytes)| (*key, self.retimed(bytes))).collect(),
            ..PullResponse::default()
        }
    }
}
