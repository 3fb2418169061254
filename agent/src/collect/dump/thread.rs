//! One thread of a stack dump: what each pass sees of it, and its rows.

use std::cmp::Reverse;
use std::io;
use std::iter::repeat_n;
use std::time::Duration;

use fleetprof_core::batch::{BlockingCall, LoopKind, Pid, ThreadState, Tid};
use fleetprof_core::time::{NodeTime, Span};
use fleetprof_stacks::{SampleInfo, UnwoundStack};
use indexmap::IndexMap;
use itertools::Itertools;
use rustc_hash::FxBuildHasher;

use super::events::{CPU_CLOCK_EVENT, OFF_CPU_EVENT, RUN_QUEUE_EVENT};
use crate::collect::blocking_call::blocking_call;
use crate::collect::markers::LiveStackBuilder;
use crate::collect::probe::{self, SchedulerCounts, read_blocks, read_schedstat};
use crate::perf::ThreadSampler;

/// Each stack with how often it was seen. `None` stands for one that could not be read.
type Sightings = IndexMap<Option<UnwoundStack>, u32, FxBuildHasher>;

pub struct DumpedThread {
    pub pid: Pid,
    pub tid: Tid,
    /// Whether its stack may be read from `/proc`.
    may_trace: bool,
    counts: Option<(SchedulerCounts, SchedulerCounts)>,
    state: char,
    cpu: u16,
    sampler: Option<ThreadSampler>,
    running: Sightings,
    blocked: Sightings,
    /// The index in `blocked` of the wait that the thread has stayed in since the last pass.
    current_wait: Option<usize>,
    call: Option<BlockingCall>,
    runnable_passes: u32,
}

impl DumpedThread {
    pub fn new(pid: Pid, tid: Tid, may_trace: bool) -> Self {
        let (counts, cpu, sampler, running, blocked, current_wait, call, runnable_passes) =
            Default::default();
        Self {
            pid,
            tid,
            may_trace,
            counts,
            state: 'R',
            cpu,
            sampler,
            running,
            blocked,
            current_wait,
            call,
            runnable_passes,
        }
    }

    /// Fails if the thread runs and cannot be sampled.
    pub fn observe(&mut self, stacks: &mut LiveStackBuilder) -> io::Result<()> {
        let Self { pid, tid, .. } = *self;
        if let Some(sample) = self.sampler.as_mut().and_then(ThreadSampler::take) {
            *self.running.entry(Some(stacks.unwind_stack(pid, tid, &sample, &[]))).or_default() +=
                1;
        }
        let Some((state, cpu)) =
            probe::state_and_cpu(pid, tid).filter(|(state, _)| !"ZX".contains(*state))
        else {
            self.state = 'X';
            return Ok(());
        };
        let mut counts = read_schedstat(pid, tid).unwrap_or_default();
        let last = self.counts.map(|(_, last)| last);
        let is_unchanged = state == self.state
            && last.is_some_and(|last| {
                counts.turns > 0 && counts == SchedulerCounts { blocks: 0, ..last }
            });
        counts.blocks = match last {
            Some(last) if is_unchanged => last.blocks,
            _ => read_blocks(pid, tid).unwrap_or(0),
        };
        self.counts.get_or_insert((counts, counts)).1 = counts;
        (self.state, self.cpu, self.current_wait) =
            (state, cpu, self.current_wait.filter(|_| is_unchanged));
        if state == 'R' {
            self.runnable_passes += 1;
            if self.sampler.is_none() {
                self.sampler = Some(ThreadSampler::open(tid)?);
            }
        } else if let Some(index) = self.current_wait {
            self.blocked[index] += 1;
        } else {
            self.probe(stacks);
        }
        Ok(())
    }

