//! The coordinator's shared state, and the lifecycle of its recordings.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread::Thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use fleetprof_core::clock::FleetClock;
use fleetprof_core::ids::{NodeName, RecordingId};
use fleetprof_core::plan::{Attach, Target, When};
use fleetprof_core::problem::Problem;
use fleetprof_core::secrets::masked_words;
use fleetprof_core::sync::lock;
use fleetprof_core::text::format_duration;
use fleetprof_results::layout::log_path;
use fleetprof_shared::os::files::is_out_of_space;
use fleetprof_shared::os::threads::{DISK_FULL_RETRY_INTERVAL, blocking};
use fleetprof_shared::protocol::messages::{AgentRequest, NodeFacts};
use serde_json::json;

use super::{Actor, AuditLog, Credentials};
use crate::api::{AbsentNode, RecordingRequest};
use crate::fleet::{Fleet, KnownNode, NodeLink};
use crate::recording::RecordingRunner;
use crate::store::binary_cache::BinaryCache;
use crate::store::locks::is_locked;
use crate::store::raw_log::{LogHeader, SelectedNode};
use crate::store::results::{ResultStore, unmask_target};

/// Knows the fleet, and has a runner for each active recording: one that is new, left unfinished by
/// an earlier run, or reopened for a node that has returned late.
pub struct Coordinator {
    pub credentials: Credentials,
    pub fleet: Fleet,
    pub audit: AuditLog,
    pub store: ResultStore,
    pub cache: Arc<BinaryCache>,
    active: Mutex<HashMap<RecordingId, Arc<RecordingRunner>>>,
    /// Recordings that cannot be reopened until the disk has space.
    awaiting_space: Mutex<HashSet<RecordingId>>,
    /// Held while a result folder is created or reopened, so that it never has two runners.
    pub(super) opening: tokio::sync::Mutex<()>,
    /// A thread to unpark whenever a result may have become ready.
    pub(super) result_watcher: OnceLock<Thread>,
    /// An embedded coordinator's recording, if its target is a job.
    pub(super) job: OnceLock<RecordingId>,
}

impl Coordinator {
    /// Resumes the recordings that an earlier run left unfinished.
    pub async fn start(
        credentials: Credentials,
        fleet: Fleet,
        store: ResultStore,
        cache: BinaryCache,
        audit: AuditLog,
    ) -> Arc<Self> {
        let coordinator = Arc::new(Self {
            credentials,
            fleet,
            audit,
            store,
            cache: Arc::new(cache),
            active: Mutex::default(),
            awaiting_space: Mutex::default(),
            opening: tokio::sync::Mutex::default(),
            result_watcher: OnceLock::new(),
            job: OnceLock::new(),
        });
        coordinator.store.remove_unfinished_snapshots();
        coordinator.store.forget_stale_commands();
        for (id, manifest) in coordinator.store.manifests() {
            if manifest.exit_status.is_none() {
                coordinator.reopen(&id).await;
            }
        }
        coordinator
    }

    pub fn runners(&self) -> Vec<Arc<RecordingRunner>> {
        lock(&self.active).values().cloned().collect()
    }

    pub fn runner(&self, id: &RecordingId) -> Option<Arc<RecordingRunner>> {
        lock(&self.active).get(id).cloned()
    }

