//! The processes and threads, as of the last record applied.

use std::collections::VecDeque;
use std::rc::Rc;

use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::messages::ProcessInfo;
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashMap;

use super::address_space::{AddressSpace, Place};
use super::modules::{ANONYMOUS, Modules};
use super::names::MapFolder;
use super::process::{Process, Thread};
use super::snapshot::Snapshot;
use super::upcoming::Upcoming;
use crate::markers::is_library;
use crate::perf::{Mapping, Record};
use crate::proc::{LINGER, START_TIME_SLACK};

/// How many ancestors' views of the file system are tried for a process that has gone.
pub const ANCESTORS: usize = 3;

#[derive(Default)]
pub struct Processes {
    all: FxHashMap<Pid, Process>,
    /// When each lost its last thread, in that order.
    exited: VecDeque<(NodeTime, Pid)>,
    /// Opened ahead of the records of the mappings that call for them.
    pub map_folders: FxHashMap<Pid, MapFolder>,
    /// The ends of the stretches, not yet passed, in which records were lost.
    gap_ends: VecDeque<NodeTime>,
    upcoming: Upcoming,
    /// There has been one whose mappings the agent may not read.
    pub has_met_private: bool,
    pub instrumented: Vec<Pid>,
}

impl Processes {
    pub fn get(&mut self, pid: Pid) -> &mut Process {
        self.all.entry(pid).or_insert_with(|| Process { pid, ..Process::default() })
    }

    pub fn find(&self, pid: Pid) -> Option<&Process> {
        self.all.get(&pid)
    }

    pub fn each(&mut self) -> impl Iterator<Item = &mut Process> {
        self.all.values_mut()
    }

    /// A lost record may have changed anything, at any time until its ring was emptied. So until
    /// then only what `/proc` confirms is kept, and afterwards all is read afresh.
    pub fn begin_round(&mut self, waiting: &[Record], gap_end: Option<NodeTime>) {
        self.upcoming = Upcoming::of(waiting);
        if gap_end.is_some() && self.gap_ends.is_empty() {
            self.doubt_all();
        }
        self.gap_ends.extend(gap_end);
    }

    /// Moves on to that time, and says whether records may be missing there.
    fn advance_to(&mut self, at: NodeTime) -> bool {
        while self.gap_ends.pop_front_if(|end| *end < at).is_some() {
            self.doubt_all();
        }
        !self.gap_ends.is_empty()
    }

    /// Each is read from `/proc` again when it is next met.
    pub fn doubt_all(&mut self) {
        self.each().for_each(|process| process.is_described = false);
    }

    /// The process, and then its nearest ancestors.
    pub fn relatives(&self, pid: Pid) -> Vec<Pid> {
        let line = std::iter::successors(Some(pid), |pid| self.all.get(pid)?.parent);
        line.take(1 + ANCESTORS).collect()
    }

    pub fn map(
        &mut self,
        pid: Pid,
        tid: Tid,
        mapping: &Mapping,
        at: NodeTime,
        modules: &mut Modules,
    ) {
        let mut relatives = self.relatives(pid);
        // `/proc/PID` shows no memory once the first thread has exited.
        if !self.get(pid).threads.contains_key(&Tid(pid.0)) {
            relatives[0] = Pid(tid.0);
        }
        let (module, process) = (modules.identify(&relatives, mapping, at), self.get(pid));
        Rc::make_mut(&mut process.space).map(mapping, module);
        if module == ANONYMOUS {
            let folder = self.map_folders.remove(&pid);
            self.get(pid).generated_in(folder);
        }
    }

    /// Whichever thread called `exec` becomes the only one, under the process's own ID.
    pub fn exec(&mut self, pid: Pid, name: String, at: NodeTime) {
        let is_described = !self.advance_to(at);
        let process = self.get(pid);
        let Process { parent, is_ignored, rank, .. } = *process;
        *process = Process {
            pid,
            parent,
            began: at,
            is_ignored,
            rank,
            is_described,
            is_loading: true,
            ..Process::default()
        };
        process.rename(Tid(pid.0), name);
    }

    /// This also retires an earlier process that had the pid.
    pub fn fork(&mut self, pid: Pid, tid: Tid, parent: Pid, parent_thread: Tid, at: NodeTime) {
        let lacks_records = self.advance_to(at);
        let from = self.get(parent);
        let name = from.thread_name(parent_thread).map(str::to_owned);
        if pid != parent {
            let mut child = from.child(pid, at, name.clone());
            child.is_described &= !lacks_records;
            self.all.insert(pid, child);
        }
        self.get(pid).threads.insert(tid, Thread::named(name));
    }

