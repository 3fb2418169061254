//! Admits agents. Those of a job are not selected beforehand, but join as they come.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::messages::AgentHello;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Problem;

use super::{Coordinator, Store};
use crate::fleet::Presence;
use crate::raw_log::SelectedNode;

/// For a host's earlier agent to be heard leaving. After that the newcomer gets another name.
const FAREWELL: Duration = Duration::from_secs(2);

impl Coordinator {
    pub(super) fn expect_job(&self, id: &RecordingId) -> Result<()> {
        ensure!(
            matches!(self.store, Store::One(..)),
            Problem::usage("a standing coordinator launches no job; use --slurm-job or --process")
        );
        self.job.get_or_init(|| id.clone());
        Ok(())
    }

    /// Blocks on the disk.
    pub(super) fn admit(&self, hello: &AgentHello, key: Digest) -> Result<()> {
        let Some(id) = self.job.get().filter(|id| !hello.holds.contains(id)) else {
            return self.fleet.admit(hello, key);
        };
        let runner = self.runner(id).filter(|it| !it.look(|machine, now| machine.has_ended(now)));
        let runner = runner.ok_or_else(|| Problem::failure("the recording has ended"))?;
        let is_online = || matches!(self.fleet.presence(&hello.name), Presence::Online(_));
        let is_leaving = || is_online() && runner.look(|it, _| it.is_done_with(&hello.name));
        let deadline = Instant::now() + FAREWELL;
        while is_leaving() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
        if let Some(node) = runner.index_of(&hello.name).filter(|_| !is_online())
            && runner.change(|machine, _| machine.make_room_for_successor(node))
        {
            self.fleet.forget(&hello.name)?;
        }
        self.fleet.admit(hello, key)?;
        let AgentHello { name, labels, facts, .. } = hello.clone();
        runner.enlist(SelectedNode { name, labels, facts });
        Ok(())
    }
}
