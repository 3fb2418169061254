//! One program image in one process, from its fork or exec to its exit or next exec.

use std::cell::RefCell;
use std::rc::Rc;

use fleetprof_shared::batch::{Pid, Rank, Tid};
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashMap;

use super::address_space::AddressSpace;
use super::names::{Generated, MapFolder};
use super::unwind::{StackTops, ThreadStarts};
use crate::perf::StackSample;
use crate::target::Residence;

#[derive(Default)]
pub struct Thread {
    pub name: Option<String>,
    /// For each CPU and event, the one source whose samples count.
    sources: FxHashMap<(u16, u32), u64>,
}

impl Thread {
    pub fn named(name: Option<String>) -> Self {
        Self { name, ..Self::default() }
    }

    /// A thread born during an attach can both inherit an event and be given its own.
    pub fn is_duplicate(&mut self, sample: &StackSample) -> bool {
        *self.sources.entry((sample.cpu, sample.event)).or_insert(sample.source) != sample.source
    }
}

#[derive(Default)]
pub struct Process {
    pub pid: Pid,
    pub parent: Option<Pid>,
    pub began: NodeTime,
    pub name: Option<String>,
    pub threads: FxHashMap<Tid, Thread>,
    /// Shared with the parent until either maps something.
    pub space: Rc<AddressSpace>,
    /// Its birth or exec was seen, or `/proc` was read, and no record has been lost since.
    pub is_described: bool,
    /// A child under `--no-follow-children`, on a kernel that samples it all the same.
    pub is_ignored: bool,
    /// A sample named it before any other record did. Some kernels give that of a wake-up the pid
    /// of whoever was running, so it may be no part of the target.
    pub is_stranger: bool,
    pub is_kernel_thread: bool,
    /// It is inside `exec`, as far as is known.
    pub is_loading: bool,
    /// Once it has been looked up.
    pub residence: Option<Residence>,
    /// Until `is_rank_read` it is what was inherited, which stands if the process goes too soon.
    pub rank: Option<Rank>,
    pub is_rank_read: bool,
    pub own_code: Option<Rc<RefCell<Generated>>>,
    pub inherited_code: Option<Rc<RefCell<Generated>>>,
    pub stack_tops: StackTops,
    pub thread_starts: ThreadStarts,
}

impl Process {
    pub fn thread_name(&self, tid: Tid) -> Option<&str> {
        self.threads.get(&tid)?.name.as_deref()
    }

    pub fn rename(&mut self, tid: Tid, name: String) {
        if tid.0 == self.pid.0 {
            self.name = Some(name.clone());
        }
        self.threads.entry(tid).or_default().name = Some(name);
    }

    /// The kernel sends no mapping records for a child.
    pub fn child(&self, pid: Pid, began: NodeTime, name: Option<String>) -> Self {
        Self {
            pid,
            parent: Some(self.pid),
            began,
            name,
            space: self.space.clone(),
            is_described: self.is_described,
            is_kernel_thread: self.is_kernel_thread,
            rank: self.rank,
            is_rank_read: self.is_rank_read,
            inherited_code: self.own_code.clone().or(self.inherited_code.clone()),
            thread_starts: self.thread_starts.clone(),
            ..Self::default()
        }
    }

    /// Whether the sample is from inside `exec`, where the old stack has gone.
    pub fn is_starting(&mut self, sample: &StackSample) -> bool {
        let has_run = sample.kernel_chain.is_empty()
            || !sample.stack.is_empty()
            || sample.user_chain.len() > 1;
        self.is_loading &= !has_run;
        self.is_loading
    }

    pub fn generated(&mut self) -> &Rc<RefCell<Generated>> {
        self.generated_in(None)
    }

    /// The first call takes hold of the folder for its perf map, unless that was done earlier.
    pub fn generated_in(&mut self, folder: Option<MapFolder>) -> &Rc<RefCell<Generated>> {
        self.own_code.get_or_insert_with(|| {
            let folder = folder.or_else(|| MapFolder::of(self.pid));
            Rc::new(Generated::new(folder, self.began, self.inherited_code.take()).into())
        })
    }

    pub fn has_jit_map(&self) -> bool {
        self.own_code.as_ref().is_some_and(|code| code.borrow().has_map())
    }
}
