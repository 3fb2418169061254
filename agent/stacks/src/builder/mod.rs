//! Applies records in time order, and collects the resulting samples into batches.

mod loops;
mod samples;
mod unsampled;
mod waits;

use std::iter::successors;
use std::mem::take;
use std::rc::Rc;
use std::time::Duration;

use fleetprof_core::batch::{Batch, BatchStats, Markers, Pid, Tid};
use fleetprof_core::plan::StackMode;
use fleetprof_core::time::NodeTime;
use fleetprof_core::timeline::SamplingState;
use itertools::Itertools;

use super::host::{Host, Prefetched, ReferencedFile};
use super::intern::Interner;
use super::itt::IttHooks;
use super::jit::SymbolNotes;
use super::modules::{Modules, SWEEP_INTERVAL};
use super::process::{Presence, Process, Processes, Ranks, START_TIME_SLACK};
use super::records::{Mapping, Record, RecordKind, StackSample, Synthetic};
use super::runtime::{RUNTIMES, Runtimes};
use super::scope::{ChildPolicy, StackScope, TargetOrigin};
use super::unwind::Unwinder;

pub use unsampled::UnsampledTime;
pub use waits::{SampledStack, StackRoot, UnwoundStack};

/// Bounds a walk up the process tree, since a reused pid can make a process its own ancestor.
const MAX_DEPTH: usize = 64;

const FOREIGN_PID_WARNING: &str = "processes outside the agent's pid namespace have pid 0 and no \
    names; run the agent in the host's (`docker run --pid host`)";
const PRIVATE_MAPS_WARNING: &str = "other users' processes have no names, because the agent may not \
    read their mappings; run it as root, or with CAP_SYS_PTRACE and CAP_DAC_READ_SEARCH";

/// A sample without its stack, before interning.
#[derive(Clone, Copy)]
pub struct SampleInfo {
    pub time: NodeTime,
    pub pid: Pid,
    pub tid: Tid,
    pub cpu: u16,
    /// An index into [`StackScope::events`].
    pub event: u32,
    pub weight: u64,
    /// How many of the target's threads were on CPUs, or zero if that is unknown.
    pub running: u16,
}

/// A running process, as `status` lists it.
pub struct ProcessSummary {
    pub pid: Pid,
    pub name: String,
    pub threads: u32,
    pub rank: Option<u32>,
}

/// Turns one recording's records into batches.
///
/// For each round, call [`Self::begin_round`] and then [`Self::apply`] for each record. Call
/// [`Self::take_batch`] whenever a batch is due, and [`Self::finish`] before the last one.
pub struct StackBuilder<I> {
    scope: StackScope,
    host: Rc<dyn Host>,
    address_mask: u64,
    pub itt: I,
    /// Launched processes and ranks that have yet to `exec`, and so still run fleetprof's code.
    launching: Vec<Pid>,
    ranks: Ranks,
    presence: Presence,
    processes: Processes,
    modules: Modules,
    runtimes: Runtimes,
    unwinder: Unwinder,
    interner: Interner,
    segment: u32,
    round: u64,
    applied_until: NodeTime,
    swept_at: NodeTime,
    has_seen_foreign: bool,
    pending: Pending,
}

/// What has accumulated for the caller to take.
#[derive(Default)]
struct Pending {
    notes: SymbolNotes,
    stats: BatchStats,
    allowed_cpus: Option<u32>,
    instrumented: Vec<Pid>,
    unfollowed_rows: usize,
}

impl<I: IttHooks> StackBuilder<I> {
    pub fn new(scope: StackScope, host: Rc<dyn Host>, itt: I) -> Self {
        let now = host.now();
        let launching =
            if let TargetOrigin::Launched(pid) = scope.origin { vec![pid] } else { vec![] };
        Self {
            address_mask: host.address_mask(),
            launching,
            ranks: Ranks::new(scope.is_made_of_ranks),
            presence: Presence::since(now),
            processes: Processes::default(),
            modules: Modules::new(host.clone()),
            runtimes: Runtimes::new(
                if scope.stacks == StackMode::Dwarf { RUNTIMES } else { &[] },
                Duration::from_nanos(scope.clock.map_or(0, |(_, period_ns)| period_ns)),
            ),
            unwinder: Unwinder::new(scope.stacks),
            interner: Interner::default(),
            segment: 0,
            round: 0,
            applied_until: now,
            swept_at: now,
            has_seen_foreign: false,
            pending: Pending::default(),
            scope,
            host,
            itt,
        }
    }

