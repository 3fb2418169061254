//! Finds the processes and file systems that would block whoever reads them. Each is tried on a
//! thread that can be left behind.

use std::collections::VecDeque;
use std::os::unix::fs::FileExt;
use std::sync::{Arc, Mutex, mpsc};
use std::thread;
use std::time::Duration;

use fleetprof_core::batch::Pid;
use fleetprof_core::clock::node_now;
use fleetprof_core::sync::lock;
use fleetprof_stacks::{Mapping, MmapEvent};
use itertools::Itertools;
use procfs::process::Process;
use rustc_hash::FxHashSet;

use super::files::open_binary;
use super::proc::{Environment, MEMORY_TRIALS, read_from_memory, read_process};

/// A read counts as stuck once its thread has been found blocked this many times in a row.
const PATIENCE: u32 = 10;
const CHECK_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct Unresponsive {
    /// Those that hold the lock on their own address space, as in a page fault that does not end.
    processes: FxHashSet<Pid>,
    devices: FxHashSet<(u32, u32)>,
}

fn device(mapping: &Mapping) -> (u32, u32) {
    (mapping.file.major, mapping.file.minor)
}

impl Unresponsive {
    /// Tries these processes, and the file systems of their binaries.
    pub fn check(&mut self, pids: &[Pid]) {
        let read = |pid: Pid| (Environment::read(pid), read_process(pid)).1;
        let mut mapped = Vec::new();
        for (&pid, outcome) in pids.iter().zip(try_each(pids.to_vec(), read)) {
            self.processes.extend(outcome.is_none().then_some(pid));
            let mappings = outcome.flatten().into_iter().flat_map(|process| process.mappings);
            mapped.extend(mappings.filter(|found| found.file.inode != 0).map(|found| (pid, found)));
        }
        mapped.retain(|(_, mapping)| !self.has_file(mapping));
        let mapped = Vec::from_iter(mapped.into_iter().unique_by(|(_, mapping)| device(mapping)));
        // The end of a binary is not mapped, and so the least likely to be cached.
        let open = |(pid, mapping): (Pid, Mapping)| {
            let opened =
                open_binary(MmapEvent { lineage: &[pid], mapping: &mapping, time: node_now() });
            opened
                .ok()?
                .map(|opened| opened.file.read_at(&mut [0], opened.key.size.saturating_sub(1)))
        };
        let outcomes = mapped.iter().zip(try_each(mapped.clone(), open));
        self.devices.extend(
            outcomes.filter(|(_, outcome)| outcome.is_none()).map(|(file, _)| device(&file.1)),
        );
    }

    pub fn has_process(&self, pid: Pid) -> bool {
        self.processes.contains(&pid)
    }

    pub fn has_file(&self, mapping: &Mapping) -> bool {
        self.devices.contains(&device(mapping))
    }

    pub fn has_any_file(&self) -> bool {
        !self.devices.is_empty()
    }
}

/// Lets a search through these processes skip the command lines and variables that would block it.
pub fn try_memory_of(mut pids: Vec<Pid>) {
    pids.retain(|pid| !lock(&MEMORY_TRIALS).contains_key(pid));
    let read = |pid: Pid| {
        lock(&MEMORY_TRIALS).insert(pid, false);
        read_from_memory(pid, "cmdline");
        lock(&MEMORY_TRIALS).remove(&pid);
    };
    for (pid, _) in pids.iter().zip(try_each(pids.clone(), read)).filter(|(_, done)| done.is_none())
    {
        lock(&MEMORY_TRIALS).entry(*pid).and_modify(|is_stuck| *is_stuck = true);
    }
}

/// Gives `None` for each item on which `work` gets stuck. A thread that only waits for a CPU is not.
/// Each round has more threads, so that many such items take little longer than one.
fn try_each<T: Send + 'static, R: Send + 'static>(
    items: Vec<T>,
    work: fn(T) -> R,
) -> Vec<Option<R>> {
    let mut outcomes = Vec::from_iter(items.iter().map(|_| None));
    let waiting = Arc::new(Mutex::new(VecDeque::from_iter(items.into_iter().enumerate())));
    let mut thread_count = 1;
    while !lock(&waiting).is_empty() {
        let ((done, results), tids) = (mpsc::channel(), Arc::new(Mutex::new(Vec::new())));
        for _ in 0..thread_count {
            let (waiting, done, tids) = (waiting.clone(), done.clone(), tids.clone());
            let run = move || {
                lock(&tids).push(rustix::thread::gettid().as_raw_nonzero().get());
                let next = || lock(&waiting).pop_front();
                while let Some((index, item)) = next()
                    && done.send((index, work(item))).is_ok()
                {}
            };
            if thread::Builder::new().name("trial".into()).spawn(run).is_err() {
                return outcomes;
            }
        }
        drop(done);
        let is_runnable = |tid: &i32| {
            Process::new(*tid).and_then(|task| task.stat()).is_ok_and(|stat| stat.state == 'R')
        };
        let mut blocked = 0;
        while blocked < PATIENCE {
            match results.recv_timeout(CHECK_INTERVAL) {
                Ok((index, outcome)) => (outcomes[index], blocked) = (Some(outcome), 0),
                Err(mpsc::RecvTimeoutError::Disconnected) => break,
                Err(_) => {
                    let tids = lock(&tids);
                    blocked = if tids.is_empty() || tids.iter().any(is_runnable) {
                        0
                    } else {
                        blocked + 1
                    };
                }
            }
        }
        thread_count *= 8;
    }
    outcomes
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn items_that_block_are_left_behind_and_the_rest_are_done() {
        let work = |number: u32| {
            if number.is_multiple_of(2) {
                thread::sleep(Duration::from_secs(3600));
            }
            number
        };
        assert_eq!(try_each(vec![1, 2, 3, 4, 5], work), [Some(1), None, Some(3), None, Some(5)]);
    }
}
