//! A stack dump: every thread of the target, running or blocked, many times over a short span.
//!
//! It stops and signals nothing. Blocked threads are read from `/proc`, and each running one gets a
//! perf event of its own. `docs/internals/stack-dumps.md` has the method.

mod ended_ranks;
mod events;
mod thread;

use std::collections::{BTreeMap, BTreeSet};
use std::io::ErrorKind;
use std::rc::Rc;

use fleetprof_core::batch::{
    Batch, BatchStats, ENDED_RANKS, LoopKind, MetricReading, MetricValue, Pid, ThreadState,
};
use fleetprof_core::plan::StackMode;
use fleetprof_core::time::{NodeTime, Span};
use fleetprof_stacks::{ChildPolicy, Host, ReferencedFile, StackScope, TargetOrigin};

use self::ended_ranks::ended_ranks;
pub use self::events::dump_events;
use self::events::{CPU_CLOCK_EVENT, EVENTS};
use self::thread::DumpedThread;
use super::markers::LiveStackBuilder;
use super::metrics::TrafficMeter;
use crate::host::LiveHost;
use crate::host::proc::{live_stat, status, threads_of};
use crate::perf::explain_open_error;

/// How often a runtime should expect a thread to be sampled.
const SAMPLE_PERIOD_NS: u64 = 10_000_000;

/// The signals of timers, whose handlers may set a loop's flag.
const TIMER_SIGNALS: u64 =
    1 << (libc::SIGALRM - 1) | 1 << (libc::SIGVTALRM - 1) | 1 << (libc::SIGPROF - 1);

pub struct StackDump {
    host: Rc<LiveHost>,
    stacks: LiveStackBuilder,
    /// Each process, and why its memory cannot be read, if it cannot.
    processes: BTreeMap<Pid, Option<String>>,
    threads: Vec<DumpedThread>,
    traffic: Option<TrafficMeter>,
    metrics: Vec<MetricReading>,
    sampling_error: Option<String>,
}

impl StackDump {
    pub fn new(origin: TargetOrigin) -> Self {
        let host = Rc::new(LiveHost::new(&origin));
        let scope = StackScope {
            events: EVENTS.map(String::from).into(),
            clock: Some((CPU_CLOCK_EVENT, SAMPLE_PERIOD_NS)),
            stacks: StackMode::Dwarf,
            origin,
            children: ChildPolicy::Followed,
            is_made_of_ranks: true,
            can_be_absent: false,
        };
        let stacks = LiveStackBuilder::new(scope, host.clone(), Default::default());
        let (processes, threads, traffic, metrics, sampling_error) = Default::default();
        Self { host, stacks, processes, threads, traffic, metrics, sampling_error }
    }

    /// Forgets what the threads have shown so far, and adds those of `pids` that are new.
    pub fn restart(&mut self, pids: &[Pid]) {
        let new =
            Vec::from_iter(pids.iter().copied().filter(|pid| !self.processes.contains_key(pid)));
        self.host.unresponsive.borrow_mut().check(&new);
        self.stacks.add_running(&new);
        for pid in new {
            let refusal = match self.is_responsive(pid) {
                true => self.host.memory_refusal(pid),
                false => Some(
                    "it holds the lock on its own memory, as in a page fault that does not end"
                        .into(),
                ),
            };
            self.processes.insert(pid, refusal);
        }
        let threads = self.processes.iter().flat_map(|(&pid, refusal)| {
            threads_of(pid).map(move |tid| DumpedThread::new(pid, tid, refusal.is_none()))
        });
        self.threads = threads.collect();
    }

    fn is_responsive(&self, pid: Pid) -> bool {
        !self.host.unresponsive.borrow().has_process(pid)
    }

    pub fn start_traffic_meter(&mut self) {
        let mut processes = self.stacks.process_summaries();
        processes.retain(|process| self.is_responsive(process.pid));
        self.traffic = Some(TrafficMeter::start(&processes));
    }

    /// Looks at every thread once.
    pub fn pass(&mut self) {
        self.stacks.begin_round(&[], Vec::new(), None);
        let mut is_short_of_memory = false;
        for error in
            self.threads.iter_mut().filter_map(|thread| thread.observe(&mut self.stacks).err())
        {
            if error.kind() == ErrorKind::OutOfMemory {
                is_short_of_memory = true;
                self.sampling_error
                    .get_or_insert("there is too little locked memory; raise `ulimit -l`".into());
            } else if error.raw_os_error() != Some(libc::ESRCH) && self.sampling_error.is_none() {
                self.sampling_error = Some(explain_open_error(error).message);
            }
        }
        if is_short_of_memory {
            self.threads.iter_mut().for_each(DumpedThread::yield_sampler);
        }
    }

    /// Ends the watch, before the work of making the batch can delay it.
    pub fn stop(&mut self) {
        self.metrics = self.traffic.take().map(TrafficMeter::finish).unwrap_or_default();
        self.threads.iter_mut().for_each(DumpedThread::stop_sampling);
    }

    /// The batch, whose rows all lie within `span`, and the files that it refers to.
    pub fn finish(
        mut self,
        span: Span<NodeTime>,
        stats: &mut BatchStats,
    ) -> (Batch, Vec<ReferencedFile>) {
        stats.warnings.extend(self.warnings());
        let may_read_code = !self.host.unresponsive.borrow().has_any_file();
        let mut thread_states = Vec::new();
        for threads in self.threads.chunk_by_mut(|one, next| one.pid == next.pid) {
            let pid = threads[0].pid;
            let parent = live_stat(pid).map(|stat| Pid(stat.ppid));
            let may_prove = may_read_code && self.processes[&pid].is_none();
            let has_timer = || status(pid).is_none_or(|found| found.sigcgt & TIMER_SIGNALS != 0);
            for thread in threads {
                let loop_kind = may_prove.then(|| thread.loop_kind(&mut self.stacks)).flatten();
                let loop_kind = loop_kind.filter(|kind| *kind != LoopKind::OnFlag || !has_timer());
                let state = thread.write(span, &mut self.stacks);
                thread_states.extend(state.map(|state| ThreadState { parent, loop_kind, ..state }));
            }
        }
        let ended =
            ended_ranks(&self.stacks.process_summaries(), &self.host).map(|count| MetricReading {
                metric: ENDED_RANKS.into(),
                subject: None,
                pid: None,
                rank: None,
                span,
                value: MetricValue::Level(count as u64),
            });
        let metrics = self
            .metrics
            .into_iter()
            .map(|reading| MetricReading { span, ..reading })
            .chain(ended)
            .collect();
        self.stacks.finish();
        let batch = Batch { thread_states, metrics, ..self.stacks.take_batch(stats) };
        (batch, self.stacks.take_referenced_files())
    }

    fn warnings(&self) -> BTreeSet<String> {
        let blocked = self.threads.iter().filter(|thread| thread.is_blocked());
        let refusals = blocked.filter_map(|thread| self.processes[&thread.pid].as_ref());
        let refusals = refusals
            .map(|cause| format!("a process's blocked threads have no stacks, because {cause}"));
        let unsampled = self
            .sampling_error
            .iter()
            .filter(|_| self.threads.iter().any(DumpedThread::lacks_sample));
        refusals
            .chain(unsampled.map(|cause| format!("running threads have no stacks: {cause}")))
            .collect()
    }
}
