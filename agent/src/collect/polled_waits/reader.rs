//! Reads each thread's scheduler counters, and its stack if it is blocked. A thread that keeps
//! leaving its CPU is read often, and one that only runs or only sleeps is read seldom.

use std::time::Duration;

use fleetprof_core::batch::{Pid, ThreadState, Tid};
use fleetprof_core::clock::node_now;
use fleetprof_core::time::{NodeTime, Span};
use rustc_hash::{FxHashMap, FxHashSet};

use super::times::ThreadReading;
use crate::collect::blocking_call::blocking_call;
use crate::collect::periodic::{Occasion, PeriodicReader};
use crate::collect::probe::{self, ProbedStack, read_blocks, read_schedstat};
use crate::host::machine::thread_cpu_ns;
use crate::host::priority;
use crate::host::proc::live_stat;

const FAST_INTERVAL: Duration = Duration::from_millis(10);
const SLOW_INTERVAL: Duration = Duration::from_millis(100);

/// With many threads, the slow interval is this long for each of them, up to the limit.
const SLOW_INTERVAL_PER_THREAD: Duration = Duration::from_millis(2);
const MAX_SLOW_INTERVAL: Duration = Duration::from_secs(5);

/// A thread is read often for this long after it has shown both running and waiting.
const STAYS_FAST: Duration = Duration::from_secs(1);

/// Less than this share of the time, on or off the CPU, does not make a thread be read often.
const NOTABLE_SHARE: f64 = 0.05;

/// A thread that wakes often but hardly runs is read up to this many times less often still.
const MAX_BACKOFF: u32 = 10;

/// Most threads and processes that end this young are too many to read.
const MIN_AGE: Duration = Duration::from_millis(20);

/// The share of one CPU that reading may take, and the share that each of the node's CPUs adds.
const BUDGET: f64 = 0.01;
const BUDGET_PER_CPU: f64 = 0.001;

/// Bounds the stack bytes of one pass, and so of the unwinder's backlog.
const MAX_PROBES_PER_PASS: usize = 64;

/// A wait that has lasted this long gets a row in `threads`, which says what it is for.
const LONG_WAIT: Duration = Duration::from_millis(750);

pub enum ThreadChange {
    /// With the time of the thread's birth, if that was seen.
    Added(Pid, Tid, Option<NodeTime>),
    Removed(Tid),
}

pub struct PolledThread {
    pub tid: Tid,
    pub reading: ThreadReading,
    /// The time since the last reading includes a pause.
    pub is_after_pause: bool,
    pub cpu: u16,
    /// `None` if the thread is not blocked, has not moved since the last stack, or has just woken.
    pub stack: Option<Box<ProbedStack>>,
    pub long_wait: Option<Box<ThreadState>>,
}

struct WatchedThread {
    pid: Pid,
    due: NodeTime,
    fast_until: NodeTime,
    /// The factor on the slow interval.
    backoff: u32,
    /// The reading since which the thread's pace has not been judged.
    judged: Option<ThreadReading>,
    last: Option<(ThreadReading, char, u16)>,
    /// Whether the stack of the wait in `last` has been read.
    is_probed: bool,
    /// When that wait was first seen, until it has its row.
    blocked_since: Option<NodeTime>,
    is_after_pause: bool,
}

pub struct ThreadReader {
    threads: FxHashMap<Tid, WatchedThread>,
    may_probe: bool,
    refused: FxHashSet<Pid>,
    budget: f64,
    rests_until: NodeTime,
    is_raised: bool,
}

impl ThreadReader {
    pub fn new(may_probe: bool, cpus: usize) -> Self {
        let (threads, refused, rests_until) = Default::default();
        let budget = BUDGET + BUDGET_PER_CPU * cpus as f64;
        Self { threads, may_probe, refused, budget, rests_until, is_raised: false }
    }
}

impl PeriodicReader for ThreadReader {
    type Message = Vec<ThreadChange>;
    type Reading = PolledThread;

    fn receive(&mut self, changes: Vec<ThreadChange>) -> NodeTime {
        let mut earliest = NodeTime::NEVER;
        for change in changes {
            match change {
                ThreadChange::Added(pid, tid, born) => {
                    let due = born.map_or_else(node_now, |born| born + MIN_AGE);
                    let (fast_until, judged, last, is_probed, is_after_pause) = Default::default();
                    let thread = WatchedThread {
                        pid,
                        due,
                        fast_until,
                        backoff: 1,
                        judged,
                        last,
                        is_probed,
                        blocked_since: None,
                        is_after_pause,
                    };
                    self.threads.insert(tid, thread);
                    earliest = earliest.min(due);
                }
                ThreadChange::Removed(tid) => {
                    self.threads.remove(&tid);
                    self.refused.remove(&Pid(tid.0));
                }
            }
        }
        earliest.max(self.rests_until)
    }

