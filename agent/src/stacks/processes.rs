//! The live processes and threads, as of the last record applied.

use std::rc::Rc;

use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::messages::ProcessInfo;
use rustc_hash::FxHashMap;

use super::address_space::{AddressSpace, Place};
use super::binaries::BinaryId;
use crate::perf::Mapping;

#[derive(Debug, Default)]
pub struct Process {
    name: Option<String>,
    threads: FxHashMap<Tid, Option<String>>,
    /// Shared with the parent until either maps something.
    space: Rc<AddressSpace>,
}

impl Process {
    pub fn name(&self) -> Option<&str> {
        self.name.as_deref()
    }

    pub fn thread_name(&self, tid: Tid) -> Option<&str> {
        self.threads.get(&tid)?.as_deref()
    }

    pub fn space(&self) -> &AddressSpace {
        &self.space
    }
}

#[derive(Default)]
pub struct Processes(FxHashMap<Pid, Process>);

impl Processes {
    pub fn get(&self, pid: Pid) -> Option<&Process> {
        self.0.get(&pid)
    }

    pub fn map(&mut self, pid: Pid, mapping: &Mapping, binary: BinaryId) {
        let space = Rc::make_mut(&mut self.0.entry(pid).or_default().space);
        space.map(mapping.start, mapping.end, Place { binary, offset: mapping.offset });
    }

    /// Whichever thread called `exec` becomes the only one, under the process's own ID.
    pub fn exec(&mut self, pid: Pid, name: String) {
        self.0.remove(&pid);
        self.rename(pid, Tid(pid.0), name);
    }

    pub fn rename(&mut self, pid: Pid, tid: Tid, name: String) {
        let process = self.0.entry(pid).or_default();
        if tid.0 == pid.0 {
            process.name = Some(name.clone());
        }
        process.threads.insert(tid, Some(name));
    }

    pub fn fork(&mut self, pid: Pid, tid: Tid, parent: Pid, parent_thread: Tid) {
        let from = self.0.get(&parent);
        let name = from.and_then(|from| from.thread_name(parent_thread)).map(str::to_owned);
        if pid != parent {
            // The kernel sends no mapping records for a child. This also retires a reused pid.
            let space = from.map(|from| from.space.clone()).unwrap_or_default();
            self.0.insert(pid, Process { name: name.clone(), space, ..Process::default() });
        }
        self.0.entry(pid).or_default().threads.insert(tid, name);
    }

    /// A process outlives its first thread.
    pub fn exit(&mut self, pid: Pid, tid: Tid) {
        if let Some(process) = self.0.get_mut(&pid) {
            process.threads.remove(&tid);
            if process.threads.is_empty() {
                self.0.remove(&pid);
            }
        }
    }

    pub fn list(&self) -> Vec<ProcessInfo> {
        let describe = |(pid, process): (&Pid, &Process)| ProcessInfo {
            pid: pid.0,
            name: process.name.clone().unwrap_or_default(),
            threads: process.threads.len() as u32,
        };
        let mut list: Vec<_> = self.0.iter().map(describe).collect();
        list.sort_by_key(|process| process.pid);
        list
    }
}
