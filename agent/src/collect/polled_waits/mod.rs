//! Waits without context-switch records, at no cost to the program and with no privilege.
//!
//! The scheduler's own counters give each thread's exact time blocked and in the run queue.
//! `reader` polls them, with the stacks of blocked threads. `times` divides each interval between two
//! readings, and this file gives that time to the stacks that were seen at the interval's ends.

mod reader;
mod times;

use std::collections::VecDeque;
use std::rc::Rc;
use std::time::Duration;

use fleetprof_core::batch::{Pid, ThreadState, Tid};
use fleetprof_core::time::NodeTime;
use fleetprof_core::timeline::SamplingState;
use fleetprof_stacks::{Record, RecordKind, SampleInfo, SampledStack, Synthetic, UnwoundStack};
use rustc_hash::{FxHashMap, FxHashSet};

use super::markers::{LiveStackBuilder, PauseClock};
use super::periodic::{Pace, PeriodicThread};
use super::plan::WaitPlan;
use super::probe::SchedulerCounts;
use reader::{PolledThread, ThreadChange, ThreadReader};
use times::{Remainders, ThreadReading};

/// How often the threads are compared with the builder's, which learns of some without a record.
const SYNC_INTERVAL: Duration = Duration::from_secs(1);

/// Blocked time joins the row before it, if that would move it by no more than this.
const MAX_GAP_NS: u64 = 2_000_000;

type SharedStack = Rc<UnwoundStack>;

/// A row of blocked time that later readings may extend, or give a stack.
struct OpenRow {
    row: SampleInfo,
    stack: Option<SharedStack>,
    is_resumed: bool,
}

#[derive(Default)]
struct TrackedThread {
    pid: Pid,
    cpu: u16,
    last: Option<(ThreadReading, PauseClock, SamplingState)>,
    remainders: Remainders,
    blocked_stack: Option<SharedStack>,
    sampled_stack: Option<SampledStack>,
    /// The time of the first sample since the last reading.
    ran_at: Option<NodeTime>,
    /// Only the last may have a stack. The others wait for the thread's first.
    open: Vec<OpenRow>,
}

pub struct PolledWaits {
    plan: WaitPlan,
    reader: PeriodicThread<ThreadReader>,
    /// In time order. They wait until the records before them have been applied.
    readings: VecDeque<PolledThread>,
    threads: FxHashMap<Tid, TrackedThread>,
    changes: Vec<ThreadChange>,
    sampling: SamplingState,
    synced_at: NodeTime,
    rows: usize,
    /// For the next batch.
    pub long_waits: Vec<ThreadState>,
}

/// What [`PolledWaits::after`] needs of a record that the builder has consumed.
pub enum Followed {
    Sample(Tid, NodeTime),
    Birth(Pid, Tid, NodeTime),
    Exec(Pid, NodeTime),
}

impl PolledWaits {
    pub fn start(plan: WaitPlan, cpus: usize) -> Self {
        let reader = PeriodicThread::start("waits", ThreadReader::new(plan.may_probe, cpus));
        let (readings, threads, changes, sampling, synced_at, rows, long_waits) =
            Default::default();
        Self { plan, reader, readings, threads, changes, sampling, synced_at, rows, long_waits }
    }

    pub fn begin_round(&mut self, pace: Pace) {
        self.reader.set_pace(pace);
        self.readings.extend(self.reader.take_readings());
    }

    /// Takes the last readings, which the next [`Self::apply_until`] applies.
    pub fn stop(&mut self) {
        self.reader.stop();
        self.readings.extend(self.reader.take_readings());
    }

    pub fn apply_until(&mut self, horizon: NodeTime, stacks: &mut LiveStackBuilder) {
        while let Some(polled) = self.readings.pop_front_if(|next| next.reading.time <= horizon) {
            stacks.itt.replay_until(polled.reading.time);
            self.apply(polled, stacks);
        }
    }

