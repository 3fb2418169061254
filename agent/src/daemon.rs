//! The start-up of a standing or embedded agent.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fleetprof_shared::files::{
    check_state_format, lock_folder, read_if_present, write_private, xdg_folder,
};
use fleetprof_shared::names::{Labels, NodeName, host_name};
use fleetprof_shared::net::Identity;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::{Role, Ticket};
use rustix::process::{Pid, Signal, geteuid, getppid, set_parent_process_death_signal};
use tracing::Level;

use crate::link::{Link, block_on};
use crate::session::{Settings, Tenure};
use crate::spool::DEFAULT_CAPACITY;
use crate::target::LaunchUser;

pub struct Options {
    pub ticket: PathBuf,
    pub name: Option<NodeName>,
    pub state: Option<PathBuf>,
    pub labels: Labels,
    pub allow_launch: bool,
    pub launch_as: Option<LaunchUser>,
    pub cpu_budget: Option<u32>,
    pub spool_bytes: Option<u64>,
    pub embedding: Embedding,
}

// What `record` tells the agents that it starts on its own machine.
#[derive(Debug, clap::Args)]
pub struct Embedding {
    /// The `record` process that this agent lives and dies with.
    #[arg(long, hide = true)]
    pub embedded_in: Option<i32>,

    /// Commands use the agent's own stdin, stdout, stderr and process group.
    #[arg(long, hide = true)]
    share_terminal: bool,

    /// How many agents share this user's allowance of locked memory.
    #[arg(long, hide = true, default_value_t = 1)]
    siblings: usize,
}

pub fn run(args: Options) -> Result<()> {
    let embedded = args.embedding.embedded_in.is_some();
    fleetprof_shared::logging::init(if embedded { Level::ERROR } else { Level::INFO });
    if let Some(parent) = args.embedding.embedded_in {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        ensure!(
            getppid() == Pid::from_raw(parent),
            "the recording that started this agent has gone"
        );
    }
    let ticket = Ticket::read(&args.ticket, Role::Agent)?;
    let name = match args.name {
        Some(name) => name,
        None => {
            host_name().parse().map_err(|cause| Problem::usage(format!("{cause}; give --name")))?
        }
    };
    let state = args.state.or_else(|| default_state(&name));
    let state = state.ok_or_else(|| Problem::usage("HOME is not set; give --state DIR"))?;
    let _lock = lock_folder(&state)?.ok_or_else(|| {
        let state = state.display();
        Problem::usage(format!(
            "another agent is using {state}; give this one its own --name and --state"
        ))
    })?;
    // An embedded agent never starts twice, so it has nothing to keep and nothing to sync.
    let (identity, incarnation) = match embedded {
        true => (Identity::generate()?, 0),
        false => {
            check_state_format(&state)?;
            (Identity::load_or_create(&state.join("agent.key"))?, next_incarnation(&state)?)
        }
    };
    if !embedded && args.allow_launch && args.launch_as.is_none() && geteuid().is_root() {
        tracing::warn!("launched commands will run as root; give --launch-as USER");
    }

    let settings = Settings {
        incarnation,
        allow_launch: args.allow_launch,
        launch_as: args.launch_as,
        share_terminal: args.embedding.share_terminal,
        siblings: args.embedding.siblings.max(1),
        cpu_budget: args.cpu_budget,
        spool_bytes: args.spool_bytes.unwrap_or(DEFAULT_CAPACITY),
        ..Settings::new(name, if embedded { Tenure::Embedded } else { Tenure::Standing })
    };
    let mut link = Link::new(ticket, identity, &state, settings)?;
    (link.ticket_path, link.hello.labels) = (Some(args.ticket), args.labels);
    block_on(link.run(embedded))
}

/// Named after the node, so that nodes which share a home folder do not collide.
fn default_state(name: &NodeName) -> Option<PathBuf> {
    Some(xdg_folder("XDG_STATE_HOME", ".local/state")?.join("agents").join(name.as_str()))
}

fn next_incarnation(state: &Path) -> Result<u32> {
    let path = state.join("incarnation");
    let last: u32 = match read_if_present(&path)? {
        Some(text) => serde_json::from_slice(&text)
            .with_context(|| format!("{} should hold a number; delete it", path.display()))?,
        None => 0,
    };
    // On a full disk the spools must still be served. They and the coordinator also know the number.
    if let Err(error) = write_private(&path, (last + 1).to_string().as_bytes()) {
        tracing::warn!("{error:#}");
    }
    Ok(last + 1)
}
