//! Drives a [`RecordingMachine`] with real clocks, links and disks.

mod calls;
mod snapshot;
mod wrap_up;

use std::collections::HashMap;
use std::convert::Infallible;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::Result;
use fleetprof_core::batch::FileContent;
use fleetprof_core::clock::FleetClock;
use fleetprof_core::ids::{NodeName, RecordingId};
use fleetprof_core::plan::{Attach, Target};
use fleetprof_core::problem::Problem;
use fleetprof_core::sync::lock;
use fleetprof_core::time::FleetTime;
use fleetprof_results::manifest::{FORMAT, Manifest, RecordingState};
use fleetprof_shared::protocol::messages::{AgentHello, NodeFacts};
use tokio::sync::{Notify, OnceCell, SetOnce};
use tokio::task::spawn_blocking;
use tokio::time::{Instant, sleep, timeout};

use super::{Action, NodeEvent, RecordingMachine};
use crate::api::RecordingOverview;
use crate::finalize::Finalizer;
use crate::fleet::slurm_allocation::SlurmAllocation;
use crate::fleet::{Fleet, NodeLink, NodeSelection};
use crate::store::binary_cache::BinaryCache;
use crate::store::raw_log::{LogHeader, LogReader, LogRecord, LogWriter, SelectedNode};

const TICK_INTERVAL: Duration = Duration::from_millis(25);

/// A tick visits every node, so a large fleet's ticks are spaced out, and events share them.
const TICK_GAP_PER_NODE: Duration = Duration::from_micros(2);

const SQUEUE_INTERVAL: Duration = Duration::from_secs(2);

/// A recording that is running. It owns the state machine, and does the I/O that it asks for.
pub struct RecordingRunner {
    pub id: RecordingId,
    result: PathBuf,
    clock: FleetClock,
    cache: Arc<BinaryCache>,
    /// When each binary was last known to be in the cache, and pinned there.
    fetched_at: Mutex<HashMap<FileContent, Instant>>,
    /// This lock is never held across I/O. It keeps the machine's actions in order.
    live: Mutex<Live>,
    log: LogWriter,
    finalizer: Finalizer,
    /// The manifest as it was last written.
    manifest: tokio::sync::Mutex<Manifest>,
    /// Set only by an embedded coordinator.
    pub cancel_cleanup: OnceLock<CancelCleanup>,
    /// Set just before the recording's data is deleted.
    is_unwanted: SetOnce<()>,
    /// The selection that late nodes must match, and for `--pid` the first node's facts.
    join_filter: Option<(NodeSelection, Option<NodeFacts>)>,
    wants_tick: Notify,
    ticked: Notify,
    /// Set when [`Self::run`] has made its last write.
    has_returned: SetOnce<()>,
    has_written_start: OnceCell<()>,
}

struct Live {
    machine: RecordingMachine,
    /// Each node's connection, by index.
    links: Vec<Option<NodeLink>>,
    /// Ticks have stopped, so nothing more may be taken from a node.
    is_closed: bool,
}

/// How a cancelled recording gives its result folder back to the user.
pub struct CancelCleanup {
    /// Where the manifest is kept after the cancel.
    pub manifest_folder: PathBuf,
    /// Does nothing when called again, since the path may be another recording's by then.
    pub remove_folder: Arc<dyn Fn() + Send + Sync>,
}

impl RecordingRunner {
    /// Creates the raw log and the manifest in `result`. Blocks on the disk.
    pub fn create(
        result: PathBuf,
        header: LogHeader,
        command_line: Vec<String>,
        cache: Arc<BinaryCache>,
    ) -> Result<Self> {
        let (log, mut stored) = (LogWriter::create(&result)?, header.clone());
        stored.plan.target = header.plan.target.masked();
        let manifest = Manifest {
            format: FORMAT,
            recording: header.id.to_string(),
            fleetprof_version: env!("CARGO_PKG_VERSION").into(),
            command_line,
            plan: serde_json::to_value(&stored.plan)?,
            state: RecordingState::Scheduled,
            error: None,
            nodes: header.nodes.len(),
            created_ns: header.created.0,
            start_ns: None,
            end_ns: None,
            exit_status: None,
            cut_at: None,
            search_dirs: Vec::new(),
            schedule: header.schedule.clone(),
            snapshot_of: None,
            finalized: !header.plan.output.no_finalize,
        };
        // The header is written first, so that a folder with a manifest can always be reopened.
        log.append(LogRecord::Header(Box::new(stored)));
        tokio::runtime::Handle::current().block_on(log.flush());
        manifest.write(&result)?;
        let machine = RecordingMachine::new(&header, header.clock.now());
        Self::new(result, header, machine, log, manifest, cache)
    }

