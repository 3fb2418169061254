//! From ordered records to interned stacks: address spaces over time, files, names and unwinding.

mod address_space;
mod files;
mod intern;
mod modules;
mod names;
mod process;
mod processes;
mod range_map;
mod scout;
mod slots;
mod snapshot;
mod unwind;
mod upcoming;
mod waits;
mod whereabouts;

use std::time::Duration;

use fleetprof_shared::batch::{
    Account, Batch, Markers, Pid, STACK_SIZES, Sample, StackStatus, Tid,
};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::collection::CPU_CLOCK;
use fleetprof_shared::messages::ProcessInfo;
use fleetprof_shared::plan::StackMode;
use fleetprof_shared::time::NodeTime;

pub use files::{mapped_files, open_as_seen_by, open_regular_file, separate_debug_file};
pub use scout::{Catch, Scout};
pub use waits::{Root, Stack};

use crate::markers::Programs;
use crate::perf::{Change, Marker, Record, StackSample};
use crate::target::{Containers, Residence};
use files::NamedFile;
use intern::Interner;
use modules::Modules;
use names::Notes;
use process::Process;
use processes::Processes;
use unwind::{Unwinder, Walk};
use whereabouts::Arrivals;

/// The registers and call chain share a record's 64 KiB with the stack.
const RECORD_OVERHEAD: u64 = 1 << 10;

/// How often files that no process maps are looked for.
const SWEEP_EVERY: Duration = Duration::from_secs(5);

const FOREIGN: &str = "processes outside the agent's pid namespace have pid 0 and no names; run the \
                       agent in the host's (`docker run --pid host`)";
const PRIVATE: &str = "other users' processes have no names, because the agent may not read their \
                       mappings; run it as root, or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH";

pub struct Scope {
    /// The name of each event, by its place.
    pub events: Vec<String>,
    pub stacks: StackMode,
    pub origin: Origin,
    pub children: Children,
    pub is_made_of_ranks: bool,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Children {
    Followed,
    /// They have no events, so of each there is only the record of its birth.
    Unseen,
    /// They are unwanted, but an old kernel samples them all the same.
    Ignored,
}

pub enum Origin {
    Launched(Pid),
    /// Each rank is announced as it comes.
    Job,
    /// With events on threads, which can overlap.
    Threads,
    Cpus {
        container: Option<String>,
    },
}

pub struct StackBuilder {
    scope: Scope,
    /// Until its `exec`, a launched process or a rank is still running our own code.
    launching: Vec<Pid>,
    arrivals: Arrivals,
    processes: Processes,
    pub programs: Programs,
    containers: Containers,
    modules: Modules,
    unwinder: Unwinder,
    interner: Interner,
    round: u64,
    applied_until: NodeTime,
    swept_at: NodeTime,
    has_met_foreign: bool,
    notes: Notes,
    /// For the next batch.
    account: Account,
    /// The kernel counts the time of a thread that has two events twice, too.
    duplicate_ns: u64,
}

impl StackBuilder {
    pub fn new(scope: Scope) -> Self {
        let nowhere = || Containers::Fixed(Residence::default());
        let (launching, containers) = match &scope.origin {
            Origin::Launched(pid) => (vec![*pid], nowhere()),
            Origin::Job => (Vec::new(), nowhere()),
            Origin::Cpus { container: Some(name) } => {
                let residence = Residence { container: Some(name.as_str().into()), pod: None };
                (Vec::new(), Containers::Fixed(residence))
            }
            _ => (Vec::new(), Containers::ByProcess(Default::default())),
        };
        Self {
            launching,
            arrivals: Arrivals::default(),
            containers,
            processes: Processes::default(),
            programs: Programs::default(),
            modules: Modules::default(),
            unwinder: Unwinder::new(scope.stacks),
            interner: Interner::default(),
            round: 0,
            applied_until: node_now(),
            swept_at: node_now(),
            has_met_foreign: false,
            notes: Notes::default(),
            account: Account::default(),
            duplicate_ns: 0,
            scope,
        }
    }

    pub fn begin_round(
        &mut self,
        waiting: &[Record],
        catches: Vec<Catch>,
        gap_end: Option<NodeTime>,
    ) {
        self.round += 1;
        for catch in catches {
            match catch {
                Catch::File(identity, key, file) => self.modules.adopt(identity, key, file),
                Catch::MapFolder(pid, folder) => {
                    drop(self.processes.map_folders.insert(pid, folder))
                }
            }
        }
        self.processes.begin_round(waiting, gap_end);
        if node_now().since(self.swept_at) >= SWEEP_EVERY {
            self.swept_at = node_now();
            self.modules.sweep(self.processes.each().flat_map(|process| process.space.modules()));
        }
    }

