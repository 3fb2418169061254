//! The agent that a rank starts for its host.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixListener;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use anyhow::Result;
use fleetprof_shared::names::own_node_name;
use fleetprof_shared::placement::JobTicket;
use fleetprof_shared::plan::OsText;

use super::Door;
use super::own_step::{self, PLACE_VARIABLE, RELIEF_VARIABLE};
use crate::link::block_on;
use crate::scratch::Scratch;
use crate::session::Tenure;
use crate::target::{LAUNCHERS, close_inherited_descriptors, ignore_job_warnings, spawn_detached};
use crate::visitor;

pub const AGENT_FLAG: &str = "--job-agent";

/// In the environment, so that `pkill -f` of the program does not find the agent.
const COMMAND_VARIABLE: &str = "FLEETPROF_JOB_COMMAND";

/// The kernel limits one variable to 128 KiB, and a program is named early in its command.
const COMMAND_BYTES: usize = 8 << 10;

/// For the last answer to reach the coordinator.
const LAST_WORD: Duration = Duration::from_millis(20);

/// Its stdin is the door.
pub fn start(door: UnixListener, command: &[OsString]) -> io::Result<()> {
    let mut bytes = 0;
    let fits = |word: &&OsString| {
        bytes += word.len() + 1;
        bytes <= COMMAND_BYTES
    };
    let words = Vec::from_iter(command.iter().take_while(fits).cloned().map(OsText));
    let mut agent = Command::new(std::env::current_exe()?);
    agent.arg(AGENT_FLAG).env(COMMAND_VARIABLE, serde_json::to_string(&words)?);
    agent.envs(own_step::place().map(|place| (PLACE_VARIABLE, place)));
    agent.stdin(OwnedFd::from(door)).stdout(Stdio::null()).stderr(Stdio::null());
    // It is no rank, and what is preloaded into ranks may take it for one.
    for name in LAUNCHERS.map(|(rank, _)| rank).into_iter().chain(["LD_PRELOAD"]) {
        agent.env_remove(name);
    }
    spawn_detached(&mut agent)
}

pub fn run_agent() {
    close_inherited_descriptors();
    ignore_job_warnings();
    if let Some(Ok(job)) = JobTicket::from_environment()
        && let Ok(Some(door)) = take_door(&job).map(|door| door.map(Arc::new))
        && let Err(error) = serve(job, &door)
    {
        door.turn_away(format!("{error:#}"));
    }
}

/// `None` if it went on to an agent that has a Slurm step of its own.
fn take_door(job: &JobTicket) -> Result<Option<Door>> {
    let words: Vec<OsText> = serde_json::from_str(&std::env::var(COMMAND_VARIABLE)?)?;
    let command = words.into_iter().map(|word| word.0).collect();
    if let Ok(relief) = std::env::var(RELIEF_VARIABLE) {
        let door = Door::new(own_step::take_over(&relief)?, command, None)?;
        // A job may have only so many steps, and each successor would take another.
        door.awaits_more_steps.store(true, Ordering::Relaxed);
        return Ok(Some(door));
    }
    let listener = io::stdin().as_fd().try_clone_to_owned()?.into();
    rustix::stdio::dup2_stdin(File::open("/dev/null")?)?;
    let place = std::env::var(PLACE_VARIABLE).ok().filter(|_| job.takes_step);
    let warning = match place.map(|place| own_step::hand_over(&listener, job, &place)) {
        Some(Ok(())) => return Ok(None),
        Some(Err(error)) => Some(format!(
            "its agent got no Slurm step of its own ({error:#}), so Slurm may kill it before its \
             last samples are stored; end the recording before the job, with --duration"
        )),
        None => None,
    };
    Ok(Some(Door::new(listener, command, warning)?))
}

fn serve(job: JobTicket, door: &Arc<Door>) -> Result<()> {
    let scratch = Scratch::create()?;
    let link = visitor::link(job.ticket, own_node_name(), Tenure::Job(door.clone()), &scratch)?;
    let sessions = link.sessions.clone();
    block_on(link.visit(true, async {
        sessions.outcome.wait().await;
        tokio::time::sleep(LAST_WORD).await;
    }))?;
    Ok(sessions.outcome.get().cloned().unwrap_or(Ok(()))?)
}
