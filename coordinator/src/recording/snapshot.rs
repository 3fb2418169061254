//! A snapshot of a `--keep-last` recording: a raw log of its own, which reads as that of a recording
//! that ended at that instant, and is finalized like any other.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use fleetprof_results::manifest::{Manifest, State};
use fleetprof_shared::batch::BatchKey;
use fleetprof_shared::messages::{Peek, Progress};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::blocking;
use fleetprof_shared::time::{FleetTime, Span};
use fleetprof_shared::timeline::Edit;
use tokio::task::JoinSet;

use super::member::Member;
use super::{Recording, Runner};
use crate::finalize::{Finalizer, discard_raw};
use crate::fleet::NodeLink;
use crate::raw_log::{LogReader, LogWriter, NodeRecord, Outcome, Record};

/// Asked for on both sides of the span, beyond the bound on the node's clock.
const MARGIN: Duration = Duration::from_millis(10);

/// For a knot after the span's end, without which its bound is only a little wider.
const KNOT_PATIENCE: Duration = Duration::from_secs(1);

/// For a node that has just stopped sampling to hand its ring to the recording itself.
const HAND_OVER_PATIENCE: Duration = Duration::from_secs(15);

/// Writes one node's records. They come from several places, and some from two.
#[derive(Clone)]
struct NodeCopy {
    index: usize,
    log: Arc<LogWriter>,
    last_batch: Option<BatchKey>,
    last_knot: Option<FleetTime>,
    /// The rest of its records are to come from the recording's log.
    has_stopped: bool,
}

impl NodeCopy {
    fn add(&mut self, record: NodeRecord) {
        match &record {
            NodeRecord::Batch { key, .. } if Some(*key) <= self.last_batch => return,
            NodeRecord::Knot(knot) if Some(knot.fleet) <= self.last_knot => return,
            NodeRecord::Batch { key, .. } => self.last_batch = Some(*key),
            NodeRecord::Knot(knot) => self.last_knot = Some(knot.fleet),
            NodeRecord::Armed(_) | NodeRecord::Outcome(_) => {}
        }
        self.log.append(Record::Node(self.index, record));
    }
}

impl Recording {
    /// What a snapshot that is taken now covers.
    fn kept_span(&self, now: FleetTime) -> Result<Span<FleetTime>, Problem> {
        let keep = self.plan.timing.keep_last.ok_or_else(|| {
            Problem::usage(
                "the recording has no ring to copy; start one with `fleetprof record --keep-last 30s`",
            )
        })?;
        match self.timeline.as_ref().map(|timeline| timeline.start()).filter(|start| *start < now) {
            _ if self.has_ended(now) => Err(Problem::usage(
                "the recording has ended, and its result has its last moments; use `fleetprof fetch`",
            )),
            Some(start) => Ok(Span::new(start.max(now - keep), now)),
            None => Err(Problem::usage("the recording has not started, and holds nothing yet")),
        }
    }
}

impl Runner {
    /// Makes a whole result in `folder`. Its manifest comes last.
    pub async fn snapshot(self: &Arc<Self>, id: RecordingId, folder: PathBuf) -> Result<()> {
        let (span, nodes) = self.change(|machine, now| {
            machine.members.iter_mut().for_each(Member::hurry);
            machine.kept_span(now).map(|span| (span, machine.members.len()))
        })?;
        let (length, source) = (self.log.sync().await?, self.courier.result.clone());
        let (new_id, target) = (id.clone(), folder.clone());
        let (mut reader, log, copies) =
            blocking(move || copy_log(&source, length, &target, new_id, span.end, nodes)).await?;

        let mut peeks = JoinSet::new();
        for (copy, link) in copies.into_iter().zip(self.links()) {
            peeks.spawn(self.clone().copy_ring(copy, link, span));
        }
        let mut copies = peeks.join_all().await;
        copies.sort_by_key(|copy| copy.index);
        let length = self.log.sync().await?;
        blocking(move || {
            while let Some(record) = reader.next_before(length)? {
                if let Record::Node(node, record) = record
                    && let Some(copy) = copies.get_mut(node).filter(|copy| copy.has_stopped)
                {
                    copy.add(record);
                }
            }
            Ok(())
        })
        .await?;
        log.sync().await?;

        let parent = self.manifest.lock().await.clone();
        let manifest = Manifest {
            recording: id.to_string(),
            snapshot_of: Some(parent.recording.clone()),
            schedule: None,
            state: State::Finished,
            error: None,
            nodes,
            created_ns: span.end.0,
            start_ns: Some(span.start.0),
            end_ns: Some(span.end.0),
            exit_status: Some(0),
            ..parent
        };
        let cache = self.courier.cache.folder().to_owned();
        let finalizer =
            Finalizer::start(folder.clone(), cache, log.synced_length(), manifest.finalized)?;
        let published = finalizer.publish().await;
        tokio::join!(finalizer.stop(), log.release());
        published?;
        blocking(move || {
            if manifest.raw_log_is_unwanted() {
                discard_raw(&folder)?;
            }
            manifest.write(&folder)
        })
        .await
    }

