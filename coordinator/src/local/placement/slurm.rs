//! `--slurm-job`: starts agents with `srun --overlap`, or finds a standing fleet's on those nodes.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use anyhow::{Context, Result};
use fleetprof_core::ids::NodeName;
use fleetprof_shared::protocol::placement::{
    REMOTE_AGENT_FLAG, RemoteAgentConfig, srun_for_agents,
};
use fleetprof_shared::ticket::Ticket;
use itertools::Itertools;
use tokio::process::Command;

use super::remote::{RemoteAgents, RemoteProcess, absent_nodes};
use crate::api::{NodeInfo, RecordingRequest};
use crate::fleet::Fleet;
use crate::fleet::hostlist::NameIndex;
use crate::fleet::slurm_allocation::{JobComponent, SlurmAllocation};

pub struct SrunPlacement {
    pub allocation: SlurmAllocation,
    pub agent_binary: Option<PathBuf>,
}

impl SrunPlacement {
    /// Returns once each node's agent has joined or failed.
    pub async fn start_agents(self, ticket: Ticket, fleet: &Fleet) -> Result<RemoteAgents> {
        let program = self.agent_binary.map_or_else(std::env::current_exe, std::path::absolute)?;
        let mut agents = RemoteAgents { hosts: self.allocation.nodes(), ..RemoteAgents::default() };
        let SlurmAllocation { leader, mut components, .. } = self.allocation;
        let config = RemoteAgentConfig { ticket, name: None };
        // Slurm cancels a whole step if one node does not answer, so it is started again without.
        while !components.is_empty() {
            // A site may forbid a step that spans components, so each component gets its own step.
            let steps: Vec<_> =
                components.iter().map(|part| start_step(leader, part, &program)).try_collect()?;
            for (mut step, component) in steps.into_iter().zip(&mut components) {
                let failures = step.send_ticket(&config, fleet).await;
                let silent = |name: &NodeName| {
                    Some((
                        name.clone(),
                        format!("Slurm cannot reach it ({})", step.launch_error(name)?),
                    ))
                };
                let silent = HashMap::<_, _>::from_iter(failures.keys().filter_map(silent));
                let is_cancelled = !silent.is_empty() && failures.len() == component.nodes.len();
                component.nodes.retain(|name| is_cancelled && !silent.contains_key(name));
                agents
                    .failures
                    .extend(failures.into_iter().filter(|_| !is_cancelled).chain(silent));
                agents.running.push(step);
            }
            components.retain(|component| !component.nodes.is_empty());
        }
        Ok(agents)
    }
}

fn start_step(leader: u32, component: &JobComponent, program: &Path) -> Result<RemoteProcess> {
    let names = Vec::from_iter(component.nodes.iter().map(NodeName::as_str));
    let mut srun = Command::from(srun_for_agents(leader, component.offset, &names));
    srun.arg("--chdir=/").arg(program).arg(REMOTE_AGENT_FLAG).stdout(Stdio::null());
    RemoteProcess::start(&mut srun, component.nodes.clone()).context("cannot run srun")
}

impl SlurmAllocation {
    /// Makes the job's nodes the request's nodes, if a standing fleet has any of them.
    pub fn fill_in_request(mut self, fleet: &[NodeInfo], request: &mut RecordingRequest) {
        // Slurm mostly has the short name of a host whose agent uses the qualified one.
        let fleet = NameIndex::new(fleet.iter().map(|info| &info.node));
        self.keep(&[], &request.selection.exclude);
        let nodes = self.nodes();
        let in_fleet = |name: &NodeName| fleet.closest(name).first().copied().cloned();
        request.selection.names = nodes.iter().filter_map(in_fleet).collect();
        if !request.selection.names.is_empty() {
            let reason = "the job runs there, but no agent of the fleet has that name";
            let why = |name: &NodeName| (!fleet.contains(name)).then(|| reason.into());
            request.absent_nodes = absent_nodes(&nodes, why);
        }
    }
}
