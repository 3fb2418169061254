//! `fleetprof exec`'s side: joins the job, or says why not.

use std::ffi::OsString;
use std::io::ErrorKind;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use fleetprof_shared::batch::Pid;
use fleetprof_shared::names::host_name;
use fleetprof_shared::placement::JobTicket;

use super::door::{self, call};
use super::{Answer, host};
use crate::target::rank_of;

/// The longest that a rank is held up. An agent waits 10 s for Slurm, and 15 s for `record`.
const PATIENCE: Duration = Duration::from_secs(30);

/// An agent may leave without a word because the host's other ranks have ended, but hardly twice.
const MOST_STARTS: usize = 3;

pub enum Joined {
    /// With variables for the program.
    Yes(Vec<(OsString, OsString)>),
    /// With a warning, unless there is no job or another rank gives it.
    No(Option<String>),
}

/// Returns once this process has its events. It must have one thread, and `exec` next.
pub fn join_job(command: &[OsString]) -> Joined {
    let answer = match JobTicket::from_environment() {
        None => return Joined::No(stray_rank_warning()),
        Some(job) => job.map_err(anyhow::Error::msg).and_then(|job| ask(&job, command)),
    };
    match answer.unwrap_or_else(|error| Answer::Refused(Some(format!("{error:#}")))) {
        Answer::Go(variables) => {
            Joined::Yes(variables.into_iter().map(|(name, value)| (name.0, value.0)).collect())
        }
        Answer::Refused(cause) => Joined::No(
            cause.map(|cause| format!("fleetprof is not profiling on {}: {cause}", host_name())),
        ),
    }
}

/// A service under `exec` has no job and wants none, but a rank most likely does.
fn stray_rank_warning() -> Option<String> {
    let rank = rank_of(Pid(std::process::id() as i32))??;
    (rank.number == 0 && std::env::var_os("FLEETPROF_RECORDING").is_none()).then(|| {
        "fleetprof is not profiling this job: FLEETPROF_JOB is not set; put `fleetprof record --job --` \
         before the launcher, or attach to the job later"
            .into()
    })
}

fn ask(job: &JobTicket, command: &[OsString]) -> Result<Answer> {
    let address = SocketAddr::from_abstract_name(door::name(job))?;
    let (began, mut starts) = (Instant::now(), 0);
    while let Some(patience) = PATIENCE.checked_sub(began.elapsed()) {
        let stream = match UnixListener::bind_addr(&address) {
            Ok(door) => {
                starts += 1;
                ensure!(
                    starts <= MOST_STARTS,
                    "its agent keeps exiting; try `fleetprof doctor` there"
                );
                // Connected first, so that however soon the agent gives up, it has this rank to tell.
                let stream = UnixStream::connect_addr(&address);
                host::start(door, command).context("cannot start an agent")?;
                stream
            }
            Err(error) if error.kind() == ErrorKind::AddrInUse => {
                UnixStream::connect_addr(&address)
            }
            Err(error) => return Err(error).context("cannot make a socket for its agent"),
        };
        match stream.and_then(|stream| call(stream, patience)) {
            Ok(answer) if !answer.is_empty() => return Ok(serde_json::from_slice(&answer)?),
            Err(error) if error.kind() == ErrorKind::Other => {
                bail!("cannot ask its agent: {error}")
            }
            _ => std::thread::sleep(Duration::from_millis(2)),
        }
    }
    bail!("its agent did not answer in {} s", PATIENCE.as_secs())
}