    /// Call before `stacks` applies the record, while it still has an exiting thread's names.
    pub fn before(&mut self, record: &Record, stacks: &mut LiveStackBuilder) -> Option<Followed> {
        let &Record { time, pid, tid, .. } = record;
        match record.kind {
            RecordKind::Sample(_) => return Some(Followed::Sample(tid, time)),
            RecordKind::Fork { .. } => return Some(Followed::Birth(pid, tid, time)),
            RecordKind::Exec(_) => {
                self.rows += self.threads.get_mut(&tid).map_or(0, |thread| thread.write(stacks));
                return Some(Followed::Exec(pid, time));
            }
            RecordKind::Exit => self.remove(tid, time, stacks),
            RecordKind::Synthetic(Synthetic::StateChanged(state)) => self.sampling = state,
            _ => {}
        }
        None
    }

    pub fn after(&mut self, followed: Followed, stacks: &mut LiveStackBuilder) {
        match followed {
            Followed::Sample(tid, time) => {
                let Some(thread) = self.threads.get_mut(&tid) else { return };
                thread.sampled_stack = stacks.stack_sampled_at(time).or(thread.sampled_stack);
                thread.ran_at.get_or_insert(time);
            }
            Followed::Birth(pid, tid, time) => self.add(pid, tid, (time, true), stacks),
            Followed::Exec(pid, time) => match self.threads.get_mut(&Tid(pid.0)) {
                Some(thread) => (thread.blocked_stack, thread.sampled_stack) = (None, None),
                None => self.add(pid, Tid(pid.0), (time, false), stacks),
            },
        }
    }

    /// `has_found` says that the builder has just been given processes that were already running.
    pub fn end_round(&mut self, now: NodeTime, has_found: bool, stacks: &mut LiveStackBuilder) {
        if has_found || now.since(self.synced_at) >= SYNC_INTERVAL {
            self.synced_at = now;
            let mut gone = FxHashSet::from_iter(self.threads.keys().copied());
            for (pid, tid) in Vec::from_iter(stacks.threads()) {
                if !gone.remove(&tid) {
                    self.add(pid, tid, (now, false), stacks);
                }
            }
            gone.into_iter().for_each(|tid| self.remove(tid, NodeTime::default(), stacks));
        }
        if !self.changes.is_empty() {
            self.reader.send(std::mem::take(&mut self.changes));
        }
    }

    /// Writes the open rows, and returns the number of rows since the last call.
    pub fn flush(&mut self, stacks: &mut LiveStackBuilder) -> usize {
        self.threads.values_mut().for_each(|thread| self.rows += thread.write(stacks));
        std::mem::take(&mut self.rows)
    }

    pub fn take_cpu_ns(&self) -> u64 {
        self.reader.take_cpu_ns()
    }

    fn add(
        &mut self,
        pid: Pid,
        tid: Tid,
        (time, is_born): (NodeTime, bool),
        stacks: &mut LiveStackBuilder,
    ) {
        if stacks.followed_thread_is_kernel(pid, tid, time) == Some(false) {
            let birth =
                ThreadReading { time, counts: SchedulerCounts::default(), is_blocked: false };
            let last = is_born.then(|| (birth, stacks.itt.clock(pid, time), self.sampling));
            self.threads.insert(tid, TrackedThread { pid, last, ..TrackedThread::default() });
            self.changes.push(ThreadChange::Added(pid, tid, is_born.then_some(time)));
        }
    }

    /// The counters go with the thread. One that was last seen blocked stayed so until it next ran.
    fn remove(&mut self, tid: Tid, exit: NodeTime, stacks: &mut LiveStackBuilder) {
        let Some(thread) = self.threads.get(&tid) else { return };
        if let Some((last, ..)) = thread.last.filter(|(last, ..)| last.is_blocked) {
            let time = thread.ran_at.unwrap_or(exit).min(exit).max(last.time);
            let (reading, cpu) = (ThreadReading { time, ..last }, thread.cpu);
            self.apply(
                PolledThread {
                    tid,
                    reading,
                    is_after_pause: false,
                    cpu,
                    stack: None,
                    long_wait: None,
                },
                stacks,
            );
        }
        self.rows += self.threads.remove(&tid).map_or(0, |mut thread| thread.write(stacks));
        self.changes.push(ThreadChange::Removed(tid));
    }

