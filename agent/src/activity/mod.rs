//! Which of the target's threads are on a CPU, from the records of their switches. That gives
//! both waits and concurrency.

mod concurrency;
mod glimpse;
mod ledger;
mod waits;

use std::time::Duration;

use fleetprof_shared::batch::{Account, Batch, Loss, Pid, Tid};
use fleetprof_shared::time::NodeTime;
use fleetprof_shared::timeline::Gate;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::collect::WaitPlan;
use crate::machine::present_cpus;
use crate::perf::{Change, Marker, Record, Turn};
use crate::stacks::StackBuilder;
use concurrency::Concurrency;
use waits::{Waiter, Waits};

/// A thread's waits on one stack within this long make one row.
const SLICE: Duration = Duration::from_millis(100);

struct Thread {
    pid: Pid,
    is_running: bool,
    /// `None` for a kernel thread, whose waits are only its idleness.
    waiter: Option<Waiter>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running,
    Ready,
    Blocked,
}

pub struct Activity {
    threads: FxHashMap<Tid, Thread>,
    waits: Option<Waits>,
    concurrency: Option<Concurrency>,
    /// It never goes back, though a marker may come late.
    now: NodeTime,
    slice_ends: NodeTime,
    gate: Gate,
}

impl Activity {
    pub fn new(waits: Option<WaitPlan>, stack_bytes: u32, follows_concurrency: bool) -> Self {
        let cpus = || present_cpus().map_or(usize::MAX, |all| all.len());
        Self {
            threads: FxHashMap::default(),
            waits: waits.map(|plan| Waits::new(plan, stack_bytes)),
            concurrency: follows_concurrency.then(|| Concurrency::new(cpus())),
            now: NodeTime::default(),
            slice_ends: NodeTime::default(),
            gate: Gate::Off,
        }
    }

    /// Takes what is its own, and passes the rest on. `upcoming` has the records after this one.
    pub fn apply(&mut self, record: Record, upcoming: &[Record], stacks: &mut StackBuilder) {
        let Record { time, pid, tid, .. } = record;
        self.advance_to(time, stacks);
        match record.change {
            Change::Scheduled(turn) => self.take_turn(pid, tid, turn, stacks),
            // A survey for each would only put the agent further behind.
            Change::Marked(Marker::Lacking)
                if upcoming.iter().any(|it| it.change == record.change) => {}
            Change::Marked(Marker::Unsure | Marker::Lacking) => self.survey(upcoming, stacks, true),
            Change::Marked(Marker::Reopened) => {
                stacks.apply(record, 0);
                self.survey(upcoming, stacks, true);
            }
            Change::Marked(Marker::Crossed(gate)) => {
                self.cross(gate, stacks);
                stacks.apply(record, 0);
            }
            Change::Forked { .. } => {
                // The number may be that of a thread whose exit was lost.
                self.forget(tid, stacks);
                stacks.apply(record, 0);
                self.learn(pid, tid, State::Ready, stacks);
            }
            Change::Executed(_) => {
                let own = self.threads.iter().filter(|(_, thread)| thread.pid == pid);
                Vec::from_iter(own.map(|(tid, _)| *tid))
                    .into_iter()
                    .for_each(|tid| self.forget(tid, stacks));
                stacks.apply(record, 0);
                self.learn(pid, Tid(pid.0), State::Running, stacks);
            }
            Change::Exited => {
                self.forget(tid, stacks);
                stacks.apply(record, 0);
            }
            _ => {
                stacks.apply(record, self.concurrency.as_ref().map_or(0, |it| it.running().max(1)))
            }
        }
    }

    pub fn advance_to(&mut self, time: NodeTime, stacks: &mut StackBuilder) {
        self.now = self.now.max(time);
        if self.now >= self.slice_ends
            && let Some(waits) = self.waits.as_mut().filter(|_| self.gate != Gate::Off)
        {
            self.slice_ends = self.now + SLICE;
            waits.end_slice(waiters(&mut self.threads), self.now, stacks);
        }
    }

    fn take_turn(&mut self, pid: Pid, tid: Tid, turn: Turn, stacks: &mut StackBuilder) {
        if pid.0 > 0 && !self.threads.contains_key(&tid) {
            self.learn(pid, tid, State::Running, stacks);
        }
        let Some(thread) = self.threads.get_mut(&tid) else { return };
        let is_running = match turn {
            Turn::In { .. } => true,
            Turn::Out { .. } => false,
            Turn::Stack(_) | Turn::Woken => thread.is_running,
        };
        if std::mem::replace(&mut thread.is_running, is_running) != is_running {
            self.concurrency.iter_mut().for_each(|it| it.switch(thread.pid, is_running, self.now));
        }
        if let Some((waits, waiter)) = self.waits.as_mut().zip(thread.waiter.as_mut()) {
            waits.take_turn(waiter, turn, self.now, stacks);
        }
    }