    /// `upcoming` has the records that have arrived but are not yet applied. If sideband records
    /// were lost, `gap_end` is when the loss ended.
    pub fn begin_round(
        &mut self,
        upcoming: &[Record],
        prefetched: Vec<Prefetched>,
        gap_end: Option<NodeTime>,
    ) {
        self.round += 1;
        for item in prefetched {
            match item {
                Prefetched::File(id, key, file) => self.modules.add_loaded(id, key, file),
                Prefetched::PerfMap(pid, map) => _ = self.processes.perf_maps.insert(pid, map),
                Prefetched::JitDump(pid, dump) => _ = self.processes.jit_dumps.insert(pid, dump),
            }
        }
        self.processes.begin_round(upcoming, gap_end);
        if self.host.now().since(self.swept_at) >= SWEEP_INTERVAL {
            self.swept_at = self.host.now();
            self.modules.sweep(self.processes.iter().flat_map(|process| process.space.modules()));
            let is_alive = |pid| self.processes.find(pid).is_some_and(Process::is_alive);
            self.runtimes.sweep(is_alive, &mut self.modules);
        }
    }

    /// Adds processes that were already running when their events were opened.
    pub fn add_running(&mut self, pids: &[Pid]) {
        for pid in pids {
            let process = self.processes.get(*pid);
            (process.is_up_to_date, process.is_ignored) = (false, false);
            self.refresh(*pid, self.applied_until);
        }
        // Parents come first, since a rank differs from its launcher in what it has not inherited.
        let parent_of = |pid: &Pid| self.processes.find(*pid)?.parent;
        let depth = |pid: &Pid| successors(Some(*pid), parent_of).take(MAX_DEPTH).count();
        for pid in pids.iter().copied().sorted_by_cached_key(depth) {
            let since = self.processes.get(pid).began.max(self.applied_until);
            self.ranks.read(&mut self.processes, pid, since, &*self.host);
        }
    }

    /// Applies the next record in time order. `running` is a sample's [`SampleInfo::running`].
    pub fn apply(&mut self, Record { time, pid, tid, kind }: Record, running: u16) {
        self.applied_until = time;
        match kind {
            RecordKind::Sample(_) if self.launching.contains(&pid) => {}
            RecordKind::Sample(sample) => {
                let StackSample { cpu, event, weight, .. } = *sample;
                self.add_sample(
                    SampleInfo { time, pid, tid, cpu, event, weight, running },
                    &sample,
                );
            }
            RecordKind::Synthetic(Synthetic::CpuReopened) => self.processes.invalidate_all(),
            RecordKind::Synthetic(Synthetic::RankArrived(pid, rank)) => {
                self.launching.push(pid);
                self.ranks.announce(self.processes.get(pid), rank, time, &*self.host);
            }
            RecordKind::Synthetic(event) => {
                if let Synthetic::StateChanged(state) = event {
                    self.runtimes.set_sampling(state != SamplingState::Off);
                }
                self.itt.apply_synthetic(event);
            }
            RecordKind::Sched(_) => {}
            // Everything outside the agent's pid namespace has pid 0, which is no single process.
            _ if pid.0 <= 0 => {}
            RecordKind::Mmap(mapping) => {
                self.processes.map(pid, tid, &mapping, time, &mut self.modules);
                self.find_runtime(pid, tid, &mapping);
            }
            RecordKind::Comm(name) => self.processes.get(pid).rename(tid, name),
            RecordKind::Exec(name) => {
                self.launching.retain(|launched| *launched != pid);
                self.processes.get(pid).collect_late_symbols(self.round, &mut self.pending.notes);
                self.processes.exec(pid, name, time);
                self.runtimes.forget(pid);
                self.itt.exec(pid);
                self.ranks.read(&mut self.processes, pid, time, &*self.host);
            }
            RecordKind::Fork { parent, .. }
                if parent != pid && self.scope.children == ChildPolicy::Unseen => {}
            RecordKind::Fork { parent, parent_thread } => {
                self.refresh(parent, time);
                self.processes.fork(pid, tid, parent, parent_thread, time);
                if pid != parent {
                    let child = self.processes.get(pid);
                    child.is_ignored = self.scope.children == ChildPolicy::Ignored;
                    if !child.is_ignored {
                        self.runtimes.fork(pid, parent, &*self.host);
                    }
                    self.itt.fork(pid, parent);
                }
            }
            RecordKind::Exit => {
                self.pending.stats.exits += 1;
                self.presence.last_seen = time;
                self.launching.retain(|launched| launched.0 != tid.0);
                if let Some(process) = self.processes.find(pid)
                    && process.threads.len() <= 1
                {
                    process.collect_late_symbols(self.round, &mut self.pending.notes);
                }
                self.processes.exit(pid, tid, time);
                self.itt.exit_thread(pid, tid);
                if !self.processes.find(pid).is_some_and(Process::is_alive) {
                    self.runtimes.forget(pid);
                    self.itt.exit(pid);
                }
            }
        }
    }

