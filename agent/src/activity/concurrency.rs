//! For how long 0, 1, 2... threads were on CPUs at once, in each process and on the node.

use fleetprof_shared::batch::{Occupancy, Pid};
use fleetprof_shared::time::{NodeTime, Span};
use rustc_hash::FxHashMap;

use crate::stacks::StackBuilder;

#[derive(Default)]
struct Level {
    threads: usize,
    running: usize,
    /// A survey takes a ready thread for a running one, so `running` can be above this for a moment.
    cpus: usize,
    /// What `ns_by_threads` has so far.
    span: Span<NodeTime>,
    ns_by_threads: Vec<u64>,
}

impl Level {
    fn on_cpus(&self) -> usize {
        self.running.min(self.cpus)
    }

    fn advance_to(&mut self, now: NodeTime) {
        let running = self.on_cpus();
        self.ns_by_threads.resize(self.ns_by_threads.len().max(running + 1), 0);
        self.ns_by_threads[running] += now.since(self.span.end).as_nanos() as u64;
        self.span.end = now;
    }

    fn switch(&mut self, is_in: bool, now: NodeTime) {
        self.advance_to(now);
        self.running = if is_in { self.running + 1 } else { self.running.saturating_sub(1) };
    }

    fn take(&mut self, process: Option<(Pid, Option<String>)>, now: NodeTime) -> Occupancy {
        self.advance_to(now);
        let span = std::mem::replace(&mut self.span, Span::new(now, now));
        Occupancy { process, span, ns_by_threads: std::mem::take(&mut self.ns_by_threads) }
    }
}

pub struct Concurrency {
    node: Level,
    processes: FxHashMap<Pid, Level>,
    is_in_window: bool,
    pub finished: Vec<Occupancy>,
}

impl Concurrency {
    pub fn new(cpus: usize) -> Self {
        let node = Level { cpus, ..Level::default() };
        Self { node, processes: FxHashMap::default(), is_in_window: false, finished: Vec::new() }
    }

    pub fn running(&self) -> u16 {
        self.node.on_cpus() as u16
    }

    pub fn switch(&mut self, pid: Pid, is_in: bool, now: NodeTime) {
        self.node.switch(is_in, now);
        self.processes.entry(pid).and_modify(|process| process.switch(is_in, now));
    }

    pub fn add_thread(&mut self, pid: Pid, is_running: bool, now: NodeTime) {
        let born = || Level { span: Span::new(now, now), cpus: self.node.cpus, ..Level::default() };
        self.processes.entry(pid).or_insert_with(born).threads += 1;
        if is_running {
            self.switch(pid, true, now);
        }
    }

    pub fn remove_thread(
        &mut self,
        pid: Pid,
        is_running: bool,
        now: NodeTime,
        stacks: &StackBuilder,
    ) {
        if is_running {
            self.switch(pid, false, now);
        }
        let Some(process) = self.processes.get_mut(&pid) else { return };
        process.threads -= 1;
        if process.threads == 0 {
            let last = process.take(Some((pid, stacks.process_name(pid))), now);
            self.finished.extend(self.is_in_window.then_some(last));
            self.processes.remove(&pid);
        }
    }

    pub fn cross(&mut self, opens: bool, now: NodeTime, stacks: &StackBuilder) {
        self.settle(now, stacks);
        self.is_in_window = opens;
    }

    pub fn settle(&mut self, now: NodeTime, stacks: &StackBuilder) {
        let each = self
            .processes
            .iter_mut()
            .map(|(pid, it)| it.take(Some((*pid, stacks.process_name(*pid))), now));
        let all = each.chain([self.node.take(None, now)]);
        self.finished.extend(all.filter(|it| self.is_in_window && !it.span.is_empty()));
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn no_more_threads_run_than_there_are_cpus() {
        let (mut concurrency, start) = (Concurrency::new(2), NodeTime::default());
        let at = |ns| start + Duration::from_nanos(ns);
        (0..3).for_each(|_| concurrency.add_thread(Pid(7), true, start));
        assert_eq!(concurrency.running(), 2);
        concurrency.switch(Pid(7), false, at(10));
        concurrency.switch(Pid(7), false, at(30));
        assert_eq!(concurrency.node.take(None, at(35)).ns_by_threads, [0, 5, 30]);
    }
}