    pub async fn create(
        self: &Arc<Self>,
        request: RecordingRequest,
        actor: &Actor,
    ) -> Result<Arc<RecordingRunner>> {
        let clock = FleetClock::anchor_now();
        let created = clock.now();
        let _opening = self.opening.lock().await;
        if let Some(runner) = self.runner(&request.id) {
            return Ok(runner);
        }
        if let When::At(start) = request.plan.timing.start {
            let ago = format_duration(created.0.saturating_sub(start.0));
            let fix = "give a later --start-at, or use --start-in";
            let message = format!("the start is {ago} in the past; {fix}");
            ensure!(start > created, Problem::usage(message));
        }
        let nodes = if request.plan.target.is_job() {
            let refusal = "a standing coordinator launches no job; use --slurm-job or --process";
            ensure!(matches!(self.store, ResultStore::Embedded(..)), Problem::usage(refusal));
            self.job.get_or_init(|| request.id.clone());
            Vec::new()
        } else {
            select_nodes(&self.fleet, &request)?
        };
        let (result, cache) =
            (self.store.folder_for_new(&request.id, &request.plan.target)?, self.cache.clone());
        let command_line = masked_words(&request.command_line);
        let details = json!({
            "recording": request.id,
            "schedule": request.schedule,
            "target": request.plan.target.masked().to_args(),
            "nodes": Vec::from_iter(nodes.iter().map(|node| &node.name)),
            "command_line": command_line,
        });
        self.audit.write_or_fail(actor, "record", details).await?;
        let admits_new_nodes = request.plan.timing.keep_last.is_some()
            && matches!(self.store, ResultStore::Standing(_));
        let header = LogHeader {
            join_selection: admits_new_nodes.then_some(request.selection),
            id: request.id,
            plan: request.plan,
            clock,
            created,
            nodes,
            schedule: request.schedule,
        };
        let this = self.clone();
        let runner = blocking(move || {
            let id = header.id.clone();
            this.store.keep_command(&id, &header.plan.target)?;
            let created = RecordingRunner::create(result, header, command_line, cache);
            created.inspect_err(|_| this.store.forget_command(&id))
        });
        let runner = Arc::new(runner.await?);
        tracing::info!(recording = %runner.id, "created");
        for AbsentNode { name, reason, .. } in request.absent_nodes {
            let node = runner.index_of(&name).expect("absent nodes are in the header");
            runner.apply(|machine, _| machine.handle_missing_agent(node, reason));
        }
        Ok(self.run(runner))
    }

    async fn reopen(self: &Arc<Self>, id: &RecordingId) {
        if self.try_to_reopen(id).await.is_err() && lock(&self.awaiting_space).insert(id.clone()) {
            let (coordinator, id) = (self.clone(), id.clone());
            tokio::spawn(async move {
                while coordinator.try_to_reopen(&id).await.is_err() {
                    tokio::time::sleep(DISK_FULL_RETRY_INTERVAL).await;
                }
                lock(&coordinator.awaiting_space).remove(&id);
            });
        }
    }

    /// Fails only if the disk is full.
    async fn try_to_reopen(self: &Arc<Self>, id: &RecordingId) -> Result<()> {
        // A `finalize` of this result must not hold up every other recording.
        while self.runner(id).is_none() && is_locked(&log_path(&self.store.folder(id))) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let _opening = self.opening.lock().await;
        if self.runner(id).is_some() || !self.store.wants_samples(id) {
            return Ok(());
        }
        let result = self.store.folder(id);
        let (cache, kept) = (self.cache.clone(), self.store.kept_command(id));
        let target = move |logged| unmask_target(logged, kept);
        match blocking(move || RecordingRunner::reopen(result, cache, target)).await {
            Ok(runner) => {
                tracing::info!(recording = %id, "resuming from its raw log");
                self.run(Arc::new(runner));
            }
            Err(error) if is_out_of_space(&error) => return Err(error),
            Err(error) => tracing::warn!(recording = %id, "cannot resume: {error:#}"),
        }
        Ok(())
    }

    fn run(self: &Arc<Self>, runner: Arc<RecordingRunner>) -> Arc<RecordingRunner> {
        let coordinator = self.clone();
        // Registered first, so that no change of connection is missed before the refresh below.
        lock(&self.active).insert(runner.id.clone(), runner.clone());
        if runner.inspect(|machine, _| machine.is_flight_recorder()) {
            for (name, ..) in self.fleet.list_nodes() {
                self.add_if_selected(&runner, &name);
            }
        }
        runner.nodes().iter().for_each(|name| runner.refresh_link(name, &self.fleet));
        let running = runner.clone();
        tokio::spawn(async move {
            running.run().await;
            coordinator.store.forget_command(&running.id);
            lock(&coordinator.active).remove(&running.id);
            coordinator.result_changed();
            tracing::info!(recording = %running.id, "{}", running.inspect(|machine, now| machine.state(now)));
            // The runner does not notice a node that returned while it was closing.
            let known = running.links();
            for name in &running.nodes() {
                if let Some(link) = coordinator.fleet.link(name)
                    && link.hello.recordings.contains(&running.id)
                    && !known.iter().flatten().any(|known| *known == link)
                {
                    coordinator.recover_leftover(&link, &running.id).await;
                }
            }
        });
        runner
    }

