//! Runs a [`Recording`] against real clocks, links and disks.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use fleetprof_results::manifest::{FORMAT, Manifest, State};
use fleetprof_shared::messages::AgentRequest;
use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::{blocking, lock};
use fleetprof_shared::time::FleetTime;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::courier::Courier;
use super::{Action, Call, Event, Recording, Reply};
use crate::api::Overview;
use crate::finalize::{BinaryCache, Finalizer, discard_raw};
use crate::fleet::{Fleet, NodeLink, Presence};
use crate::raw_log::{Header, LogReader, LogWriter, Record, SelectedNode};

const TICK: Duration = Duration::from_millis(25);

/// A tick looks at every node, so in a large fleet events share one.
const TICK_GAP_PER_NODE: Duration = Duration::from_micros(2);

/// A disk that is stalled must not make the nodes late.
const START_PATIENCE: Duration = Duration::from_millis(100);

pub struct Runner {
    pub(super) courier: Courier,
    /// The lock is never held across I/O, and orders the machine's actions.
    live: Mutex<Live>,
    pub(super) log: LogWriter,
    pub(super) finalizer: Finalizer,
    /// As last written.
    pub(super) manifest: tokio::sync::Mutex<Manifest>,
    wants_tick: Notify,
    ticked: Notify,
    has_returned: AtomicBool,
    has_written_start: AtomicBool,
}

struct Live {
    machine: Recording,
    indices: HashMap<NodeName, usize>,
    links: Vec<Option<NodeLink>>,
    /// Nothing ticks any more, so nothing more may be taken from a node.
    is_closed: bool,
}

