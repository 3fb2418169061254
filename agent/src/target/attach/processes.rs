//! Attaches to processes that are given by pid, or that match a filter.

use std::os::fd::OwnedFd;
use std::sync::Mutex;

use fleetprof_core::batch::Pid;
use fleetprof_core::problem::Problem;
use fleetprof_core::sync::lock;
use itertools::Itertools;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid as RawPid, PidfdFlags, pidfd_open};

use super::pids::{all_pids, is_agent, with_descendants};
use super::threads::attach;
use super::{ScanReport, TargetFinder};
use crate::host::proc::{live_stat, status};
use crate::perf::OpenEvents;

/// A process usually takes its name soon after it starts, so only a full scan checks old ones.
const SCANS_PER_FULL_SCAN: u64 = 10;

/// Processes by pid and start time, since a pid can be reused.
#[derive(Default)]
struct ProcessSet(FxHashMap<Pid, u64>);

impl ProcessSet {
    fn add(&mut self, pids: &[Pid]) {
        self.0.extend(pids.iter().filter_map(|pid| Some((*pid, live_stat(*pid)?.starttime))));
    }

    /// Pidfds detect exits far more cheaply than `/proc` does. They need Linux 5.3.
    fn open_pidfds(&self) -> Option<Vec<OwnedFd>> {
        let open = |pid: &Pid| pidfd_open(RawPid::from_raw(pid.0)?, PidfdFlags::empty()).ok();
        self.0.keys().map(open).collect()
    }

    /// Returns whether any process had exited.
    fn remove_exited(&mut self) -> bool {
        let before = self.0.len();
        self.0.retain(|pid, started| live_stat(*pid).map(|stat| stat.starttime) == Some(*started));
        self.0.len() < before
    }
}

/// `--pid`.
#[derive(Default)]
pub struct ByPid {
    /// The requested pids, until the first scan takes them.
    asked: Vec<Pid>,
    running: ProcessSet,
    pidfds: Option<Vec<OwnedFd>>,
    follow_children: bool,
}

impl ByPid {
    pub fn new(pids: &[i32], follow_children: bool) -> Self {
        Self { asked: pids.iter().copied().map(Pid).collect(), follow_children, ..Self::default() }
    }
}

impl TargetFinder for ByPid {
    fn scan(&mut self, events: &Mutex<OpenEvents>, report: &mut ScanReport) -> Result<(), Problem> {
        if !self.asked.is_empty() {
            let asked = self.asked.drain(..).sorted().dedup();
            let (mut pids, faults): (Vec<_>, Vec<_>) =
                asked.map(check_is_process).partition_result();
            if pids.is_empty() {
                return Err(Problem::usage(faults.join("; ")));
            }
            report.warnings.extend(faults);
            let attached = attach(&pids, self.follow_children, events, report)?;
            pids.retain(|pid| attached.contains(pid));
            self.running.add(&pids);
        }
        if !self.pidfds.as_deref().is_some_and(are_all_alive) {
            // Open before checking start times, so that no pidfd stays on a reused pid.
            self.pidfds = self.running.open_pidfds();
            if self.running.remove_exited() {
                self.pidfds = None;
            }
        }
        report.is_over = self.running.0.is_empty();
        Ok(())
    }

    fn running_pids(&self) -> Vec<Pid> {
        with_descendants(&self.asked, self.follow_children)
    }

    fn explain_no_match(&self) -> String {
        "the process exited as it was being attached to".into()
    }
}

fn are_all_alive(pidfds: &[OwnedFd]) -> bool {
    let mut polled = pidfds.iter().map(|fd| PollFd::new(fd, PollFlags::IN)).collect_vec();
    poll(&mut polled, Some(&Timespec::default())) == Ok(0)
}

pub fn check_is_process(pid @ Pid(id): Pid) -> Result<Pid, String> {
    match live_stat(pid).and_then(|_| status(pid)).map(|status| status.tgid) {
        None => Err(format!("there is no process {id}; look it up with ps, or use --process NAME")),
        Some(owner) if owner == id => Ok(pid),
        Some(owner) => Err(format!("{id} is a thread of process {owner}; give --pid {owner}")),
    }
}

pub trait ProcessFilter: Send {
    fn matches(&self, pid: Pid) -> bool;

    /// See [`TargetFinder::explain_no_match`].
    fn explain_no_match(&self) -> String;

    /// A warning for the first scan, if only some of the requested processes exist.
    fn explain_partial_match(&self) -> Option<String> {
        None
    }
}

/// Attaches to every process that a filter matches, now or later.
pub struct ByMatch<F> {
    filter: F,
    follow_children: bool,
    attached: ProcessSet,
    /// Matches that need no more work: they have or inherited events, or were denied.
    handled: ProcessSet,
    /// The number of the scan that first saw each process.
    first_seen: FxHashMap<Pid, u64>,
    scan_count: u64,
    has_matched: bool,
}

impl<F> ByMatch<F> {
    pub fn new(filter: F, follow_children: bool) -> Self {
        let (attached, handled, first_seen, scan_count, has_matched) = Default::default();
        Self { filter, follow_children, attached, handled, first_seen, scan_count, has_matched }
    }

    fn has_inherited_events(&self, pid: Pid) -> bool {
        // A setuid program, such as sudo, drops the events that it inherited.
        let user = |pid| status(pid).map(|status| status.euid);
        let parent = |pid: &Pid| {
            Some(Pid(live_stat(*pid)?.ppid)).filter(|parent| user(*parent) == user(*pid))
        };
        let mut ancestry = std::iter::successors(Some(pid), parent);
        self.follow_children && ancestry.any(|pid| self.attached.0.contains_key(&pid))
    }
}

impl<F: ProcessFilter> TargetFinder for ByMatch<F> {
    fn scan(&mut self, events: &Mutex<OpenEvents>, report: &mut ScanReport) -> Result<(), Problem> {
        let scan = self.scan_count;
        self.scan_count += 1;
        let since = |pid: Pid| (pid, self.first_seen.get(&pid).copied().unwrap_or(scan));
        self.first_seen = all_pids().filter(|pid| !is_agent(*pid)).map(since).collect();
        let is_full_scan = scan.is_multiple_of(SCANS_PER_FULL_SCAN);
        if is_full_scan {
            self.handled.remove_exited();
            if self.attached.remove_exited() {
                lock(events).close_finished();
            }
        }
        let is_due = |first: u64| is_full_scan || (first > 0 && scan - first < SCANS_PER_FULL_SCAN);
        let due = self.first_seen.iter().filter(|(_, first)| is_due(**first)).map(|(pid, _)| *pid);
        let new = due.filter(|pid| !self.handled.0.contains_key(pid));
        let mut matches = Vec::from_iter(new.filter(|pid| self.filter.matches(*pid)));
        self.handled.add(&matches);
        matches.retain(|pid| self.handled.0.contains_key(pid) && !self.has_inherited_events(*pid));
        if !matches.is_empty() {
            self.attached.add(&attach(&matches, self.follow_children, events, report)?);
        }
        if scan == 0 && report.has_matched {
            report.warnings.extend(self.filter.explain_partial_match());
        }
        self.has_matched |= report.has_matched;
        report.is_vacant =
            self.has_matched && self.handled.0.keys().all(|pid| live_stat(*pid).is_none());
        Ok(())
    }

    fn running_pids(&self) -> Vec<Pid> {
        let matches = Vec::from_iter(all_pids().filter(|pid| self.filter.matches(*pid)));
        with_descendants(&matches, self.follow_children)
    }

    fn explain_no_match(&self) -> String {
        self.filter.explain_no_match()
    }
}