    /// A process outlives its first thread.
    pub fn exit(&mut self, pid: Pid, tid: Tid, at: NodeTime) {
        let process = self.get(pid);
        process.threads.remove(&tid);
        process.stack_tops.forget(tid);
        self.retire_if_empty(pid, at);
    }

    fn retire_if_empty(&mut self, pid: Pid, at: NodeTime) {
        if self.get(pid).threads.is_empty() {
            self.exited.push_back((at, pid));
        }
        while let Some((_, pid)) = self.exited.pop_front_if(|(exited, _)| *exited + LINGER < at) {
            if self.all.get(&pid).is_some_and(|process| process.threads.is_empty()) {
                self.all.remove(&pid);
            }
        }
    }

    /// Reads `/proc` for a process that records have not described, as it was `at` that time.
    pub fn describe(&mut self, pid: Pid, at: NodeTime, modules: &mut Modules) {
        let lacks_records = self.advance_to(at);
        if std::mem::replace(&mut self.get(pid).is_described, true) {
            return;
        }
        let Some(snapshot) =
            (!self.upcoming.is_replaced(pid, at)).then(|| Snapshot::of(pid)).flatten()
        else {
            if lacks_records {
                self.get(pid).space = Rc::default();
            }
            return self.retire_if_empty(pid, at);
        };
        self.has_met_private |= snapshot.is_private;
        self.instrumented
            .extend(snapshot.mappings.iter().any(|it| is_library(&it.path)).then_some(pid));

        let (mut space, mut generates_code) = (AddressSpace::default(), false);
        let before =
            Some(self.get(pid).space.clone()).filter(|space| lacks_records && !space.is_empty());
        for mapping in &snapshot.mappings {
            let module = modules.identify(&[snapshot.seen_through], mapping, at);
            // The page of old system calls is in every process, and is nobody's generated code.
            generates_code |= module == ANONYMOUS && mapping.path.as_os_str() != "[vsyscall]";
            let place = Place { module, offset: mapping.offset };
            if before.as_ref().is_none_or(|before| before.find(mapping.start) == Some(place)) {
                space.map(mapping, module);
            }
        }
        self.upcoming.remapped(pid, at).for_each(|addresses| space.unmap(addresses));
        let process = self.get(pid);
        let mut before = std::mem::take(&mut process.threads);
        for (tid, name) in snapshot.threads {
            process.threads.entry(tid).or_insert(before.remove(&tid).unwrap_or_default()).name =
                name;
        }
        (process.name, process.parent) = (Some(snapshot.name), Some(snapshot.parent));
        (process.space, process.began) = (space.into(), snapshot.began);
        process.is_kernel_thread = snapshot.is_kernel_thread;
        if generates_code {
            process.generated();
        }
    }

    /// Those of the target that are not known to have exited, each with a time at which it had its pid.
    pub fn alive(&self) -> impl Iterator<Item = (Pid, NodeTime)> {
        let alive = self.all.values().filter(|it| !it.threads.is_empty() && !it.is_stranger);
        alive.map(|process| (process.pid, process.began + START_TIME_SLACK))
    }

    pub fn list(&self) -> Vec<ProcessInfo> {
        let describe = |process: &Process| ProcessInfo {
            pid: process.pid.0,
            name: process.name.clone().unwrap_or_default(),
            threads: process.threads.len() as u32,
            rank: process.rank.map(|rank| rank.number),
        };
        let is_listed =
            |process: &&Process| !process.threads.is_empty() && !process.is_kernel_thread;
        let mut list: Vec<_> = self.all.values().filter(is_listed).map(describe).collect();
        list.sort_by_key(|process| process.pid);
        list
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn todays_mappings_name_nothing_from_before_the_end_of_a_gap_however_many_rounds_that_takes() {
        let (mut processes, mut modules) = (Processes::default(), Modules::default());
        let (pid, here) = (Pid(std::process::id() as i32), Processes::list as *const () as u64);
        // The program that this process is taken to have run before an exec whose record was lost.
        let earlier = Mapping { start: 1, end: 2, ..Snapshot::of(pid).unwrap().mappings.remove(0) };
        processes.exec(pid, "earlier".into(), NodeTime(1));
        processes.map(pid, Tid(pid.0), &earlier, NodeTime(2), &mut modules);

        let mut is_named_at = |time, gap_end: Option<i64>| {
            processes.begin_round(&[], gap_end.map(NodeTime));
            processes.describe(pid, NodeTime(time), &mut modules);
            processes.get(pid).space.find(here).is_some()
        };
        assert!(!is_named_at(10, Some(100)));
        assert!(!is_named_at(50, None));
        assert!(!is_named_at(90, Some(120)));
        assert!(is_named_at(130, None));
    }
}