impl Runner {
    /// Begins a result folder. Blocks on the disk.
    pub fn create(
        result: PathBuf,
        header: Header,
        command_line: Vec<String>,
        cache: Arc<BinaryCache>,
    ) -> Result<Self> {
        let log = LogWriter::create(&result)?;
        let manifest = Manifest {
            format: FORMAT,
            recording: header.id.to_string(),
            fleetprof_version: env!("CARGO_PKG_VERSION").into(),
            command_line,
            plan: serde_json::to_value(&header.plan)?,
            state: State::Scheduled,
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
        // The header comes first, so that a folder with a manifest can always be carried on.
        log.append(Record::Header(Box::new(header.clone())));
        tokio::runtime::Handle::current().block_on(log.written());
        manifest.write(&result)?;
        let machine = Recording::new(&header, header.clock.now());
        Self::assemble(result, header, machine, log, manifest, cache)
    }

    /// Carries on from a result folder's raw log. Blocks on the disk.
    pub fn reopen(result: PathBuf, cache: Arc<BinaryCache>) -> Result<Self> {
        let log = LogWriter::lock(&result)?;
        // Without an exit status it is reopened at the next start too, should this one be cut short.
        let (saved, mut reader) = (Manifest::read(&result)?, LogReader::open(&result)?);
        let manifest = Manifest { exit_status: None, cut_at: None, ..saved.clone() };
        if manifest != saved {
            manifest.write(&result)?;
        }
        let mut header = reader.header()?;
        header.clock = header.clock.resumed();
        let mut machine = Recording::new(&header, header.clock.now());
        while let Some(record) = reader.next_before(u64::MAX)? {
            machine.restore(record);
        }
        machine.resume(header.clock.now(), manifest.state == State::Finished);
        let log = LogWriter::reopen(log, &result, reader.position())?;
        Self::assemble(result, header, machine, log, manifest, cache)
    }

    fn assemble(
        result: PathBuf,
        header: Header,
        machine: Recording,
        log: LogWriter,
        manifest: Manifest,
        cache: Arc<BinaryCache>,
    ) -> Result<Self> {
        Ok(Self {
            live: Mutex::new(Live {
                indices: machine
                    .members
                    .iter()
                    .map(|member| member.name.clone())
                    .zip(0..)
                    .collect(),
                links: vec![None; machine.members.len()],
                machine,
                is_closed: false,
            }),
            finalizer: Finalizer::start(
                result.clone(),
                cache.folder().to_owned(),
                log.synced_length(),
                manifest.finalized,
            )?,
            courier: Courier { id: header.id, result, clock: header.clock, cache },
            log,
            manifest: manifest.into(),
            wants_tick: Notify::new(),
            ticked: Notify::new(),
            has_returned: AtomicBool::new(false),
            has_written_start: AtomicBool::new(false),
        })
    }

    pub fn id(&self) -> &RecordingId {
        &self.courier.id
    }

    pub fn nodes(&self) -> Vec<NodeName> {
        lock(&self.live).indices.keys().cloned().collect()
    }

    pub fn links(&self) -> Vec<Option<NodeLink>> {
        lock(&self.live).links.clone()
    }

    /// Runs until the recording has settled.
    pub async fn run(self: &Arc<Self>) {
        let mut saved_state = None;
        loop {
            let (state, settled, nodes) = self.drive(|live, now| {
                live.machine.tick(now);
                live.is_closed = live.machine.is_settled(now);
                (live.machine.state(now), live.is_closed, live.links.len())
            });
            self.ticked.notify_waiters();
            if settled {
                break;
            }
            if saved_state.replace(state).is_some_and(|saved| saved != state) && !state.is_over() {
                let runner = self.clone();
                tokio::spawn(async move { runner.save_manifest(false).await });
            }
            if nodes > 500 {
                sleep(TICK_GAP_PER_NODE * nodes as u32).await;
            }
            let _ = timeout(TICK, self.wants_tick.notified()).await;
        }
        // A pull that was in flight at a cancel may have written output since.
        let _ = self.discard_if_unwanted().await;
        if let Err(error) = self.save_manifest(true).await {
            tracing::warn!("{error:#}");
        }
        self.finalizer.stop().await;
        if self.look(|machine, _| machine.discards_raw_log()) {
            let result = self.courier.result.clone();
            if let Err(error) = blocking(move || discard_raw(&result)).await {
                tracing::warn!("{error:#}");
            }
        }
        self.log.release().await;
        self.has_returned.store(true, Ordering::Release);
        self.ticked.notify_waiters();
    }

    /// The overview, once the state is not `seen`, or all is over, or the time is up. The exit
    /// status is held back until the manifest has it, since that is a client's cue to copy.
    pub async fn watch(&self, seen: Option<State>, patience: Duration) -> Overview {
        let has_returned = || self.has_returned.load(Ordering::Acquire);
        let has_news = |machine: &Recording, now| {
            (Some(machine.state(now)) != seen || has_returned()).then_some(())
        };
        self.wait_for(patience, has_news).await;
        self.look(|machine, now| {
            let overview = machine.overview(now);
            Overview {
                exit_status: overview.exit_status.filter(|_| has_returned()),
                finalization: machine.is_wrapping_up().then(|| self.finalizer.progress()),
                ..overview
            }
        })
    }

    pub fn look<T>(&self, view: impl FnOnce(&Recording, FleetTime) -> T) -> T {
        view(&lock(&self.live).machine, self.courier.clock.now())
    }

    /// Waits until `view` gives something, for no longer than `patience`.
    pub async fn wait_for<T>(
        &self,
        patience: Duration,
        view: impl Fn(&Recording, FleetTime) -> Option<T>,
    ) -> Option<T> {
        timeout(patience, self.wait_until(view)).await.ok()
    }

    pub async fn wait_until<T>(&self, view: impl Fn(&Recording, FleetTime) -> Option<T>) -> T {
        loop {
            let ticked = self.ticked.notified();
            if let Some(seen) = self.look(&view) {
                return seen;
            }
            ticked.await;
        }
    }

    pub fn change<T>(self: &Arc<Self>, change: impl FnOnce(&mut Recording, FleetTime) -> T) -> T {
        self.wants_tick.notify_one();
        self.drive(|live, now| change(&mut live.machine, now))
    }

    /// Resolves once everything decided so far is on disk.
    pub async fn synced(self: &Arc<Self>) -> Result<(), Problem> {
        let outcome = self.log.sync().await.map(drop);
        self.drive(|live, now| {
            match (&live.machine.log_blockage, &outcome) {
                (None, Err(problem)) => {
                    tracing::info!(recording = %self.id(), "waiting: {problem}")
                }
                (Some(_), Ok(())) => tracing::info!(recording = %self.id(), "going on"),
                _ => {}
            }
            live.machine.log_synced(now, outcome.clone());
        });
        outcome
    }

    pub fn index_of(&self, name: &NodeName) -> Option<usize> {
        lock(&self.live).indices.get(name).copied()
    }

    /// Adds a host to a job, unless it is there already.
    pub fn enlist(self: &Arc<Self>, node: SelectedNode) {
        self.drive(|live, _| {
            if !live.is_closed && !live.indices.contains_key(&node.name) {
                live.indices.insert(node.name.clone(), live.machine.enlist(node));
                live.links.push(None);
            }
        });
    }

    /// Call whenever the node's connection may have changed.
    pub fn refresh_link(self: &Arc<Self>, name: &NodeName, fleet: &Fleet) {
        let Some(node) = self.index_of(name) else { return };
        self.wants_tick.notify_one();
        self.drive(|live, now| {
            let (event, link) = match fleet.presence(name) {
                _ if live.is_closed => return,
                Presence::Online(link) if live.links[node].as_ref() == Some(&link) => return,
                Presence::Online(link) => {
                    (Event::Online { boot_id: link.hello.facts.boot_id.clone() }, Some(link))
                }
                Presence::Offline => (Event::Offline, None),
                Presence::Unknown => (Event::Gone, None),
            };
            live.links[node] = link;
            live.machine.handle(now, node, event);
        });
    }

    pub fn nudge(self: &Arc<Self>, name: &NodeName) {
        if let Some(node) = self.index_of(name) {
            self.deliver(node, Event::Nudged);
        }
    }

    fn deliver(self: &Arc<Self>, node: usize, event: Event) {
        self.wants_tick.notify_one();
        self.drive(|live, now| {
            if !live.is_closed {
                live.machine.handle(now, node, event);
            }
        });
    }

    /// Steps the machine, and sets going whatever it asks for.
    fn drive<T>(self: &Arc<Self>, step: impl FnOnce(&mut Live, FleetTime) -> T) -> T {
        let mut live = lock(&self.live);
        let outcome = step(&mut live, self.courier.clock.now());
        for action in live.machine.take_actions() {
            let runner = self.clone();
            match action {
                Action::Append(record) => self.log.append(record),
                Action::Call(node, call) => {
                    drop(tokio::spawn(runner.call(node, live.links[node].clone(), call)))
                }
                Action::Steer { node, revision, steering } => {
                    let (link, request) = (
                        live.links[node].clone(),
                        AgentRequest::Steer(self.id().clone(), steering),
                    );
                    tokio::spawn(async move {
                        runner.write_start().await;
                        let heard_at = async { link?.call(&request).await.ok() }.await;
                        runner.deliver(node, Event::Steered { revision, heard_at });
                    });
                }
                Action::Publish => drop(tokio::spawn(runner.wrap_up(true))),
                Action::Discard => drop(tokio::spawn(runner.wrap_up(false))),
            }
        }
        outcome
    }

    /// Once a node has heard of the start, a restart must find it in the log.
    async fn write_start(&self) {
        if !self.has_written_start.load(Ordering::Acquire) {
            let _ = timeout(START_PATIENCE, self.log.written()).await;
            self.has_written_start.store(true, Ordering::Release);
        }
    }

    async fn call(self: Arc<Self>, node: usize, link: Option<NodeLink>, call: Call) {
        let acknowledges = matches!(call, Call::Pull { .. } | Call::Release)
            && self.look(|machine, _| machine.final_state() == State::Finished);
        let call = match acknowledges && self.synced().await.is_err() {
            true => call.unsynced(),
            false => Some(call),
        };
        let reply = match link.zip(call) {
            Some((link, call)) => self.carry(node, &link, call).await,
            None => Reply::Failed,
        };
        self.deliver(node, Event::Replied(reply));
    }

    async fn carry(&self, node: usize, link: &NodeLink, call: Call) -> Reply {
        let is_pull = matches!(call, Call::Pull { .. });
        let reply = self.courier.carry(link, call).await;
        if is_pull {
            let blockage = reply.as_ref().err().map(|error| format!("{error:#}"));
            lock(&self.live).machine.members[node].output_blockage = blockage;
        }
        match reply {
            Ok(reply) => reply,
            Err(_) => self.courier.carry(link, Call::Inquire).await.unwrap_or(Reply::Failed),
        }
    }
}
