//! Ends a launched command and everything that it started.
//!
//! A process group will not do: on this machine the command shares the terminal's group, and
//! elsewhere its children may have left their own.

use std::time::{Duration, Instant};

use fleetprof_shared::batch::Pid;
use fleetprof_shared::time::NodeTime;
use procfs::process::Stat;
use rustc_hash::FxHashMap;
use rustix::process::{Signal, kill_process};

use crate::proc::{self, is_alive, living, start_time};

/// The time between SIGTERM and SIGKILL.
const GRACE: Duration = Duration::from_secs(2);

/// Processes by pid and start time, so that a reused pid is never signalled.
#[derive(Clone, Debug)]
pub struct Family(FxHashMap<i32, u64>);

impl Family {
    /// Each pid comes with a time at which it was certainly one of the family.
    pub fn of(known: impl Iterator<Item = (Pid, NodeTime)>) -> Self {
        let still = |(pid, at)| living(pid).filter(|stat| start_time(stat) <= at);
        Self(known.filter_map(still).map(|stat| (stat.pid, stat.starttime)).collect())
    }

    pub fn end(mut self) {
        self.signal(Signal::TERM);
        let deadline = Instant::now() + GRACE;
        while Instant::now() < deadline && self.refresh() {
            std::thread::sleep(Duration::from_millis(20));
        }
        self.signal(Signal::KILL);
    }

    fn signal(&mut self, signal: Signal) {
        self.refresh();
        // Parents first, or a script would see its child die and go on to its next line.
        let mut oldest_first: Vec<_> =
            self.0.iter().map(|(pid, started)| (*started, *pid)).collect();
        oldest_first.sort_unstable();
        for pid in
            oldest_first.into_iter().filter_map(|(_, pid)| rustix::process::Pid::from_raw(pid))
        {
            // One that has just exited needs no signal.
            let _ = kill_process(pid, signal);
        }
    }

    /// Drops the dead and adopts new children. Returns whether any are left.
    fn refresh(&mut self) -> bool {
        if self.0.is_empty() {
            return false;
        }
        let alive: Vec<Stat> = proc::all().filter(is_alive).collect();
        let known = alive.iter().filter(|stat| self.0.get(&stat.pid) == Some(&stat.starttime));
        self.0 = known.map(|stat| (stat.pid, stat.starttime)).collect();
        loop {
            let before = self.0.len();
            for stat in &alive {
                if self.0.contains_key(&stat.ppid) {
                    self.0.insert(stat.pid, stat.starttime);
                }
            }
            if self.0.len() == before {
                return before > 0;
            }
        }
    }
}
