//! What a process's whole stacks say about those that were cut.

use std::ops::Range;
use std::time::Duration;

use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::NodeTime;
use procfs::process::{MMPermissions, Process};
use rustc_hash::FxHashMap;

use crate::stacks::address_space::Place;

/// `_start`, and the two functions of libc between it and `main`.
const START_FRAMES: usize = 3;
const MOST_STARTS: usize = 8;

/// Reading a process's mappings takes its memory lock.
const REREAD_AFTER: Duration = Duration::from_secs(1);

/// The outermost frames of whole stacks. libc has no frame pointers, so a chain of them ends just
/// short of these, and there is only one way on from there.
#[derive(Clone, Default)]
pub struct ThreadStarts(Vec<[Place; START_FRAMES]>);

impl ThreadStarts {
    pub fn note(&mut self, whole: &[Place]) {
        let is_known =
            |start: &[Place; START_FRAMES]| self.0.iter().any(|known| known[1..] == start[1..]);
        if let Some(start) =
            whole.last_chunk().filter(|start| self.0.len() < MOST_STARTS && !is_known(start))
            && whole.len() > START_FRAMES
        {
            self.0.push(*start);
        }
    }

    /// Adds the rest, if the outermost of `places` is one of these frames.
    pub fn complete(&self, places: &mut Vec<Place>) -> bool {
        let rest = self.0.iter().find_map(|start| {
            Some(&start[start.iter().position(|place| Some(place) == places.last())? + 1..])
        });
        rest.map(|rest| places.extend(rest)).is_some()
    }
}

/// Where each thread's stack begins, which says how large a copy would have held it all.
#[derive(Default)]
pub struct StackTops {
    seen: FxHashMap<Tid, u64>,
    main: Option<u64>,
    regions: Vec<Range<u64>>,
    read_at: Option<NodeTime>,
}

impl StackTops {
    pub fn note(&mut self, tid: Tid, top: u64) {
        self.seen.insert(tid, top);
    }

    pub fn forget(&mut self, tid: Tid) {
        self.seen.remove(&tid);
    }

    pub fn depth(&mut self, pid: Pid, tid: Tid, stack_pointer: u64) -> Option<u64> {
        let is_stale = self.read_at.is_none_or(|at| node_now().since(at) > REREAD_AFTER);
        if self.top(pid, tid, stack_pointer).is_none() && is_stale {
            self.read_at = Some(node_now());
            let process = Process::new(pid.0).ok()?;
            self.main = Some(process.stat().ok()?.startstack);
            let writable = process
                .maps()
                .ok()?
                .into_iter()
                .filter(|map| map.perms.contains(MMPermissions::WRITE));
            self.regions = writable.map(|map| map.address.0..map.address.1).collect();
        }
        self.top(pid, tid, stack_pointer)?.checked_sub(stack_pointer)
    }

    fn top(&self, pid: Pid, tid: Tid, stack_pointer: u64) -> Option<u64> {
        let region = || self.regions.iter().find(|region| region.contains(&stack_pointer));
        let mapped = || if pid.0 == tid.0 { self.main } else { region().map(|region| region.end) };
        self.seen.get(&tid).copied().or_else(mapped)
    }
}