    fn apply(&mut self, polled: PolledThread, stacks: &mut LiveStackBuilder) {
        let PolledThread { tid, reading: now, is_after_pause, cpu, stack, long_wait } = polled;
        self.long_waits.extend(long_wait.map(|wait| *wait));
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let (pid, earlier) = (thread.pid, thread.blocked_stack.clone());
        if let Some(probed) = stack {
            let unwound = stacks.unwind_stack(pid, tid, &probed.user, &probed.kernel);
            if earlier.as_deref() != Some(&unwound) {
                thread.blocked_stack = Some(Rc::new(unwound));
            }
        }
        let (clock, later) = (stacks.itt.clock(pid, now.time), thread.blocked_stack.clone());
        (thread.cpu, thread.ran_at) = (cpu, None);
        let before = thread.last.replace((now, clock, self.sampling)).filter(|_| !is_after_pause);
        let Some((before, clock_before, sampling_before)) = before else { return };

        // Finalization clips rows to the windows, so only a program's own pauses matter here.
        let states = [sampling_before, self.sampling];
        let is_resumed =
            states.contains(&SamplingState::Standby) && !states.contains(&SamplingState::On);
        let state = if is_resumed { SamplingState::Standby } else { SamplingState::On };
        let elapsed = now.time.since(before.time).as_nanos().max(1) as f64;
        let share = (clock.sampled_ns_since(clock_before, state) as f64 / elapsed).min(1.0);
        let times = thread.remainders.divide(&before, &now);
        let [blocked_ns, queued_ns] =
            [times.blocked_ns, times.queued_ns].map(|ns| (ns as f64 * share) as u64);
        let row =
            |event, time, weight| SampleInfo { time, pid, tid, cpu, event, weight, running: 0 };

        let at_start = match (before.is_blocked, now.is_blocked) {
            (true, true) if earlier != later => blocked_ns / 2,
            (false, true) => 0,
            _ => blocked_ns,
        };
        let at_end = blocked_ns - at_start;
        let ending = now.time - Duration::from_nanos(at_end);
        for (time, ns, stack) in
            [(before.time, at_start, earlier.or(later.clone())), (ending, at_end, later)]
        {
            if ns > 0 {
                let row = row(self.plan.off_cpu, time, ns);
                self.rows += thread.add_blocked(OpenRow { row, stack, is_resumed }, stacks);
            }
        }
        if queued_ns > 0 {
            let row =
                row(self.plan.run_queue, before.time + Duration::from_nanos(at_start), queued_ns);
            if times.is_yielding {
                let yielding = stacks.yielding_stack();
                stacks.add_wait(row, Some(&yielding), is_resumed);
            } else {
                stacks.add_wait_on(row, thread.sampled_stack, is_resumed);
            }
            self.rows += 1;
        }
    }
}

impl TrackedThread {
    /// Returns the number of rows that this has closed.
    fn add_blocked(&mut self, next: OpenRow, stacks: &mut LiveStackBuilder) -> usize {
        if let Some(last) = self.open.last_mut()
            && (&last.stack, last.is_resumed) == (&next.stack, next.is_resumed)
            && next.row.time.since(last.row.time).as_nanos() as u64 <= last.row.weight + MAX_GAP_NS
        {
            last.row.weight += next.row.weight;
            return 0;
        }
        let closed = if next.stack.is_some() { self.write(stacks) } else { 0 };
        self.open.push(next);
        closed
    }

    fn write(&mut self, stacks: &mut LiveStackBuilder) -> usize {
        let count = self.open.len();
        for OpenRow { row, stack, is_resumed } in self.open.drain(..) {
            stacks.add_wait(row, stack.as_deref().or(self.blocked_stack.as_deref()), is_resumed);
        }
        count
    }
}
