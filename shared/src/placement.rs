//! What `record` hands to agents that it cannot start itself. Each holds a secret, and so travels in
//! the environment or on stdin, never on a command line.

use std::process::Command;

use serde::{Deserialize, Serialize};

use crate::names::{NodeName, RecordingId};
use crate::ticket::Ticket;

/// All hold the [`JobTicket`]. Open MPI forwards only `OMPI_` variables to other hosts, and
/// `srun --export=NONE` only `SLURM_` ones.
pub const JOB_VARIABLES: [&str; 3] = ["FLEETPROF_JOB", "OMPI_FLEETPROF_JOB", "SLURM_FLEETPROF_JOB"];

/// As its only argument, makes either binary an agent that reads a [`Posting`] from stdin.
pub const POSTED_FLAG: &str = "--posted-agent";

/// As its only argument, makes either binary print [`crate::messages::PROTOCOL`].
pub const PROTOCOL_FLAG: &str = "--print-protocol";

/// Begins the line of stderr on which a posted agent gives its name and why it gave up.
pub const COMPLAINT: &str = "fleetprof-agent on ";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct JobTicket {
    pub recording: RecordingId,
    pub ticket: Ticket,
    /// Whether an agent under Slurm asks for a step of its own.
    pub takes_step: bool,
}

impl JobTicket {
    /// In hexadecimal, which no launcher splits or unquotes.
    pub fn to_variable(&self) -> String {
        hex::encode(serde_json::to_vec(self).expect("a ticket is plain data"))
    }

    /// `None` outside a job, and an error if the variable is damaged.
    pub fn from_environment() -> Option<Result<Self, String>> {
        let is_set = |name| Some((name, std::env::var_os(name).filter(|it| !it.is_empty())?));
        let (name, value) = JOB_VARIABLES.into_iter().find_map(is_set)?;
        let bytes = hex::decode(value.as_encoded_bytes()).unwrap_or_default();
        Some(serde_json::from_slice(&bytes).map_err(|_| {
            format!("{name} is not as `fleetprof record --job` sets it; pass it on unchanged")
        }))
    }
}

/// One line of JSON. The agent stays for as long as its stdin is open after that.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Posting {
    pub ticket: Ticket,
    /// With `None` the agent takes Slurm's name for its node.
    pub name: Option<NodeName>,
}

/// The step shares all that the job has and asks for nothing, and one agent's failure ends no other.
const STEP_OPTIONS: [&str; 12] = [
    "--overlap",
    "--whole",
    "--mem=0",
    "--gres=none",
    "--ntasks-per-node=1",
    "--cpu-bind=none",
    "--mpi=none",
    "--input=all",
    "--export=ALL",
    "--kill-on-bad-exit=0",
    "--wait=0",
    "--job-name=fleetprof",
];

/// An `srun` for one agent on each of these nodes of a running job. It lacks only its program.
pub fn step_of_agents(job: u32, nodes: &[&str]) -> Command {
    let mut srun = Command::new("srun");
    // Inside a job, these would shape the step as that job's.
    for (name, _) in std::env::vars_os() {
        let starts_with = |start: &str| name.as_encoded_bytes().starts_with(start.as_bytes());
        if (starts_with("SLURM_") || starts_with("SRUN_")) && !starts_with("SLURM_CONF") {
            srun.env_remove(name);
        }
    }
    srun.arg(format!("--jobid={job}")).args(STEP_OPTIONS);
    srun.arg(format!("--nodelist={}", nodes.join(",")));
    srun.args(["--nodes", "--ntasks"].map(|option| format!("{option}={}", nodes.len())));
    srun
}