    fn probe(&mut self, stacks: &mut LiveStackBuilder) {
        let Self { pid, tid, state, may_trace, .. } = *self;
        let probed = probe::blocked_stack(pid, tid, state, may_trace);
        let stack =
            probed.map(|probed| stacks.unwind_stack(pid, tid, &probed.user, &probed.kernel));
        let (is_read, entry) = (stack.is_some(), self.blocked.entry(stack));
        self.current_wait = is_read.then(|| entry.index());
        *entry.or_default() += 1;
        self.call = may_trace.then(|| blocking_call(pid, tid)).flatten().or(self.call.take());
    }

    /// Frees the sampler's locked memory for another thread, once it has given a stack or is idle.
    pub fn yield_sampler(&mut self) {
        self.sampler.take_if(|_| !self.running.is_empty() || self.state != 'R');
    }

    pub fn stop_sampling(&mut self) {
        self.sampler = None;
    }

    pub fn lacks_sample(&self) -> bool {
        self.blocked.is_empty() && self.running.is_empty() && self.state == 'R'
    }

    pub fn is_blocked(&self) -> bool {
        !"RX".contains(self.state)
    }

    pub fn loop_kind(&self, stacks: &mut LiveStackBuilder) -> Option<LoopKind> {
        let sleeps = !self.blocked.is_empty()
            && self.call.as_ref().is_some_and(|call| ["sleep", "pause"].contains(&&*call.name));
        let running = self.running.iter().sorted_by_key(|(_, count)| Reverse(**count));
        let seen = self
            .blocked
            .iter()
            .filter(|_| sleeps)
            .chain(running)
            .flat_map(|(stack, count)| repeat_n(stack, *count as usize));
        let seen = Vec::from_iter(seen.flatten());
        (sleeps || !self.running.is_empty())
            .then(|| stacks.loop_kind((self.pid, self.tid), &seen, sleeps))?
    }

    /// Divides `span` among the thread's stacks. Returns `None` if the thread was never seen.
    pub fn write(
        &mut self,
        span: Span<NodeTime>,
        stacks: &mut LiveStackBuilder,
    ) -> Option<ThreadState> {
        let (Self { pid, tid, cpu, .. }, (first, last)) = (&*self, self.counts?);
        let (pid, tid, cpu) = (*pid, *tid, *cpu);
        let length_ns = span.end.since(span.start).as_nanos() as u64;
        let blocked_passes = u64::from(self.blocked.values().sum::<u32>());
        let running_ns = last.running_ns.saturating_sub(first.running_ns).min(length_ns);
        let blocked_ns =
            length_ns * blocked_passes / (blocked_passes + u64::from(self.runnable_passes));
        let blocked_ns = blocked_ns.min(length_ns - running_ns);
        if self.running.is_empty() {
            self.running.insert(None, 1);
        }
        let commonest =
            self.running.iter().max_by_key(|(_, count)| **count).map(|(stack, _)| stack);
        let queued = (RUN_QUEUE_EVENT, commonest?, length_ns - running_ns - blocked_ns);
        let rows = divide(CPU_CLOCK_EVENT, &self.running, running_ns)
            .chain(divide(OFF_CPU_EVENT, &self.blocked, blocked_ns))
            .chain([queued]);
        // A sample has to lie inside the window, and not on its edge.
        let mut time = span.start + Duration::from_millis(1);
        for (event, stack, weight) in rows.filter(|(.., weight)| *weight > 0) {
            stacks.add_wait(
                SampleInfo { time, pid, tid, cpu, event, weight, running: 0 },
                stack.as_ref(),
                false,
            );
            time = time + Duration::from_nanos(weight);
        }
        let (state, wakeups, call) =
            (self.state, last.blocks.saturating_sub(first.blocks), self.call.clone());
        Some(ThreadState { pid, tid, parent: None, span, state, wakeups, call, loop_kind: None })
    }
}

fn divide(
    event: u32,
    seen: &Sightings,
    ns: u64,
) -> impl Iterator<Item = (u32, &Option<UnwoundStack>, u64)> {
    let all = u64::from(seen.values().sum::<u32>());
    seen.iter().map(move |(stack, count)| (event, stack, ns * u64::from(*count) / all))
}