    /// Replays the raw log in `result`. `unmask` restores its masked target. Blocks on the disk.
    pub fn reopen(
        result: PathBuf,
        cache: Arc<BinaryCache>,
        unmask: impl FnOnce(Target) -> Target,
    ) -> Result<Self> {
        let log = LogWriter::lock(&result)?;
        let (saved, mut reader) = (Manifest::read(&result)?, LogReader::open(&result)?);
        // Clearing the exit status makes the next start reopen the result too, if this run dies.
        let manifest = Manifest { exit_status: None, cut_at: None, ..saved.clone() };
        if manifest != saved {
            manifest.write(&result)?;
        }
        let mut header = reader.header()?;
        header.clock = header.clock.after_restart();
        header.plan.target = unmask(header.plan.target);
        let mut machine = RecordingMachine::new(&header, header.clock.now());
        while let Some(record) = reader.next_before(u64::MAX)? {
            machine.replay(record);
        }
        machine.finish_replay(header.clock.now(), manifest.state == RecordingState::Finished);
        let log = LogWriter::reopen(log, &result, reader.position())?;
        Self::new(result, header, machine, log, manifest, cache)
    }

    fn new(
        result: PathBuf,
        LogHeader { id, plan, clock, nodes, join_selection, .. }: LogHeader,
        machine: RecordingMachine,
        log: LogWriter,
        manifest: Manifest,
        cache: Arc<BinaryCache>,
    ) -> Result<Self> {
        let (links, binaries) = (vec![None; machine.nodes().len()], cache.folder.clone());
        let finalizer =
            Finalizer::start(result.clone(), binaries, log.synced_length(), manifest.finalized)?;
        let is_by_pid = matches!(plan.target, Target::Attach(Attach::Pids(_)));
        let first = nodes.first().map(|node| is_by_pid.then(|| node.facts.clone()));
        Ok(Self {
            id,
            result,
            clock,
            cache,
            live: Mutex::new(Live { machine, links, is_closed: false }),
            log,
            finalizer,
            manifest: manifest.into(),
            join_filter: join_selection.zip(first),
            fetched_at: Default::default(),
            cancel_cleanup: Default::default(),
            is_unwanted: Default::default(),
            wants_tick: Default::default(),
            ticked: Default::default(),
            has_returned: Default::default(),
            has_written_start: Default::default(),
        })
    }

    pub fn nodes(&self) -> Vec<NodeName> {
        lock(&self.live).machine.names().to_vec()
    }

    pub fn index_of(&self, name: &NodeName) -> Option<usize> {
        lock(&self.live).machine.index_of(name)
    }

    pub fn links(&self) -> Vec<Option<NodeLink>> {
        lock(&self.live).links.clone()
    }

    /// Runs the recording until the machine is done and the result folder is complete.
    pub async fn run(self: &Arc<Self>) {
        tokio::select! {
            () = self.tick_until_done() => {}
            Some(never) = self.watch_slurm_job() => match never {},
        }
        self.close().await;
        let _ = self.has_returned.set(());
        self.ticked.notify_waiters();
    }

    async fn tick_until_done(self: &Arc<Self>) {
        let mut saved_state = None;
        loop {
            let (state, is_done, nodes) = self.drive(|live, now| {
                live.machine.handle_tick(now);
                live.is_closed = live.machine.is_done(now);
                (live.machine.state(now), live.is_closed, live.links.len())
            });
            self.ticked.notify_waiters();
            if is_done {
                return;
            }
            if saved_state.replace(state).is_some_and(|saved| saved != state) && !state.is_over() {
                let runner = self.clone();
                tokio::spawn(async move { runner.save_manifest(false).await });
            }
            if nodes > 500 {
                sleep(TICK_GAP_PER_NODE * nodes as u32).await;
            }
            let _ = timeout(TICK_INTERVAL, self.wants_tick.notified()).await;
        }
    }

    /// A Slurm job with no process on the nodes may only be between two steps, so this asks Slurm.
    async fn watch_slurm_job(self: &Arc<Self>) -> Option<Infallible> {
        let job = self.inspect(|machine, _| machine.slurm_job())?;
        loop {
            self.wait_until(|machine, _| machine.slurm_job_has_left().then_some(())).await;
            let answer = spawn_blocking(move || SlurmAllocation::query(&job.to_string())).await;
            self.apply(|machine, _| machine.handle_slurm_answer(matches!(answer, Ok(Ok(Some(_))))));
            sleep(SQUEUE_INTERVAL).await;
        }
    }

    /// Returns the overview once the state is not `seen`, the run is over, or `max_wait` is up.
    /// The exit status is withheld until the manifest has it, since clients then copy the result.
    pub async fn watch_overview(
        &self,
        seen: Option<RecordingState>,
        max_wait: Duration,
    ) -> RecordingOverview {
        let has_news = |machine: &RecordingMachine, now| {
            (Some(machine.state(now)) != seen || self.has_returned.initialized()).then_some(())
        };
        self.wait_for(max_wait, has_news).await;
        self.inspect(|machine, now| {
            let mut overview = machine.overview(now);
            overview.exit_status.take_if(|_| !self.has_returned.initialized());
            overview.finalization = machine.is_wrapping_up().then(|| self.finalizer.progress());
            overview
        })
    }