    /// Adds a connected node to a flight recorder, if the recorder's selection matches it.
    pub(super) fn add_if_selected(&self, runner: &Arc<RecordingRunner>, name: &NodeName) {
        let Some(link) = self.fleet.link(name) else { return };
        if runner.index_of(name).is_some() || !runner.accepts_node(&link.hello) {
            return;
        }
        let (labels, facts) = (link.hello.labels.clone(), link.hello.facts.clone());
        runner.add_node(SelectedNode { name: name.clone(), labels, facts });
        tracing::info!(recording = %runner.id, node = %name, "added to the flight recorder");
        let (audit, actor) = (self.audit.clone(), Actor::default());
        let details = json!({"recording": runner.id, "node": name});
        tokio::spawn(async move { audit.write_or_queue(&actor, "enlist", details).await });
    }

    pub(super) fn result_changed(&self) {
        self.result_watcher.get().inspect(|watcher| watcher.unpark());
    }

    /// Call this whenever a node has connected, disconnected or been forgotten.
    pub fn node_changed(&self, name: &NodeName) {
        self.runners().iter().for_each(|runner| runner.refresh_link(name, &self.fleet));
    }

    /// Handles a recording that a returning node still has, but that is not active here. Reopens
    /// the recording if it still wants the node's samples, and otherwise releases it on the node.
    pub async fn recover_leftover(self: &Arc<Self>, link: &NodeLink, id: &RecordingId) {
        let is_excluded = self.store.excludes_node(id, &link.hello.name);
        if !is_excluded {
            self.reopen(id).await;
        }
        if is_excluded || (!self.store.wants_samples(id) && self.runner(id).is_none()) {
            let release = AgentRequest::ReleaseRecording { recording: id.clone() };
            let _ = link.call::<()>(&release).await;
        }
    }
}

/// Refuses `--pid` across pid namespaces, where the same number is a different process.
pub fn check_pids<'a>(
    target: &Target,
    nodes: impl IntoIterator<Item = (&'a NodeName, &'a NodeFacts)>,
) -> Result<(), Problem> {
    let mut nodes = nodes.into_iter();
    if let Target::Attach(Attach::Pids(_)) = target
        && let Some((first, first_facts)) = nodes.next()
        && let Some((other, _)) = nodes.find(|(_, facts)| !facts.shares_pids_with(first_facts))
    {
        return Err(Problem::usage(format!(
            "a pid means one process only within one pid namespace, and {first} and {other} are not \
             known to share theirs; select the one node that has it, as in --nodes {first}, or use \
             --process NAME"
        )));
    }
    Ok(())
}

/// The selected nodes, with each absent one at its index.
fn select_nodes(fleet: &Fleet, request: &RecordingRequest) -> Result<Vec<SelectedNode>> {
    let selected = fleet.select(&request.selection)?;
    let no_match = || format!("the selection matches no node; {}", fleet.describe_nodes());
    ensure!(!selected.is_empty(), Problem::usage(no_match()));
    let describe = |(name, KnownNode { labels, facts, .. })| SelectedNode { name, labels, facts };
    let mut nodes = Vec::from_iter(selected.into_iter().map(describe));
    for AbsentNode { name, index, .. } in &request.absent_nodes {
        let (name, (labels, facts)) = (name.clone(), Default::default());
        nodes.insert(nodes.len().min(*index), SelectedNode { name, labels, facts });
    }
    check_pids(&request.plan.target, nodes.iter().map(|node| (&node.name, &node.facts)))?;
    Ok(nodes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pid_needs_one_node_or_one_namespace() {
        let (name, pid) = ("n".parse().unwrap(), Target::Attach(Attach::Pids(vec![7])));
        let allows =
            |target, namespaces: &[(&str, u64)]| {
                let facts = Vec::from_iter(namespaces.iter().map(|&(boot, pid_namespace)| {
                    NodeFacts { boot_id: boot.into(), pid_namespace, ..NodeFacts::default() }
                }));
                check_pids(target, facts.iter().map(|facts| (&name, facts))).is_ok()
            };
        assert!(allows(&pid, &[("a", 0)]) && allows(&pid, &[("a", 1), ("a", 1)]));
        for namespaces in [[("a", 1), ("b", 1)], [("a", 1), ("a", 2)], [("a", 0), ("a", 0)]] {
            assert!(!allows(&pid, &namespaces), "{namespaces:?}");
        }
        assert!(allows(&Target::Attach(Attach::SystemWide), &[("a", 1), ("b", 1)]));
    }
}
