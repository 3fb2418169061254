//! Processes that are given by pid, or found by what they are.

use std::os::fd::OwnedFd;
use std::sync::Mutex;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{PidfdFlags, pidfd_open};

use super::threads::{attach, with_descendants};
use super::{Finder, Findings};
use crate::perf::Sources;
use crate::proc::{living, numbers_in, status};

/// A process usually takes its name soon after its birth, so older ones are looked at only once
/// in this many looks.
const YOUNG_FOR_LOOKS: u64 = 10;

/// Processes by pid and start time, since a pid can be used again.
#[derive(Default)]
struct Known(FxHashMap<Pid, u64>);

impl Known {
    fn add(&mut self, pids: &[Pid]) {
        self.0.extend(pids.iter().filter_map(|pid| Some((*pid, living(*pid)?.starttime))));
    }

    /// Returns whether there were any.
    fn forget_the_dead(&mut self) -> bool {
        let before = self.0.len();
        self.0.retain(|pid, started| living(*pid).is_some_and(|stat| stat.starttime == *started));
        self.0.len() < before
    }
}

/// Tells of an exit far more cheaply than `/proc` does. It came with Linux 5.3.
struct ExitAlarm(Vec<OwnedFd>);

impl ExitAlarm {
    fn on(known: &Known) -> Option<Self> {
        let open = |pid: &Pid| {
            pidfd_open(rustix::process::Pid::from_raw(pid.0)?, PidfdFlags::empty()).ok()
        };
        known.0.keys().map(open).collect::<Option<_>>().map(Self)
    }

    fn is_silent(&self) -> bool {
        let mut polled = Vec::from_iter(self.0.iter().map(|fd| PollFd::new(fd, PollFlags::IN)));
        poll(&mut polled, Some(&Timespec::default())) == Ok(0)
    }
}

pub struct ByPid {
    /// Until the first look.
    asked: Vec<Pid>,
    running: Known,
    alarm: Option<ExitAlarm>,
    follow_children: bool,
}

impl ByPid {
    pub fn new(pids: &[i32], follow_children: bool) -> Self {
        Self {
            asked: pids.iter().copied().map(Pid).collect(),
            running: Known::default(),
            alarm: None,
            follow_children,
        }
    }
}

impl Finder for ByPid {
    fn look(&mut self, sources: &Mutex<Sources>, findings: &mut Findings) -> Result<(), Problem> {
        if !self.asked.is_empty() {
            let mut pids = std::mem::take(&mut self.asked);
            pids.sort_unstable();
            pids.dedup();
            let mut faults = Vec::new();
            pids.retain(|pid| check_is_process(*pid).map_err(|fault| faults.push(fault)).is_ok());
            if pids.is_empty() {
                return Err(Problem::usage(faults.join("; ")));
            }
            findings.warnings.extend(faults);
            let attached = attach(&pids, self.follow_children, sources, findings)?;
            pids.retain(|pid| attached.contains(pid));
            self.running.add(&pids);
        }
        if !self.alarm.as_ref().is_some_and(ExitAlarm::is_silent) {
            // In this order, so that no alarm stays on a pid that has been used again.
            self.alarm = ExitAlarm::on(&self.running);
            if self.running.forget_the_dead() {
                self.alarm = None;
            }
        }
        findings.is_over = self.running.0.is_empty();
        Ok(())
    }

    fn running(&self) -> Vec<Pid> {
        if self.follow_children { with_descendants(&self.asked) } else { self.asked.clone() }
    }

    fn absence(&self) -> String {
        "the process exited as it was being attached to".into()
    }
}

fn check_is_process(pid: Pid) -> Result<(), String> {
    match living(pid).and_then(|_| status(pid)).map(|status| status.tgid) {
        None => {
            Err(format!("there is no process {}; look it up with ps, or use --process NAME", pid.0))
        }
        Some(owner) if owner != pid.0 => {
            Err(format!("{} is a thread of process {owner}; give --pid {owner}", pid.0))
        }
        Some(_) => Ok(()),
    }
}

pub trait Criterion: Send {
    fn matches(&self, pid: Pid) -> bool;

    /// See [`Finder::absence`].
    fn absence(&self) -> String;
}

pub struct ByMatch<C> {
    criterion: C,
    follow_children: bool,
    attached: Known,
    /// Matches that need no more thought: they have events one way or another, or were refused.
    handled: Known,
    /// The look at which each process was first seen.
    seen: FxHashMap<Pid, u64>,
    looks: u64,
    has_matched: bool,
}

impl<C> ByMatch<C> {
    pub fn new(criterion: C, follow_children: bool) -> Self {
        Self {
            criterion,
            follow_children,
            attached: Known::default(),
            handled: Known::default(),
            seen: FxHashMap::default(),
            looks: 0,
            has_matched: false,
        }
    }

    fn has_inherited_events(&self, pid: Pid) -> bool {
        // A setuid program, such as sudo, drops them.
        let user = |pid| status(pid).map(|status| status.euid);
        let parent =
            |pid: &Pid| Some(Pid(living(*pid)?.ppid)).filter(|parent| user(*parent) == user(*pid));
        let mut line = std::iter::successors(Some(pid), parent);
        self.follow_children && line.any(|pid| self.attached.0.contains_key(&pid))
    }
}

impl<C: Criterion> Finder for ByMatch<C> {
    fn look(&mut self, sources: &Mutex<Sources>, findings: &mut Findings) -> Result<(), Problem> {
        let (look, me) = (self.looks, std::process::id() as i32);
        self.looks += 1;
        let since = |pid: Pid| (pid, self.seen.get(&pid).copied().unwrap_or(look));
        self.seen = numbers_in("/proc").filter(|pid| *pid != me).map(Pid).map(since).collect();
        let is_thorough = look.is_multiple_of(YOUNG_FOR_LOOKS);
        if is_thorough {
            self.handled.forget_the_dead();
            if self.attached.forget_the_dead() {
                lock(sources).close_finished();
            }
        }
        let is_due = |first: u64| is_thorough || (first > 0 && look - first < YOUNG_FOR_LOOKS);
        let due = self.seen.iter().filter(|(_, first)| is_due(**first)).map(|(pid, _)| *pid);
        let mut matches: Vec<_> = due
            .filter(|pid| !self.handled.0.contains_key(pid) && self.criterion.matches(*pid))
            .collect();
        self.handled.add(&matches);
        matches.retain(|pid| self.handled.0.contains_key(pid) && !self.has_inherited_events(*pid));
        if !matches.is_empty() {
            self.attached.add(&attach(&matches, self.follow_children, sources, findings)?);
        }
        self.has_matched |= findings.has_matched;
        findings.is_vacant =
            self.has_matched && self.handled.0.keys().all(|it| living(*it).is_none());
        Ok(())
    }

    fn running(&self) -> Vec<Pid> {
        let named =
            Vec::from_iter(numbers_in("/proc").map(Pid).filter(|pid| self.criterion.matches(*pid)));
        if self.follow_children { with_descendants(&named) } else { named }
    }

    fn absence(&self) -> String {
        self.criterion.absence()
    }
}