    /// Reads the machine at the current time.
    pub fn inspect<T>(&self, view: impl FnOnce(&RecordingMachine, FleetTime) -> T) -> T {
        view(&lock(&self.live).machine, self.clock.now())
    }

    /// Like [`Self::wait_until`], but gives up after `max_wait`.
    pub async fn wait_for<T>(
        &self,
        max_wait: Duration,
        view: impl Fn(&RecordingMachine, FleetTime) -> Option<T>,
    ) -> Option<T> {
        timeout(max_wait, self.wait_until(view)).await.ok()
    }

    /// Calls `view` now and after each tick, until it returns a value.
    pub async fn wait_until<T>(
        &self,
        view: impl Fn(&RecordingMachine, FleetTime) -> Option<T>,
    ) -> T {
        loop {
            let ticked = self.ticked.notified();
            match self.inspect(&view) {
                Some(value) => return value,
                None => ticked.await,
            }
        }
    }

    /// Gives the machine an input, starts the resulting actions, and asks for a tick.
    pub fn apply<T>(self: &Arc<Self>, f: impl FnOnce(&mut RecordingMachine, FleetTime) -> T) -> T {
        self.wants_tick.notify_one();
        self.drive(|live, now| f(&mut live.machine, now))
    }

    /// Resolves once everything that the machine has decided so far is on disk.
    pub async fn sync_log(self: &Arc<Self>) -> Result<(), Problem> {
        let (outcome, recording) = (self.log.sync().await.map(drop), &self.id);
        self.drive(|live, now| {
            match (live.machine.is_log_blocked(), &outcome) {
                (false, Err(problem)) => tracing::info!(%recording, "waiting: {problem}"),
                (true, Ok(())) => tracing::info!(%recording, "the raw log is writable again"),
                _ => {}
            }
            live.machine.handle_log_sync(now, outcome.clone());
        });
        outcome
    }

    /// Whether a node that was not there at the start belongs in the recording.
    pub fn accepts_node(&self, hello: &AgentHello) -> bool {
        let Some((selection, first)) = &self.join_filter else { return false };
        selection.includes(&hello.name, &hello.labels)
            && first.as_ref().is_none_or(|first| hello.facts.shares_pids_with(first))
            && !self.inspect(RecordingMachine::has_ended)
    }

    /// Adds a node, unless the recording has it already.
    pub fn add_node(self: &Arc<Self>, node: SelectedNode) {
        self.drive(|live, _| {
            if !live.is_closed && live.machine.index_of(&node.name).is_none() {
                live.machine.handle_join(node);
                live.links.push(None);
            }
        });
    }

    /// Call whenever the node's connection may have changed.
    pub fn refresh_link(self: &Arc<Self>, name: &NodeName, fleet: &Fleet) {
        let Some(index) = self.index_of(name) else { return };
        self.wants_tick.notify_one();
        self.drive(|live, now| {
            let link = fleet.link(name);
            let event = match &link {
                _ if live.is_closed => return,
                Some(_) if live.links[index] == link => return,
                Some(link) => NodeEvent::Online(link.hello.facts.boot_id.clone()),
                None if fleet.has_node(name) => NodeEvent::Offline,
                None => NodeEvent::Gone,
            };
            live.links[index] = link;
            live.machine.handle_event(now, index, event);
        });
    }

    pub fn handle_pull_hint(self: &Arc<Self>, name: &NodeName) {
        if let Some(index) = self.index_of(name) {
            self.deliver(index, NodeEvent::PullHint);
        }
    }

    fn deliver(self: &Arc<Self>, index: usize, event: NodeEvent) {
        self.wants_tick.notify_one();
        self.drive(|live, now| {
            if !live.is_closed {
                live.machine.handle_event(now, index, event);
            }
        });
    }

    /// Runs `step` under the lock, then starts each action that the machine has queued.
    fn drive<T>(self: &Arc<Self>, step: impl FnOnce(&mut Live, FleetTime) -> T) -> T {
        let mut live = lock(&self.live);
        let outcome = step(&mut live, self.clock.now());
        while let Some(action) = live.machine.poll_action() {
            let runner = self.clone();
            match action {
                Action::Append(record) => self.log.append(record),
                Action::Call(index, call) => {
                    tokio::spawn(runner.call(index, live.links[index].clone(), call));
                }
                Action::SetTimeline(index, revision, timeline) => {
                    let link = live.links[index].clone();
                    tokio::spawn(runner.send_timeline(index, link, revision, timeline));
                }
                Action::WriteResult => drop(tokio::spawn(runner.wrap_up(true))),
                Action::Discard => drop(tokio::spawn(runner.wrap_up(false))),
            }
        }
        outcome
    }
}