    async fn copy_ring(
        self: Arc<Self>,
        mut copy: NodeCopy,
        link: Option<NodeLink>,
        span: Span<FleetTime>,
    ) -> NodeCopy {
        let index = copy.index;
        let held_knots = || self.look(|machine, _| machine.members[index].held_knots.to_records());
        let (outcome, knot) = self.look(|machine, _| {
            let member = &machine.members[index];
            (member.outcome.clone(), member.clock.last_knot().filter(|_| member.takes_part()))
        });
        held_knots().into_iter().for_each(|knot| copy.add(knot));
        copy.has_stopped = outcome.all_stored;
        let Some((link, knot)) = link.zip(knot).filter(|_| !copy.has_stopped) else { return copy };

        let (start, end) = (knot.to_node(span.start), knot.to_node(span.end));
        let on_node =
            Span::new(start - knot.error_at(start) - MARGIN, end + knot.error_at(end) + MARGIN);
        let mut peek = Peek { span: on_node, after: None };
        let outcome = loop {
            let copied = async {
                let pulled = self.courier.peek(&link, peek).await?;
                peek.after = pulled.batches.last().map(|(key, _)| *key);
                let batches = pulled.batches.into_iter();
                batches.for_each(|(key, bytes)| copy.add(NodeRecord::Batch { key, bytes }));
                // So that no more than one answer of each node is in memory.
                copy.log.sync().await?;
                anyhow::Ok((pulled.progress, pulled.more_batches && peek.after.is_some()))
            };
            match copied.await {
                Ok((_, true)) => {}
                Ok((progress, false)) => {
                    let Progress { trouble, unmatched, command, .. } = progress;
                    break Outcome { all_stored: true, command, trouble, unmatched, ..outcome };
                }
                Err(error) => {
                    let is_stored = |machine: &Recording, _| {
                        machine.members[index].outcome.all_stored.then_some(())
                    };
                    copy.has_stopped = error.is::<Problem>()
                        && self.wait_for(HAND_OVER_PATIENCE, is_stored).await.is_some();
                    if copy.has_stopped {
                        return copy;
                    }
                    let trouble = Some(format!("its ring could not be copied ({error:#})"));
                    break Outcome { trouble, ..outcome };
                }
            }
        };
        let is_enclosed = |machine: &Recording, _| {
            machine.members[index].clock.last_knot().filter(|knot| knot.fleet > span.end)
        };
        let closing = self.wait_for(KNOT_PATIENCE, is_enclosed).await.map(NodeRecord::Knot);
        let last = held_knots().into_iter().chain(closing).chain([NodeRecord::Outcome(outcome)]);
        last.for_each(|record| copy.add(record));
        copy
    }
}

/// Begins the snapshot's log with the first `length` bytes of the recording's, which have the
/// batches of nodes that have stopped.
fn copy_log(
    source: &Path,
    length: u64,
    target: &Path,
    id: RecordingId,
    end: FleetTime,
    nodes: usize,
) -> Result<(LogReader, Arc<LogWriter>, Vec<NodeCopy>)> {
    let (mut reader, log) = (LogReader::open(source)?, Arc::new(LogWriter::create(target)?));
    let mut header = Box::new(reader.header()?);
    (header.id, header.schedule) = (id, None);
    let mut listed = header.nodes.len();
    log.append(Record::Header(header));
    let copy = |index| NodeCopy {
        index,
        log: log.clone(),
        last_batch: None,
        last_knot: None,
        has_stopped: false,
    };
    let mut copies = Vec::from_iter((0..nodes).map(copy));
    while let Some(record) = reader.next_before(length)? {
        match record {
            Record::Started(_) => {
                log.append(record);
                log.append(Record::Edited(Edit::End(end)));
            }
            Record::Node(node, record) if node < nodes => copies[node].add(record),
            Record::Joined(_) if listed < nodes => {
                listed += 1;
                log.append(record);
            }
            Record::Edited(_) | Record::Marked { .. } => log.append(record),
            _ => {}
        }
    }
    ensure!(reader.position() >= length, "the recording's raw log is damaged");
    Ok((reader, log, copies))
}