    fn read(&mut self, occasion: Occasion, one_in: u32) -> (Vec<PolledThread>, NodeTime) {
        // If it ran only when a CPU was free, it would see threads blocked more often than they are.
        if !std::mem::replace(&mut self.is_raised, true) {
            priority::raise();
        }
        let (began, cpu_before, mut all) = (node_now(), thread_cpu_ns(), Vec::new());
        let for_count = SLOW_INTERVAL_PER_THREAD * self.threads.len() as u32;
        let slow = for_count.clamp(SLOW_INTERVAL, MAX_SLOW_INTERVAL);
        // The intervals are random, so that no loop stays in step with them.
        let [fast, slow] = [FAST_INTERVAL, slow]
            .map(|interval| interval.mul_f64(f64::from(one_in) * (0.5 + fastrand::f64())));
        let mut probes_left = if self.may_probe { MAX_PROBES_PER_PASS } else { 0 };
        for (&tid, thread) in &mut self.threads {
            // Slow threads are read together, to save waking for each.
            let early = if thread.fast_until > began { FAST_INTERVAL } else { SLOW_INTERVAL } / 2;
            let is_due = thread.due <= began + thread.last.map_or(Duration::ZERO, |_| early);
            thread.is_after_pause |= occasion == Occasion::First;
            if is_due || occasion != Occasion::Due {
                all.extend(thread.read(tid, &mut probes_left, &mut self.refused));
                thread.due = began
                    + if thread.fast_until > began {
                        fast
                    } else {
                        (slow * thread.backoff).min(slow.max(MAX_SLOW_INTERVAL))
                    };
            }
        }
        let cost = Duration::from_nanos(thread_cpu_ns() - cpu_before);
        // Savings allow for a pass over all threads, without a gap for the fast ones.
        let saved_from = self.rests_until.max(began - STAYS_FAST);
        self.rests_until = saved_from + cost.div_f64(self.budget);
        let due = self.threads.values().map(|thread| thread.due).min();
        (all, due.unwrap_or(NodeTime::NEVER).max(self.rests_until))
    }
}

impl WatchedThread {
    fn read(
        &mut self,
        tid: Tid,
        probes_left: &mut usize,
        refused: &mut FxHashSet<Pid>,
    ) -> Option<PolledThread> {
        let (pid, (mut counts, time)) = (self.pid, (read_schedstat(self.pid, tid)?, node_now()));
        let blocks = self.last.map_or(0, |(last, ..)| last.counts.blocks);
        counts.blocks = blocks;
        // A thread that has not run may have been woken since. The counters correct that later.
        let unchanged = self.last.filter(|(last, ..)| last.counts == counts && last.is_blocked);
        let (state, cpu) = match unchanged {
            Some((_, state, cpu)) => (state, cpu),
            None => probe::state_and_cpu(pid, tid).filter(|(state, _)| !"ZX".contains(*state))?,
        };
        let (is_blocked, mut stack) = (state != 'R', None);
        // This comes before any other read, since a brief wait is soon over.
        if is_blocked && !(unchanged.is_some() && self.is_probed) {
            if *probes_left > 0 {
                *probes_left -= 1;
                stack = probe::blocked_stack(pid, tid, state, !refused.contains(&pid));
                refused.extend(stack.as_ref().filter(|stack| stack.is_refused).map(|_| pid));
            }
            self.is_probed = stack.is_some();
        }
        if unchanged.is_none() {
            counts.blocks = read_blocks(pid, tid)?;
        }
        if unchanged.is_none() || self.is_after_pause {
            self.blocked_since = is_blocked.then_some(time);
        }
        let long_wait =
            self.blocked_since.take_if(|since| time.since(*since) >= LONG_WAIT).map(|since| {
                let call = (*probes_left > 0 && !refused.contains(&pid))
                    .then(|| blocking_call(pid, tid))
                    .flatten();
                let (parent, span) =
                    (live_stat(pid).map(|stat| Pid(stat.ppid)), Span::new(since, time));
                Box::new(ThreadState {
                    pid,
                    tid,
                    parent,
                    span,
                    state,
                    wakeups: 0,
                    call,
                    loop_kind: None,
                })
            });
        let reading = ThreadReading { time, counts, is_blocked };
        self.last = Some((reading, state, cpu));
        self.judge_pace(&reading, pid.0 == tid.0);
        let is_after_pause = std::mem::take(&mut self.is_after_pause);
        Some(PolledThread {
            tid,
            reading,
            is_after_pause,
            cpu,
            stack: stack.map(Box::new),
            long_wait,
        })
    }

    /// A runtime's helper threads wake often but hardly run, and are not worth reading often.
    fn judge_pace(&mut self, now: &ThreadReading, is_main: bool) {
        let before = *self.judged.get_or_insert(*now);
        let elapsed = now.time.since(before.time);
        if elapsed < SLOW_INTERVAL / 3 {
            return;
        }
        self.judged = Some(*now);
        let running = now.counts.running_ns.saturating_sub(before.counts.running_ns);
        let share = running as f64 / elapsed.as_nanos() as f64;
        let has_switched = now.counts.turns > before.counts.turns || now.is_blocked && running > 0;
        if has_switched && share < 1.0 - 2.0 * NOTABLE_SHARE && (is_main || share > NOTABLE_SHARE) {
            self.fast_until = now.time + STAYS_FAST;
        }
        let is_helper = !is_main && now.counts.turns > before.counts.turns && share < NOTABLE_SHARE;
        self.backoff = if is_helper { (self.backoff * 2).min(MAX_BACKOFF) } else { 1 };
    }
}