    /// Takes in a process that was running before its events were opened.
    pub fn adopt(&mut self, pid: Pid) {
        let process = self.processes.get(pid);
        (process.is_described, process.is_ignored) = (false, false);
        self.processes.describe(pid, self.applied_until, &mut self.modules);
        let since = self.processes.get(pid).began.max(self.applied_until);
        self.read_rank(pid, since);
    }

    /// Records must come in order of time. `running` is for a sample's column of that name.
    pub fn apply(&mut self, Record { time, pid, tid, change }: Record, running: u16) {
        self.applied_until = time;
        match change {
            Change::Sampled(sample) if pid.0 <= 0 => {
                self.has_met_foreign |= pid.0 == 0 && !sample.user_chain.is_empty();
                self.add_sample(time, pid, tid, &sample, running);
            }
            Change::Marked(Marker::Reopened) => self.processes.doubt_all(),
            Change::Marked(Marker::Crossed(gate)) => self.programs.cross(gate),
            Change::Marked(Marker::ForResumedOnly(is_so)) => {
                self.programs.is_for_resumed_only = is_so
            }
            Change::Marked(Marker::Arrived(pid, rank)) => self.arrive(pid, rank, time),
            Change::Scheduled(_) | Change::Marked(_) => {}
            // All that is outside the agent's pid namespace has pid 0, and is not one process.
            _ if pid.0 <= 0 => {}
            Change::Forked { parent, .. }
                if parent != pid && self.scope.children == Children::Unseen => {}
            Change::Sampled(_) if self.launching.contains(&pid) => {}
            Change::Sampled(sample) => {
                if self.processes.find(pid).is_none() {
                    self.processes.get(pid).is_stranger = true;
                }
                self.processes.describe(pid, time, &mut self.modules);
                self.add_sample(time, pid, tid, &sample, running);
            }
            Change::Mapped(mapping) => {
                self.processes.map(pid, tid, &mapping, time, &mut self.modules)
            }
            Change::Executed(name) => {
                self.launching.retain(|launched| *launched != pid);
                collect_late_names(self.processes.get(pid), self.round, &mut self.notes);
                self.processes.exec(pid, name, time);
                self.programs.exec(pid);
                self.read_rank(pid, time);
            }
            Change::Renamed(name) => self.processes.get(pid).rename(tid, name),
            Change::Forked { parent, parent_thread } => {
                self.processes.describe(parent, time, &mut self.modules);
                self.processes.fork(pid, tid, parent, parent_thread, time);
                self.processes.get(pid).is_ignored |=
                    pid != parent && self.scope.children == Children::Ignored;
                if pid != parent {
                    self.programs.fork(pid, parent);
                }
            }
            Change::Exited => {
                self.account.exits += 1;
                self.launching.retain(|launched| launched.0 != tid.0);
                collect_late_names(self.processes.get(pid), self.round, &mut self.notes);
                self.processes.exit(pid, tid, time);
                self.programs.exit_thread(pid, tid);
                if self.processes.find(pid).is_none_or(|process| process.threads.is_empty()) {
                    self.programs.exit(pid);
                }
            }
        }
    }

    fn add_sample(
        &mut self,
        time: NodeTime,
        pid: Pid,
        tid: Tid,
        sample: &StackSample,
        running: u16,
    ) {
        let process = self.processes.get(pid);
        if process.is_ignored {
            return;
        }
        let name = &self.scope.events[sample.event as usize];
        if matches!(self.scope.origin, Origin::Threads)
            && process.threads.entry(tid).or_default().is_duplicate(sample)
        {
            self.duplicate_ns += if name == CPU_CLOCK { sample.weight } else { 0 };
            return;
        }
        let Some(tag) = self.programs.admit(pid, tid) else { return };
        let (event, status) =
            (self.interner.event(sample.event, name), self.unwind(pid, tid, sample));
        let sample = Sample {
            time,
            cpu: sample.cpu,
            thread: self.intern_thread(pid, tid),
            event,
            weight: sample.weight,
            stack: self.interner.stack(&self.unwinder.places, status, &mut self.modules),
            running,
        };
        self.interner.add_sample(sample, tag);
    }

    fn intern_thread(&mut self, pid: Pid, tid: Tid) -> u32 {
        self.locate(pid);
        let name = self.programs.thread_name(pid, tid);
        self.interner.thread(tid, name, self.processes.get(pid))
    }

