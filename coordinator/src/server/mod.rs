//! The coordinator. `serve` and a plain `record` run the same one.

mod access;
mod audit;
mod credentials;
mod diagnosis;
mod door;
mod job;
pub mod monitoring;
mod operator;
pub mod publishing;
pub mod schedules;
pub mod snapshots;
pub mod standing;
mod store;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use anyhow::{Result, ensure};
use fleetprof_results::layout::log_path;
use fleetprof_results::render::duration;
use fleetprof_shared::clock::FleetClock;
use fleetprof_shared::files::is_out_of_space;
use fleetprof_shared::messages::AgentRequest;
use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::net::listen;
use fleetprof_shared::plan::When;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::{blocking, lock};
use quinn::Endpoint;
use serde_json::json;

pub use audit::{Actor, Audit};
pub use credentials::Credentials;
pub use store::{Store, copy_result, files_of, listed, require_finished, stored_statuses};

use crate::api::{Absentee, Order};
use crate::finalize::BinaryCache;
use crate::fleet::{Fleet, KnownNode, NodeLink, Presence};
use crate::local::nearby::is_held;
use crate::placement::slurm::watch_for_end;
use crate::raw_log::{Header, SelectedNode};
use crate::recording::Runner;

const ROOM_RETRY: Duration = Duration::from_secs(2);

/// Repeats a write that found no room, in the background, until it succeeds.
fn retry_write(write: impl Fn() -> Result<()> + Clone + Send + 'static) {
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(ROOM_RETRY).await;
            if blocking(write.clone()).await.is_ok() {
                return;
            }
        }
    });
}

pub struct Coordinator {
    endpoint: Endpoint,
    pub credentials: Credentials,
    pub fleet: Fleet,
    audit: Audit,
    /// For a bug report.
    pub settings: OnceLock<Vec<(&'static str, String)>>,
    store: Store,
    cache: Arc<BinaryCache>,
    active: Mutex<HashMap<RecordingId, Arc<Runner>>>,
    /// Those that a full disk keeps from being carried on.
    awaiting_room: Mutex<HashSet<RecordingId>>,
    /// Held while a result folder is begun or reopened, so that it never has two runners.
    opening: tokio::sync::Mutex<()>,
    /// How many operators are connected.
    pub operators: AtomicUsize,
    /// Only a standing coordinator has one.
    scheduler: OnceLock<Arc<schedules::Scheduler>>,
    /// Only one that was given `--publish` has one.
    publisher: OnceLock<Arc<publishing::Publisher>>,
    /// The recording of an embedded coordinator, if it is a job.
    job: OnceLock<RecordingId>,
}

impl Coordinator {
    /// Listens, and carries on the recordings that an earlier run left unfinished.
    pub async fn start(
        address: SocketAddr,
        credentials: Credentials,
        fleet: Fleet,
        store: Store,
        cache: BinaryCache,
        audit: Audit,
    ) -> Result<Arc<Self>> {
        let coordinator = Arc::new(Self {
            endpoint: listen(address, &credentials.identity)?,
            credentials,
            fleet,
            audit,
            settings: OnceLock::new(),
            store,
            cache: Arc::new(cache),
            active: Mutex::default(),
            awaiting_room: Mutex::default(),
            opening: tokio::sync::Mutex::default(),
            operators: AtomicUsize::new(0),
            scheduler: OnceLock::new(),
            publisher: OnceLock::new(),
            job: OnceLock::new(),
        });
        for (id, manifest) in coordinator.store.all() {
            if manifest.exit_status.is_none() {
                coordinator.reopen(&id).await;
            }
        }
        tokio::spawn(door::admit_all(coordinator.clone()));
        Ok(coordinator)
    }

    pub fn address(&self) -> Result<SocketAddr> {
        Ok(self.endpoint.local_addr()?)
    }

    /// Tells every peer, so that agents begin to redial at once. Recordings go on at the nodes.
    pub async fn close(&self, patience: Duration) {
        self.endpoint.close(0u32.into(), b"the coordinator is stopping");
        let _ = tokio::time::timeout(patience, self.endpoint.wait_idle()).await;
    }

    pub fn runner(&self, id: &RecordingId) -> Option<Arc<Runner>> {
        lock(&self.active).get(id).cloned()
    }

