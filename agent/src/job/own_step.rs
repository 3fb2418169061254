//! Slurm kills all that is left of a step the moment that its last task exits, or one aborts. So an
//! agent that was started inside a step has `srun` start another in a step of its own, and gives
//! that one the door.
//!
//! A task epilog could hold the step open instead, but Slurm spends a second on each task's.

use std::io::{ErrorKind, IoSlice, IoSliceMut, Seek};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fleetprof_shared::batch::Pid;
use fleetprof_shared::placement::{JOB_VARIABLES, JobTicket, step_of_agents};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, recvmsg, sendmsg,
};
use rustix::process::{self, Signal};

use super::AGENT_FLAG;
use super::door::{self, own_peer};
use crate::proc::{Environment, lineage, living};
use crate::target::is_task_of_step;

/// From the rank to the first agent: `JOB NODE`.
pub const PLACE_VARIABLE: &str = "FLEETPROF_SLURM_PLACE";

/// From the first agent to the second: the socket at which to ask for the door.
pub const RELIEF_VARIABLE: &str = "FLEETPROF_JOB_RELIEF";

/// The host's ranks are held meanwhile.
const PATIENCE: Duration = Duration::from_secs(10);

/// The value of [`PLACE_VARIABLE`], if this process is in a step that will end before `record` does.
/// It is read from Slurm's own task, since MPI launchers bring variables from other nodes.
pub fn place() -> Option<String> {
    let line = Vec::from_iter(lineage(Pid(std::process::id() as i32)));
    let is_stepd = |pid| living(pid).is_some_and(|stat| stat.comm == "slurmstepd");
    let task = Environment::of(line.windows(2).find(|pair| is_stepd(pair[1]))?[0])?;
    let is_of_this_job = JOB_VARIABLES.iter().any(|name| task.text(name).is_some());
    let place = format!("{} {}", task.number("SLURM_JOB_ID")?, task.text("SLURMD_NODENAME")?);
    (is_of_this_job && is_task_of_step(&task)).then_some(place)
}

/// Returns once the second agent has the door.
pub fn hand_over(door: &UnixListener, job: &JobTicket, place: &str) -> Result<()> {
    let (id, node) = place.split_once(' ').context("the job's place is damaged")?;
    let version = Command::new("srun").arg("--version").output().context("cannot run srun")?;
    ensure!(shares_everything(&String::from_utf8_lossy(&version.stdout)), "that needs Slurm 22.05");
    let name = door::name(job) + "/relief";
    let relief = UnixListener::bind_addr(&SocketAddr::from_abstract_name(&name)?)?;
    relief.set_nonblocking(true)?;
    let mut stderr = tempfile::tempfile()?;
    let mut srun = step_of_agents(id.parse()?, &[node]);
    srun.env(JOB_VARIABLES[0], job.to_variable()).env(RELIEF_VARIABLE, name);
    srun.arg(std::env::current_exe()?).arg(AGENT_FLAG).process_group(0);
    let srun = srun.stdin(Stdio::null()).stdout(Stdio::null()).stderr(stderr.try_clone()?);
    let mut srun = srun.spawn().context("cannot run srun")?;
    let agent = wait_for_agent(&relief, &mut srun);
    // Before the door is given, since the ranks' step cannot end while they are held.
    cut_loose(srun)?;
    let Some(agent) = agent? else {
        stderr.rewind()?;
        let said = std::io::read_to_string(stderr).unwrap_or_default();
        bail!("{}", said.lines().last().unwrap_or("srun started nothing in time"));
    };
    let (mut space, doors) =
        ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [door.as_fd()]);
    let mut parcel = SendAncillaryBuffer::new(&mut space);
    parcel.push(SendAncillaryMessage::ScmRights(&doors));
    sendmsg(&agent, &[IoSlice::new(&[0])], &mut parcel, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Before 22.05, a step with `--overlap` could keep the job's next step waiting.
fn shares_everything(version: &str) -> bool {
    let year = version.split([' ', '.']).find_map(|part| part.parse::<u32>().ok());
    year.is_some_and(|year| year >= 22)
}

fn wait_for_agent(relief: &UnixListener, srun: &mut Child) -> Result<Option<UnixStream>> {
    let deadline = Instant::now() + PATIENCE;
    while srun.try_wait()?.is_none() {
        match relief.accept() {
            Ok((stream, _)) if own_peer(&stream).is_some() => return Ok(Some(stream)),
            Err(error) if error.kind() != ErrorKind::WouldBlock => return Err(error.into()),
            _ if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(2)),
            _ => break,
        }
    }
    Ok(None)
}

/// A step runs on without its `srun`, unless the child that `srun` forks to watch over it sees it
/// die, and cancels the step. Slurm would kill the two one after the other, so they go at once here.
fn cut_loose(mut srun: Child) -> Result<()> {
    if srun.try_wait()?.is_none() {
        process::kill_process_group(process::Pid::from_child(&srun), Signal::KILL)?;
        srun.wait()?;
    }
    Ok(())
}

/// The second agent's side. It fails if the first has stopped waiting.
pub fn take_over(name: &str) -> Result<UnixListener> {
    let first = UnixStream::connect_addr(&SocketAddr::from_abstract_name(name)?)?;
    own_peer(&first).context("another user holds the socket")?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))];
    let mut parcel = RecvAncillaryBuffer::new(&mut space);
    recvmsg(&first, &mut [IoSliceMut::new(&mut [0])], &mut parcel, RecvFlags::CMSG_CLOEXEC)?;
    let door = parcel.drain().find_map(|message| match message {
        RecvAncillaryMessage::ScmRights(mut doors) => doors.next(),
        _ => None,
    });
    Ok(door.context("no door came")?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_slurm_whose_steps_share_everything_is_asked_for_one() {
        let versions = ["slurm-wlm 22.05.8\n", "slurm 25.05.1\n", "slurm 21.08.8-2\n", ""];
        assert_eq!(versions.map(shares_everything), [true, true, false, false]);
    }
}
