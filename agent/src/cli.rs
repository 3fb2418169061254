//! The agent's options, from its flags and its configuration file.

use std::path::PathBuf;

use anyhow::Result;
use fleetprof_shared::config::ConfigFile;
use fleetprof_shared::names::{NodeName, parse_label};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::path_in_environment;
use fleetprof_shared::units::{cpu_share, disk_size};

use crate::daemon::{self, Embedding, Options};
use crate::target::LaunchUser;

const KEYS: &[&str] = &[
    "ticket",
    "name",
    "state",
    "labels",
    "allow-launch",
    "launch-as",
    "cpu-budget",
    "spool-limit",
];

#[derive(Debug, clap::Args)]
pub struct AgentArgs {
    /// A TOML file with keys named after these flags, and a table `labels`; flags override it
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,

    /// The agent.ticket that `fleetprof serve` wrote [default: $FLEETPROF_TICKET]
    #[arg(long, value_name = "FILE")]
    ticket: Option<PathBuf>,

    /// This node's name in the fleet [default: the host name]
    #[arg(long)]
    name: Option<NodeName>,

    /// Where to keep this node's key and spool [default: ~/.local/state/fleetprof/agents/NAME]
    #[arg(long, value_name = "DIR")]
    state: Option<PathBuf>,

    /// A label to select this node by; repeatable
    #[arg(long = "label", value_name = "K=V", value_parser = parse_label)]
    labels: Vec<(String, String)>,

    /// Let holders of the operator ticket run commands here; without it, they can only attach
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_launch: Option<bool>,

    /// Run those commands as this user, or as UID:GID; the agent must be root [default: its own]
    #[arg(long, value_name = "USER", value_parser = LaunchUser::find)]
    launch_as: Option<LaunchUser>,

    /// Thin the sampling to stay under this share of one CPU [default: 50%, or 3% for each CPU if
    /// that is more]
    #[arg(long, value_name = "PERCENT", value_parser = cpu_share)]
    cpu_budget: Option<u32>,

    /// The most to keep of a recording's unsent batches, and of each output stream [default: 1GiB]
    #[arg(long, value_name = "SIZE", value_parser = disk_size)]
    spool_limit: Option<u64>,

    #[command(flatten)]
    embedding: Embedding,
}

impl AgentArgs {
    /// The whole file is checked, even where a flag overrides it.
    fn into_options(self) -> Result<Options, Problem> {
        let file = ConfigFile::read(self.config.as_deref(), KEYS)?;
        // The variable comes last, because in an operator's shell it names the other ticket.
        let ticket = self.ticket.or(file.path("ticket")?).or_else(path_in_environment);
        Ok(Options {
            name: self.name.or(file.value("name", str::parse)?),
            state: self.state.or(file.path("state")?),
            labels: file.labels("labels")?.into_iter().chain(self.labels).collect(),
            allow_launch: self.allow_launch.or(file.switch("allow-launch")?).unwrap_or(false),
            launch_as: self.launch_as.or(file.value("launch-as", LaunchUser::find)?),
            cpu_budget: self.cpu_budget.or(file.value("cpu-budget", cpu_share)?),
            spool_bytes: self.spool_limit.or(file.value("spool-limit", disk_size)?),
            ticket: ticket.ok_or_else(|| file.missing("ticket", "FILE"))?,
            embedding: self.embedding,
        })
    }
}

/// Serves until a signal says to stop, or the coordinator refuses this agent.
pub fn run(args: AgentArgs) -> Result<()> {
    daemon::run(args.into_options()?)
}