    /// Asks the host about a process, unless the records have described it.
    fn refresh(&mut self, pid: Pid, time: NodeTime) {
        let mappings = self.processes.refresh(pid, time, &mut self.modules);
        if mappings.iter().any(|mapping| I::is_library(&mapping.path)) {
            self.pending.instrumented.push(pid);
        }
        for mapping in &mappings {
            let thread = self.processes.get(pid).threads.keys().next().copied();
            self.find_runtime(pid, thread.unwrap_or(Tid(pid.0)), mapping);
        }
    }

    fn find_runtime(&mut self, pid: Pid, tid: Tid, mapping: &Mapping) {
        if let Some(location) = self.processes.get(pid).space.find(mapping.start) {
            self.runtimes.map((pid, tid), mapping, location.module, &mut self.modules);
        }
    }

    /// Notes whether the target has any process. Call once the records up to `now` are applied.
    pub fn check_presence(&mut self, now: NodeTime) {
        if self.processes.alive().next().is_some() {
            self.presence.note_present(now);
        } else if self.scope.can_be_absent {
            self.presence.note_absent();
        }
    }

    /// Ends the recording. Reads the perf maps once more, since some are written only at exit.
    pub fn finish(&mut self) {
        self.round += 1;
        self.itt.finish();
        for process in self.processes.iter() {
            process.collect_late_symbols(self.round, &mut self.pending.notes);
        }
    }

    /// The samples and dictionary entries since the last batch. Its counts are added to `stats`.
    pub fn take_batch(&mut self, stats: &mut BatchStats) -> Batch {
        stats.merge(take(&mut self.pending.stats));
        let SymbolNotes { late_symbols, warnings } = take(&mut self.pending.notes);
        let mut batch = take(&mut self.interner.batch);
        stats.warnings.extend(warnings);
        stats.warnings.extend(self.has_seen_foreign.then(|| FOREIGN_PID_WARNING.to_owned()));
        stats.warnings.extend(self.processes.has_seen_private.then(|| PRIVATE_MAPS_WARNING.into()));
        batch.markers =
            Markers { tags: batch.markers.tags, ..self.itt.take_batch(&mut stats.warnings) };
        self.ranks.add_to(&mut batch);
        batch.target.absences = self.presence.take_absences(stats.until);
        batch.target.allowed_cpus = self.pending.allowed_cpus.take();
        Batch { late_symbols, ..batch }
    }

    /// The processes in which the host has found the ITT library since the last call.
    pub fn take_instrumented(&mut self) -> Vec<Pid> {
        take(&mut self.pending.instrumented)
    }

    /// The files that batches have referred to since the last call.
    pub fn take_referenced_files(&mut self) -> Vec<ReferencedFile> {
        take(&mut self.modules.referenced_files)
    }

    /// Whether a runtime wants its samples sooner than usual, before its process can exit.
    pub fn is_urgent(&self) -> bool {
        self.runtimes.is_urgent(self.host.now())
    }

    pub fn pending_samples(&self) -> usize {
        self.interner.batch.samples.len()
    }

    pub fn dictionary_entries(&self) -> usize {
        self.interner.entries()
    }

    /// Empties the dictionaries. Call straight after [`Self::take_batch`].
    pub fn start_segment(&mut self) {
        (self.interner, self.segment) = (Interner::default(), self.segment + 1);
        self.modules.start_segment();
        self.ranks.resend_all();
    }

    /// The target's processes that may still be running, each with a time at which it had its pid.
    pub fn alive(&self) -> impl Iterator<Item = (Pid, NodeTime)> {
        let confirmed = self.processes.alive().filter(|process| !process.is_unconfirmed);
        confirmed.map(|process| (process.pid, process.began + START_TIME_SLACK))
    }

    pub fn process_summaries(&self) -> Vec<ProcessSummary> {
        let listed = self.processes.alive().filter(|process| !process.is_kernel_thread);
        Vec::from_iter(listed.sorted_by_key(|process| process.pid).map(|process| ProcessSummary {
            pid: process.pid,
            name: process.name.clone().unwrap_or_default(),
            threads: process.threads.len() as u32,
            rank: process.rank().map(|rank| rank.number),
        }))
    }
}
