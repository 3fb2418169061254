//! A coordinator and its agents, for the length of one `record`.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result};
use fleetprof_results::layout::{CONTROL_TICKET, SNAPSHOTS};
use fleetprof_results::manifest::Manifest;
use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::placement::JobTicket;
use fleetprof_shared::plan::Target;
use fleetprof_shared::ticket::{Role, Ticket};
use tokio::time::{Duration, Instant, sleep};

use super::nearby::{Entry, hold, runtime_folder};
use crate::api::Order;
use crate::finalize::BinaryCache;
use crate::fleet::Fleet;
use crate::placement::{Carriers, Children, Interface, JobLauncher, Placement, nearest};
use crate::server::{Audit, Coordinator, Credentials, Store};

/// How long a `stop` from another terminal gets to hear that the result is ready.
const LINGER: Duration = Duration::from_secs(3);

pub struct Embedded {
    coordinator: Arc<Coordinator>,
    interface: Interface,
    children: Children,
    carriers: Carriers,
    launcher: Option<JobLauncher>,
    entry: Entry,
    result: PathBuf,
    locks: Vec<File>,
    is_announced: bool,
    /// It is left as a killed `record` would leave it, for `finalize` to complete.
    is_unfinished: bool,
}

impl Embedded {
    pub async fn start(
        id: &RecordingId,
        result: &Path,
        interface: Interface,
        placement: &Placement,
    ) -> Result<Self> {
        runtime_folder()?;
        let cache =
            BinaryCache::user_folders().find_map(|folder| BinaryCache::open_folder(folder).ok());
        let cache = cache
            .context("cannot make a cache for binaries; set XDG_CACHE_HOME to a folder of yours")?;
        let (store, address) =
            (Store::One(id.clone(), result.to_owned()), interface.to_bind(placement));
        let (credentials, audit) = (Credentials::generate()?, Audit::default());
        let coordinator =
            Coordinator::start(address, credentials, Fleet::default(), store, cache, audit).await?;
        let (entry, lock) = Entry::create(id, result)?;
        Ok(Self {
            coordinator,
            interface,
            children: Children::default(),
            carriers: Carriers::default(),
            launcher: None,
            entry,
            result: result.to_owned(),
            locks: vec![lock],
            is_announced: false,
            is_unfinished: false,
        })
    }

    /// Returns once every agent has joined that can, and says in the order which have. Call it on
    /// the main thread.
    pub async fn place_agents(
        &mut self,
        placement: Placement,
        order: &mut Order,
        share_terminal: bool,
    ) -> Result<()> {
        let (coordinator, mut ticket) = (self.coordinator.clone(), self.ticket(Role::Agent)?);
        match placement {
            Placement::Here(count) => {
                ticket.addresses = vec![nearest(coordinator.address()?).to_string()];
                self.children =
                    Children::start(count, &ticket, &self.entry.scratch(), share_terminal)?;
                self.children.wait_until_joined(&coordinator.fleet).await?;
            }
            Placement::Job { takes_step } => {
                let Target::Job { launcher } = &order.plan.target else { return Ok(()) };
                let ticket = JobTicket { recording: order.id.clone(), ticket, takes_step };
                let launcher = self.launcher.insert(JobLauncher::new(launcher, &ticket)?);
                if !share_terminal {
                    launcher.keep_output_in(&self.result)?;
                }
            }
            Placement::Ssh(ssh) => self.carriers = ssh.post_agents(ticket, coordinator).await?,
            Placement::Srun(srun) => {
                self.carriers = srun.post_agents(ticket, &coordinator.fleet).await?
            }
        }
        Ok(self.carriers.fill_in(order)?)
    }

    pub fn ticket(&self, role: Role) -> Result<Ticket> {
        let addresses = self.interface.addresses(self.coordinator.address()?, role);
        Ok(self.coordinator.credentials.ticket(role, addresses))
    }

    /// A job's recording lasts until its launcher has had its turn, even if that is to do nothing.
    pub fn launch_job(&mut self) {
        if let Some((launcher, runner)) =
            self.launcher.take().zip(self.coordinator.runner(&self.entry.id))
        {
            tokio::spawn(launcher.run(runner));
        }
    }

    /// Lets other commands find the recording.
    pub fn announce(&mut self) -> Result<()> {
        self.is_announced = true;
        let (ticket, in_result) = (self.ticket(Role::Operator)?, self.result.join(CONTROL_TICKET));
        ticket.write(&self.entry.ticket())?;
        ticket.write(&in_result)?;
        // Some network file systems have no locks. The other ticket serves all the same.
        self.locks.extend(hold(&in_result).ok());
        Ok(())
    }

    /// Nothing restarts these agents, so the recording is told not to wait for a dead one. Returns
    /// those that had work left.
    pub fn reap(&mut self) -> Vec<NodeName> {
        let mut names =
            [self.children.reap(), self.carriers.reap(&self.coordinator.fleet)].concat();
        for name in &names {
            let _ = self.coordinator.fleet.forget(name);
            self.coordinator.node_changed(name);
        }
        let runner = self.coordinator.runner(&self.entry.id);
        names.retain(|name| {
            runner.as_ref().is_some_and(|it| !it.look(|machine, _| machine.is_done_with(name)))
        });
        names
    }

    /// Waits for the recording's last writes, and for other commands to hear the outcome.
    pub async fn finish(mut self, result_is_kept: bool) {
        // One that is still here belongs to a recording that was cancelled, and will not be run.
        if self
            .coordinator
            .runner(&self.entry.id)
            .is_some_and(|it| it.look(|machine, now| machine.has_ended(now)))
        {
            self.launch_job();
        }
        let deadline = Instant::now() + LINGER;
        let is_busy = || {
            self.coordinator.runner(&self.entry.id).is_some()
                || self.coordinator.operators.load(Ordering::Relaxed) > 0
        };
        while is_busy() && Instant::now() < deadline {
            sleep(Duration::from_millis(1)).await;
        }
        let runner = self.coordinator.runner(&self.entry.id).filter(|_| result_is_kept);
        self.is_unfinished =
            runner.is_some_and(|it| !it.look(|machine, now| machine.state(now).is_over()));
        if let Some(manifest) =
            Manifest::read(&self.result).ok().filter(|_| self.is_announced && !result_is_kept)
        {
            let _ = self.entry.remember(&manifest);
        }
        self.children = Children::default();
        self.carriers.dismiss().await;
        self.coordinator.close(Duration::from_millis(2)).await;
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.children = Children::default();
        let _ = fs::remove_dir_all(self.result.join(SNAPSHOTS));
        let _ = fs::remove_file(self.entry.ticket());
        if !self.is_unfinished {
            let _ = fs::remove_file(self.result.join(CONTROL_TICKET));
            let _ = fs::remove_dir_all(self.entry.scratch());
        }
        if !self.is_announced {
            self.entry.remove();
        }
    }
}
