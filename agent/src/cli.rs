//! The agent's options, from its flags and its configuration file.

use std::path::PathBuf;

use anyhow::Result;
use fleetprof_shared::config::ConfigFile;
use fleetprof_shared::names::{NodeName, parse_label};
use fleetprof_shared::problem::Problem;

use crate::daemon::{self, Embedding, Options};

const KEYS: &[&str] = &["ticket", "name", "state", "labels", "allow-launch"];

#[derive(Debug, clap::Args)]
pub struct AgentArgs {
    /// A TOML file with any of ticket, name, state, labels and allow-launch; flags override it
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

    /// Let holders of the operator ticket run commands here, as this agent's user
    #[arg(long, value_name = "BOOL", num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    allow_launch: Option<bool>,

    #[command(flatten)]
    embedding: Embedding,
}

impl AgentArgs {
    /// The whole file is checked, even where a flag overrides it.
    fn into_options(self) -> Result<Options, Problem> {
        let file = ConfigFile::read(self.config.as_deref(), KEYS)?;
        // It comes last, because in an operator's shell it names the other ticket.
        let variable = std::env::var_os("FLEETPROF_TICKET").filter(|path| !path.is_empty());
        let ticket = self.ticket.or(file.path("ticket")?).or(variable.map(Into::into));
        Ok(Options {
            name: self.name.or(file.value("name", str::parse)?),
            state: self.state.or(file.path("state")?),
            labels: file.labels("labels")?.into_iter().chain(self.labels).collect(),
            allow_launch: self.allow_launch.or(file.switch("allow-launch")?).unwrap_or(false),
            ticket: ticket.ok_or_else(|| file.missing("ticket", "FILE"))?,
            embedding: self.embedding,
        })
    }
}

/// Serves until a signal says to stop, or the coordinator refuses this agent.
pub fn run(args: AgentArgs) -> Result<()> {
    daemon::run(args.into_options()?)
}
