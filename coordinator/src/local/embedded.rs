//! A coordinator on loopback, with real agent processes, for the length of one `record`.

use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering;

use anyhow::{Context, Result, bail, ensure};
use fleetprof_results::manifest::Manifest;
use fleetprof_shared::names::{NodeName, RecordingId, host_name};
use fleetprof_shared::ticket::{Role, Ticket};
use tokio::time::{Duration, Instant, sleep};

use super::nearby::{Entry, hold, runtime_folder};
use crate::finalize::BinaryCache;
use crate::fleet::Fleet;
use crate::server::{CONTROL_TICKET, Coordinator, Credentials, Store};

const JOIN_LIMIT: Duration = Duration::from_secs(60);

/// How long a `stop` from another terminal gets to hear that the result is ready.
const LINGER: Duration = Duration::from_secs(3);

pub struct Embedded {
    coordinator: Arc<Coordinator>,
    agents: Vec<(NodeName, Child)>,
    entry: Entry,
    result: PathBuf,
    locks: Vec<File>,
    is_announced: bool,
}

impl Embedded {
    /// Returns once every agent has joined. Call it on the main thread: agents die with the thread
    /// that started them.
    pub async fn start(
        id: &RecordingId,
        result: &Path,
        local_nodes: Option<u16>,
        share_terminal: bool,
    ) -> Result<Self> {
        runtime_folder()?;
        let cache =
            BinaryCache::user_folders().find_map(|folder| BinaryCache::open_folder(folder).ok());
        let cache = cache
            .context("cannot make a cache for binaries; set XDG_CACHE_HOME to a folder of yours")?;
        let store = Store::One(id.clone(), result.to_owned());
        let address = (Ipv4Addr::LOCALHOST, 0).into();
        let coordinator =
            Coordinator::start(address, Credentials::generate()?, Fleet::default(), store, cache)
                .await?;
        let (entry, lock) = Entry::create(id, result)?;
        let mut this = Self {
            coordinator,
            agents: Vec::new(),
            entry,
            result: result.to_owned(),
            locks: vec![lock],
            is_announced: false,
        };

        let ticket = this.entry.scratch().join(Role::Agent.ticket_file());
        this.ticket(Role::Agent)?.write(&ticket)?;
        let names: Vec<String> = match local_nodes {
            Some(count) => (0..count).map(|index| format!("local-{index}")).collect(),
            None => vec![
                Some(host_name())
                    .filter(|name| name.parse::<NodeName>().is_ok())
                    .unwrap_or("localhost".into()),
            ],
        };
        for (index, name) in names.iter().enumerate() {
            let mut agent = Command::new(std::env::current_exe()?);
            agent.args(["agent", "--allow-launch", "--name", name, "--ticket"]).arg(&ticket);
            agent.arg("--state").arg(this.entry.scratch().join(index.to_string()));
            agent.args([
                "--embedded-in",
                &std::process::id().to_string(),
                "--siblings",
                &names.len().to_string(),
            ]);
            if share_terminal {
                agent.arg("--share-terminal");
            } else {
                agent.stdin(Stdio::null()).stdout(Stdio::null()).stderr(Stdio::null());
            }
            let child = agent.spawn().context("cannot start an agent; check `ulimit -u`")?;
            this.agents.push((name.parse().map_err(anyhow::Error::msg)?, child));
        }

        let deadline = Instant::now() + JOIN_LIMIT;
        while this.coordinator.fleet.online() < names.len() {
            if let Some(name) = this.reap().first() {
                bail!(
                    "the agent for {name} exited before it joined; FLEETPROF_LOG=debug shows more"
                );
            }
            ensure!(
                Instant::now() < deadline,
                "the agents did not join; check that UDP on loopback is not blocked"
            );
            sleep(Duration::from_millis(1)).await;
        }
        Ok(this)
    }

    pub fn ticket(&self, role: Role) -> Result<Ticket> {
        Ok(self.coordinator.credentials.ticket(role, vec![self.coordinator.address()?.to_string()]))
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

    /// Nothing restarts an embedded agent, so the recording is told not to wait for a dead one.
    pub fn reap(&mut self) -> Vec<NodeName> {
        let dead = self.agents.extract_if(.., |(_, child)| !matches!(child.try_wait(), Ok(None)));
        let names: Vec<_> = dead.map(|(name, _)| name).collect();
        for name in &names {
            let _ = self.coordinator.fleet.forget(name);
            self.coordinator.node_changed(name);
        }
        names
    }

    /// Waits for the recording's last writes, and for other commands to hear the outcome.
    pub async fn finish(mut self, result_is_kept: bool) {
        let deadline = Instant::now() + LINGER;
        let is_busy = || {
            self.coordinator.runner(&self.entry.id).is_some()
                || self.coordinator.operators.load(Ordering::Relaxed) > 0
        };
        while is_busy() && Instant::now() < deadline {
            sleep(Duration::from_millis(1)).await;
        }
        if let Some(manifest) =
            Manifest::read(&self.result).ok().filter(|_| self.is_announced && !result_is_kept)
        {
            let _ = self.entry.remember(&manifest);
        }
        self.stop_agents();
        self.coordinator.close(Duration::from_millis(2)).await;
    }

    fn stop_agents(&mut self) {
        self.agents.iter_mut().for_each(|(_, child)| drop(child.kill()));
        self.agents.drain(..).for_each(|(_, mut child)| drop(child.wait()));
    }
}

impl Drop for Embedded {
    fn drop(&mut self) {
        self.stop_agents();
        let _ = fs::remove_file(self.result.join(CONTROL_TICKET));
        let _ = fs::remove_file(self.entry.ticket());
        let _ = fs::remove_dir_all(self.entry.scratch());
        if !self.is_announced {
            self.entry.remove();
        }
    }
}