    async fn create(self: &Arc<Self>, order: Order, actor: &Actor) -> Result<Arc<Runner>> {
        let clock = FleetClock::anchor_now();
        let created = clock.now();
        let _opening = self.opening.lock().await;
        if let Some(runner) = self.runner(&order.id) {
            return Ok(runner);
        }
        if let When::At(start) = order.plan.timing.start {
            let ago = duration(created.0.saturating_sub(start.0));
            let fix = "give a later --start-at, or use --start-in";
            ensure!(
                start > created,
                Problem::usage(format!("the start is {ago} in the past; {fix}"))
            );
        }
        let nodes = match order.plan.target.is_job() {
            true => self.expect_job(&order.id).map(|()| Vec::new())?,
            false => self.nodes_for(&order)?,
        };
        let (result, cache) = (self.store.folder_for_new(&order.id)?, self.cache.clone());
        let details = json!({
            "recording": order.id,
            "schedule": order.schedule,
            "target": order.plan.target.words(),
            "nodes": Vec::from_iter(nodes.iter().map(|node| &node.name)),
            "command_line": order.command_line,
        });
        self.audit.require(actor, "record", details).await?;
        let header = Header {
            id: order.id,
            plan: order.plan,
            clock,
            created,
            nodes,
            schedule: order.schedule,
        };
        let runner = Arc::new(
            blocking(move || Runner::create(result, header, order.command_line, cache)).await?,
        );
        tracing::info!(recording = %runner.id(), "created");
        for Absentee { name, reason, .. } in order.absent {
            let node = runner.index_of(&name).expect("it was listed");
            runner.change(|machine, _| machine.do_without(node, reason));
        }
        Ok(self.run(runner))
    }

    fn nodes_for(&self, order: &Order) -> Result<Vec<SelectedNode>> {
        let selected = self.fleet.select(&order.selection)?;
        ensure!(
            !selected.is_empty(),
            Problem::usage(format!(
                "the selection matches no node; {}",
                self.fleet.describe_members()
            ))
        );
        let describe = |(name, node): (_, KnownNode)| SelectedNode {
            name,
            labels: node.labels,
            facts: node.facts,
        };
        let mut nodes = Vec::from_iter(selected.into_iter().map(describe));
        for Absentee { name, index, .. } in &order.absent {
            let (name, (labels, facts)) = (name.clone(), Default::default());
            nodes.insert(nodes.len().min(*index), SelectedNode { name, labels, facts });
        }
        Ok(nodes)
    }

    async fn reopen(self: &Arc<Self>, id: &RecordingId) {
        if self.try_to_reopen(id).await.is_err() && lock(&self.awaiting_room).insert(id.clone()) {
            let (coordinator, id) = (self.clone(), id.clone());
            tokio::spawn(async move {
                while coordinator.try_to_reopen(&id).await.is_err() {
                    tokio::time::sleep(ROOM_RETRY).await;
                }
                lock(&coordinator.awaiting_room).remove(&id);
            });
        }
    }

    /// Fails only for lack of room on the disk.
    async fn try_to_reopen(self: &Arc<Self>, id: &RecordingId) -> Result<()> {
        // A `finalize` of this result must not hold up every other recording.
        while self.runner(id).is_none() && is_held(&log_path(&self.store.folder(id))) {
            tokio::time::sleep(Duration::from_millis(100)).await;
        }
        let _opening = self.opening.lock().await;
        if self.runner(id).is_some() || !self.store.wants_samples(id) {
            return Ok(());
        }
        let result = self.store.folder(id);
        let cache = self.cache.clone();
        match blocking(move || Runner::reopen(result, cache)).await {
            Ok(runner) => {
                tracing::info!(recording = %id, "carrying on from its raw log");
                self.run(Arc::new(runner));
            }
            Err(error) if is_out_of_space(&error) => return Err(error),
            Err(error) => tracing::warn!(recording = %id, "cannot carry on: {error:#}"),
        }
        Ok(())
    }

    fn run(self: &Arc<Self>, runner: Arc<Runner>) -> Arc<Runner> {
        let coordinator = self.clone();
        // Listed first, so that no change of connection can fall between this and the look below.
        lock(&self.active).insert(runner.id().clone(), runner.clone());
        runner.nodes().iter().for_each(|name| runner.refresh_link(name, &self.fleet));
        let running = runner.clone();
        tokio::spawn(async move {
            tokio::select! {
                () = running.run() => {}
                never = watch_for_end(running.clone()) => match never {},
            }
            lock(&coordinator.active).remove(running.id());
            coordinator.result_changed();
            tracing::info!(recording = %running.id(), "{}", running.look(|machine, now| machine.state(now)));
            // A node that returned while the runner was closing went unnoticed by it.
            let known = running.links();
            for name in &running.nodes() {
                if let Presence::Online(link) = coordinator.fleet.presence(name)
                    && link.hello.holds.contains(running.id())
                    && !known.iter().flatten().any(|known| *known == link)
                {
                    coordinator.settle_leftover(&link, running.id()).await;
                }
            }
        });
        runner
    }

    fn result_changed(&self) {
        self.publisher.get().inspect(|publisher| publisher.wake());
    }

    pub fn node_changed(&self, name: &NodeName) {
        let runners: Vec<_> = lock(&self.active).values().cloned().collect();
        runners.iter().for_each(|runner| runner.refresh_link(name, &self.fleet));
    }

    /// A node is back with a recording that is over here. Its samples still belong in the result.
    async fn settle_leftover(self: &Arc<Self>, link: &NodeLink, id: &RecordingId) {
        let is_stranger = self.store.leaves_out(id, &link.hello.name);
        if !is_stranger {
            self.reopen(id).await;
        }
        if is_stranger || (!self.store.wants_samples(id) && self.runner(id).is_none()) {
            let _ = link.call::<()>(&AgentRequest::Release(id.clone())).await;
        }
    }
}
