//! The options that say where a recording's agents are, or how to start them.

use std::net::SocketAddr;
use std::path::PathBuf;

use clap::{Args, value_parser};
use fleetprof_core::problem::Problem;

use crate::cli::common::{SelectionArgs, TicketArg, bail_usage, units, usage};
use crate::fleet::slurm_allocation::SlurmAllocation;
use crate::local::placement::slurm::SrunPlacement;
use crate::local::placement::{ListenOptions, Placement, SshPlacement};

#[derive(Args)]
#[command(next_help_heading = "Where")]
pub struct PlacementArgs {
    /// Start N agents here, named local-0, local-1... [default: one, named after this host]
    #[arg(long, value_name = "N", value_parser = value_parser!(u16).range(1..=1000))]
    #[arg(conflicts_with_all = ["ticket", "ssh"])]
    pub local_nodes: Option<u16>,
    /// Start agents on the selected hosts through ssh, and remove them afterwards
    #[arg(long, conflicts_with = "ticket")]
    pub ssh: bool,
    /// Run this in place of ssh, such as 'ssh -F ./config'
    #[arg(long, value_name = "COMMAND", requires = "ssh")]
    ssh_command: Option<String>,
    /// The agent that --ssh copies to a host that has none, or that --slurm-job runs on each node
    #[arg(long, value_name = "FILE")]
    agent_binary: Option<PathBuf>,
    /// The UDP address to listen on [default: a free port; on loopback if all agents are here]
    #[arg(long, value_name = "ADDR", value_parser = units::listen_address)]
    listen: Option<SocketAddr>,
    /// HOST or HOST:PORT at which other machines reach this one; repeatable [default: its addresses]
    #[arg(long, value_name = "ADDR", value_parser = units::advertised_address)]
    advertise: Vec<(String, Option<u16>)>,
    #[command(flatten)]
    pub ticket: TicketArg,
}

impl PlacementArgs {
    /// The ticket of the standing fleet to use. `--local-nodes` and `--ssh` override `$FLEETPROF_TICKET`.
    pub fn standing_ticket(&self) -> Option<PathBuf> {
        self.ticket.or_from_environment().filter(|_| self.own_agents_option().is_none())
    }

    /// The option, if any, that makes the command start its own agents.
    pub fn own_agents_option(&self) -> Option<&'static str> {
        let local_nodes = self.local_nodes.map(|_| "--local-nodes");
        local_nodes.or(self.ssh.then_some("--ssh"))
    }

    pub fn listen_options(&self) -> ListenOptions {
        ListenOptions { listen: self.listen, advertise: self.advertise.clone() }
    }

    pub fn check(&self, is_standing: bool, has_slurm_job: bool) -> Result<(), Problem> {
        if is_standing && (self.listen.is_some() || !self.advertise.is_empty()) {
            bail_usage!(
                "a standing coordinator has its address already; drop --listen and --advertise"
            );
        }
        let uses_srun = has_slurm_job && !is_standing && self.local_nodes.is_none();
        if self.agent_binary.is_some() && !self.ssh && !uses_srun {
            bail_usage!("--agent-binary is for --ssh, or for --slurm-job without a fleet; drop it");
        }
        Ok(())
    }

    /// How an embedded coordinator starts its agents.
    pub fn to_placement(
        &self,
        selection: &SelectionArgs,
        slurm_job: Option<&str>,
    ) -> Result<Placement, Problem> {
        let agent_binary = self.agent_binary.clone();
        match slurm_job {
            _ if self.ssh => {
                let hosts = selection.to_hosts()?;
                if hosts.is_empty() {
                    bail_usage!("--ssh has no host to go to; give --nodes or --hostfile");
                }
                let command = self.ssh_command()?;
                Ok(Placement::Ssh(SshPlacement { hosts, command, agent_binary }))
            }
            Some(job) if self.local_nodes.is_none() => {
                let mut allocation = SlurmAllocation::query(job)?.ok_or_else(|| {
                    usage!("there is no squeue here to find the job with; run this on a login node, or give \
                         --ticket FILE or --ssh")
                })?;
                let wanted = selection.to_selection()?;
                selection.refuse_labels()?;
                allocation.narrow(&wanted)?;
                Ok(Placement::Srun(SrunPlacement { allocation, agent_binary }))
            }
            _ => Ok(Placement::Local(self.local_nodes)),
        }
    }

    fn ssh_command(&self) -> Result<Vec<String>, Problem> {
        let words = shlex::split(self.ssh_command.as_deref().unwrap_or("ssh"));
        words.filter(|words| !words.is_empty()).ok_or_else(|| {
            usage!("--ssh-command is empty or has an open quote; write it like 'ssh -F ./config'")
        })
    }
}