    /// Leaves the frames with the unwinder.
    fn unwind(&mut self, pid: Pid, tid: Tid, sample: &StackSample) -> StackStatus {
        let process = self.processes.get(pid);
        if process.own_code.is_some() || process.inherited_code.is_some() {
            process.generated().borrow_mut().refresh(self.round, &mut self.notes);
        }
        let (modules, notes) = (&mut self.modules, &mut self.notes);
        let status = self.unwinder.unwind(Walk { sample, tid, process, modules, notes });
        if let Some(registers) =
            sample.registers.filter(|_| status == StackStatus::Truncated && sample.stack_is_cut)
            && let Some(depth) = process.stack_tops.depth(pid, tid, registers.stack_pointer())
            && let Some(size) =
                STACK_SIZES.iter().position(|size| depth + RECORD_OVERHEAD <= (*size).into())
        {
            self.account.cured_by_size[size] += 1;
        }
        status
    }

    /// Looks at the perf maps once more, since some may have been written only now.
    pub fn finish(&mut self) {
        self.round += 1;
        self.programs.finish();
        self.processes
            .each()
            .for_each(|process| collect_late_names(process, self.round, &mut self.notes));
    }

    /// The samples and dictionary entries since the last batch. Adds to its account.
    pub fn take_batch(&mut self, account: &mut Account) -> Batch {
        account.absorb(std::mem::take(&mut self.account));
        for (_, counted) in account.counted_cpu.iter_mut().rev() {
            let excess = self.duplicate_ns.min(*counted);
            (*counted, self.duplicate_ns) = (*counted - excess, self.duplicate_ns - excess);
        }
        let Notes { late_names, mut warnings } = std::mem::take(&mut self.notes);
        warnings.extend(self.has_met_foreign.then(|| FOREIGN.to_owned()));
        warnings.extend(self.processes.has_met_private.then(|| PRIVATE.to_owned()));
        warnings.extend(self.programs.warning());
        account.warnings.extend(warnings);
        let mut batch = self.interner.take_batch();
        let tags = std::mem::take(&mut batch.markers.tags);
        let markers = Markers { tags, ..self.programs.take_batch() };
        Batch { late_names, markers, arrivals: std::mem::take(&mut self.arrivals.untold), ..batch }
    }

    /// Processes that `/proc` has shown to have the ITT library, since the last call.
    pub fn take_instrumented(&mut self) -> Vec<Pid> {
        std::mem::take(&mut self.processes.instrumented)
    }

    /// The files that batches have named since the last call.
    pub fn take_named_files(&mut self) -> Vec<NamedFile> {
        self.modules.take_named_files()
    }

    pub fn waiting_samples(&self) -> usize {
        self.interner.waiting_samples()
    }

    pub fn dictionary_entries(&self) -> usize {
        self.interner.entries()
    }

    /// Call straight after [`Self::take_batch`].
    pub fn start_segment(&mut self) {
        self.interner = Interner::default();
        self.modules.start_segment();
        self.arrivals.tell_again();
    }

    pub fn alive(&self) -> impl Iterator<Item = (Pid, NodeTime)> {
        self.processes.alive()
    }

    pub fn live_processes(&self) -> Vec<ProcessInfo> {
        self.processes.list()
    }
}

fn collect_late_names(process: &mut Process, round: u64, notes: &mut Notes) {
    if let Some(code) = process.own_code.as_ref().filter(|code| code.borrow().awaits_names()) {
        code.borrow_mut().refresh(round, notes);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_exec_that_a_cpu_without_events_hid_is_found_once_it_has_them() {
        let mut stacks = StackBuilder::new(Scope {
            events: Vec::new(),
            stacks: StackMode::default(),
            origin: Origin::Cpus { container: None },
            children: Children::Followed,
            is_made_of_ranks: false,
        });
        let pid = Pid(std::process::id() as i32);
        let record = |change| Record { time: node_now(), pid, tid: Tid(pid.0), change };
        let name_when_next_met = |stacks: &mut StackBuilder| {
            stacks.apply(record(Change::Forked { parent: pid, parent_thread: Tid(pid.0) }), 0);
            stacks.live_processes().remove(0).name
        };
        stacks.adopt(pid);
        stacks.apply(record(Change::Executed("taskset".into())), 0);
        assert_eq!(name_when_next_met(&mut stacks), "taskset");

        stacks.apply(Record::marker(node_now(), Marker::Reopened), 0);
        let real_name = std::fs::read_to_string("/proc/self/comm").unwrap();
        assert_eq!(name_when_next_met(&mut stacks), real_name.trim_end());
    }
}
