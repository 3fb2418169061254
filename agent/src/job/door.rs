//! The socket between a host's ranks and their agent.
//!
//! Its name is abstract, so binding it elects one rank, no file system is shared with other hosts,
//! and it goes with the agent however that ends.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::digest::Digest;
use fleetprof_shared::names::host_name;
use fleetprof_shared::placement::JobTicket;
use fleetprof_shared::plan::OsText;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::sockopt::socket_peercred;
use rustix::process::geteuid;
use serde::{Deserialize, Serialize};

#[derive(Serialize, Deserialize)]
pub enum Answer {
    /// With variables for the program.
    Go(Vec<(OsText, OsText)>),
    /// `None` if another rank of this host has been given the reason to print.
    Refused(Option<String>),
}

/// Ranks share an agent if it can see them all, and Slurm would not end it before any of them.
pub fn name(job: &JobTicket) -> String {
    let namespaces =
        ["pid", "user"].map(|it| std::fs::read_link(format!("/proc/self/ns/{it}")).ok());
    let step = std::env::var_os("SLURM_STEP_ID").filter(|_| !job.takes_step);
    let step = (std::env::var_os("SLURM_JOB_ID"), step);
    let place = format!("{:?}", (geteuid().as_raw(), host_name(), namespaces, step));
    let place = &Digest::of(place.as_bytes()).to_string()[..16];
    format!("fleetprof/{}/{place}", job.recording)
}

/// The peer's pid, if it is this user's. Anyone may bind or call such a name.
pub fn own_peer(stream: &UnixStream) -> Option<Pid> {
    let peer = socket_peercred(stream).ok().filter(|peer| peer.uid == geteuid())?;
    Some(Pid(peer.pid.as_raw_nonzero().get()))
}

/// Returns all that the agent says, which is nothing if it leaves first.
pub fn call(mut stream: UnixStream, patience: Duration) -> io::Result<Vec<u8>> {
    own_peer(&stream).ok_or_else(|| io::Error::other("another user holds its socket"))?;
    stream.set_read_timeout(Some(patience))?;
    let mut answer = Vec::new();
    stream.read_to_end(&mut answer).map(|_| answer)
}

pub struct Caller {
    pub pid: Pid,
    stream: UnixStream,
}

impl Caller {
    /// One that has gone needs no answer.
    pub fn answer(mut self, answer: &Answer) {
        let _ = serde_json::to_vec(answer).map(|bytes| self.stream.write_all(&bytes));
    }
}

pub struct Door {
    listener: UnixListener,
    /// Of the rank that started the agent. `--count-calls` looks for functions in it.
    pub first_command: Vec<OsString>,
    /// For the result, about how the agent came to be here.
    pub warning: Option<String>,
    /// Keeps the agent here while the host has no rank.
    pub awaits_more_steps: AtomicBool,
}

impl Door {
    pub fn new(
        listener: UnixListener,
        first_command: Vec<OsString>,
        warning: Option<String>,
    ) -> io::Result<Self> {
        listener.set_nonblocking(true)?;
        Ok(Self { listener, first_command, warning, awaits_more_steps: false.into() })
    }

    /// Waits for the first, and returns all that are there.
    pub fn callers(&self, patience: Duration) -> Vec<Caller> {
        let mut watched = [PollFd::new(&self.listener, PollFlags::IN)];
        let _ = poll(&mut watched, Timespec::try_from(patience).ok().as_ref());
        let streams = self.listener.incoming().map_while(Result::ok);
        streams.filter_map(|stream| Some(Caller { pid: own_peer(&stream)?, stream })).collect()
    }

    /// Answers all that are waiting. One warning is enough for a host.
    pub fn turn_away(&self, reason: String) {
        let mut reason = Some(reason);
        let rounds = std::iter::repeat_with(|| self.callers(Duration::from_millis(20)));
        for rank in rounds.take_while(|callers| !callers.is_empty()).flatten() {
            rank.answer(&Answer::Refused(reason.take()));
        }
    }
}