    fn learn(&mut self, pid: Pid, tid: Tid, state: State, stacks: &mut StackBuilder) {
        let Some(is_kernel_thread) = stacks.follows(pid, tid, self.now) else { return };
        let mut waiter = (!is_kernel_thread).then(|| Waiter::new(pid, tid));
        let now = stacks.programs.moment(pid, self.now);
        waiter.iter_mut().for_each(|waiter| waiter.correct(state, now));
        let is_running = state == State::Running;
        self.concurrency.iter_mut().for_each(|it| it.add_thread(pid, is_running, self.now));
        self.threads.insert(tid, Thread { pid, is_running, waiter });
    }

    /// While `stacks` still has its names.
    fn forget(&mut self, tid: Tid, stacks: &mut StackBuilder) {
        let Some(Thread { pid, is_running, waiter }) = self.threads.remove(&tid) else { return };
        if let Some((waits, mut waiter)) = self.waits.as_mut().zip(waiter) {
            waits.write(&mut waiter, stacks);
        }
        self.concurrency
            .iter_mut()
            .for_each(|it| it.remove_thread(pid, is_running, self.now, stacks));
    }

    /// Finds the state of threads whose switches have not been seen: from their next record, or
    /// else from `/proc`. Without `doubts_all`, only of those that are new.
    pub fn survey(&mut self, upcoming: &[Record], stacks: &mut StackBuilder, doubts_all: bool) {
        let mut before_next = FxHashMap::default();
        for Record { tid, change, .. } in upcoming {
            before_next.entry(*tid).or_insert(match change {
                Change::Scheduled(Turn::In { .. } | Turn::Woken) => State::Blocked,
                _ => State::Running,
            });
        }
        let mut gone: FxHashSet<_> = self.threads.keys().copied().filter(|_| doubts_all).collect();
        for (pid, tid) in stacks.threads() {
            if !doubts_all && self.threads.contains_key(&tid) {
                continue;
            }
            let Some(state) = before_next.get(&tid).copied().or_else(|| glimpse::state(pid, tid))
            else {
                continue;
            };
            gone.remove(&tid);
            let Some(thread) = self.threads.get_mut(&tid) else {
                self.learn(pid, tid, state, stacks);
                continue;
            };
            let is_running = state == State::Running;
            if std::mem::replace(&mut thread.is_running, is_running) != is_running {
                self.concurrency.iter_mut().for_each(|it| it.switch(pid, is_running, self.now));
            }
            let now = stacks.programs.moment(pid, self.now);
            thread.waiter.iter_mut().for_each(|waiter| waiter.correct(state, now));
        }
        gone.into_iter().for_each(|tid| self.forget(tid, stacks));
    }

    fn cross(&mut self, gate: Gate, stacks: &mut StackBuilder) {
        let (was_open, opens) =
            (std::mem::replace(&mut self.gate, gate) == Gate::On, gate == Gate::On);
        self.waits
            .iter_mut()
            .for_each(|it| it.cross(gate, waiters(&mut self.threads), self.now, stacks));
        self.concurrency
            .iter_mut()
            .filter(|_| opens != was_open)
            .for_each(|it| it.cross(opens, self.now, stacks));
    }

    /// Call before the batch is taken from `stacks`, so that it has what is still going on.
    pub fn settle(&mut self, stacks: &mut StackBuilder) {
        self.waits
            .iter_mut()
            .for_each(|it| it.settle(waiters(&mut self.threads), self.now, stacks));
        self.concurrency.iter_mut().for_each(|it| it.settle(self.now, stacks));
    }

    pub fn add_to(&mut self, batch: &mut Batch, account: &mut Account) {
        batch.occupancies.extend(self.concurrency.iter_mut().flat_map(|it| it.finished.drain(..)));
        self.waits
            .iter_mut()
            .for_each(|it| account.lose(Loss::Thinned, std::mem::take(&mut it.thinned)));
    }
}

fn waiters(threads: &mut FxHashMap<Tid, Thread>) -> impl Iterator<Item = &mut Waiter> {
    threads.values_mut().filter_map(|thread| thread.waiter.as_mut())
}
