//! Facts about other processes.

use std::fs;
use std::time::Duration;

use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::NodeTime;
use procfs::FromRead;
use procfs::process::{Process, Stat, Status, all_processes};
use rustix::time::{ClockId, clock_gettime};

/// A start time from `/proc` comes out a little differently each time.
pub const START_TIME_SLACK: Duration = Duration::from_millis(20);

/// An event on a CPU goes on sampling a process after the record of its exit, as it is torn down.
pub const LINGER: Duration = Duration::from_secs(2);

/// `None` once it has exited.
pub fn living(pid: Pid) -> Option<Stat> {
    Process::new(pid.0).ok()?.stat().ok().filter(is_alive)
}

/// Zombies too.
pub fn all() -> impl Iterator<Item = Stat> {
    all_processes().into_iter().flatten().filter_map(|process| process.ok()?.stat().ok())
}

pub fn threads_of(pid: Pid) -> impl Iterator<Item = Tid> {
    numbers_in(&format!("/proc/{}/task", pid.0)).map(Tid)
}

/// A zombie with other threads has lost only its first.
pub fn is_alive(stat: &Stat) -> bool {
    stat.state != 'Z' || stat.num_threads > 1
}

/// procfs's own reader refuses a name that the kernel has cut inside a character.
pub fn status(pid: Pid) -> Option<Status> {
    let bytes = fs::read(format!("/proc/{}/status", pid.0)).ok()?;
    Status::from_read(String::from_utf8_lossy(&bytes).as_bytes()).ok()
}

/// Of a process's or thread's numbers in each pid namespace, the one that it knows itself by.
pub fn innermost(numbers: &Option<Vec<i32>>) -> Option<u32> {
    numbers.as_ref()?.last().map(|number| *number as u32)
}

/// To a clock tick, and never later than the truth.
pub fn start_time(stat: &Stat) -> NodeTime {
    let (now, uptime) = (node_now(), Duration::try_from(clock_gettime(ClockId::Boottime)));
    let started =
        Duration::from_secs_f64(stat.starttime as f64 / procfs::ticks_per_second() as f64);
    now - uptime.unwrap_or_default().saturating_sub(started)
}

/// Whether the process that had this pid at that time still has it.
pub fn is_alive_since(pid: Pid, time: NodeTime) -> bool {
    living(pid).is_some_and(|stat| start_time(&stat) <= time)
}

/// The variables that a process was given at its `exec`.
pub struct Environment(Vec<u8>);

impl Environment {
    /// `None` if it has gone, is another user's, or is still inside `exec`.
    pub fn of(pid: Pid) -> Option<Self> {
        fs::read(format!("/proc/{}/environ", pid.0)).ok().filter(|it| !it.is_empty()).map(Self)
    }

    #[cfg(test)]
    pub fn with(variables: &str) -> Self {
        Self(variables.replace(' ', "\0").into())
    }

    pub fn text(&self, name: &str) -> Option<&str> {
        let mut variables = self.0.split(|byte| *byte == 0);
        let value = variables.find_map(|it| it.strip_prefix(name.as_bytes())?.strip_prefix(b"="));
        str::from_utf8(value?).ok()
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.text(name)?.parse().ok()
    }
}

/// The process, and then its ancestors.
pub fn lineage(pid: Pid) -> impl Iterator<Item = Pid> {
    std::iter::successors(Some(pid), |pid| Some(Pid(living(*pid)?.ppid)).filter(|it| it.0 > 0))
}

/// The entries of a `/proc` folder that are numbers.
pub fn numbers_in(folder: &str) -> impl Iterator<Item = i32> + use<> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}
