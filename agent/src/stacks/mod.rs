//! From ordered records to interned stacks: address spaces over time, binaries and unwinding.

mod address_space;
mod binaries;
mod held_file;
mod intern;
mod processes;
mod unwind;
mod unwind_tables;

use std::fs::File;
use std::sync::Arc;

use fleetprof_shared::batch::{Batch, Pid, Sample};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::messages::ProcessInfo;

use crate::perf::{Change, Record};
use binaries::Binaries;
use intern::Interner;
use processes::Processes;
use unwind::Unwinder;

pub struct StackBuilder {
    event: &'static str,
    weight: u64,
    /// Until its `exec`, the launched process is still running our own code.
    launching: Option<Pid>,
    processes: Processes,
    binaries: Binaries,
    unwinder: Unwinder,
    interner: Interner,
}

impl StackBuilder {
    pub fn new(launched: Pid, event: &'static str, weight: u64) -> Self {
        Self {
            event,
            weight,
            launching: Some(launched),
            processes: Processes::default(),
            binaries: Binaries::default(),
            unwinder: Unwinder::default(),
            interner: Interner::default(),
        }
    }

    /// Records must come in order of time.
    pub fn apply(&mut self, Record { time, pid, tid, change }: Record) {
        match change {
            Change::Sampled(_) if self.launching == Some(pid) => {}
            Change::Sampled(sample) => {
                let process = self.processes.get(pid);
                let space = process.map(|process| process.space());
                let (places, status) = self.unwinder.unwind(&sample, space, &mut self.binaries);
                let sample = Sample {
                    time,
                    cpu: sample.cpu,
                    thread: self.interner.thread(pid, tid, process),
                    event: self.interner.event(self.event),
                    weight: self.weight,
                    stack: self.interner.stack(places, status, &mut self.binaries),
                };
                self.interner.add_sample(sample);
            }
            Change::Mapped(mapping) => {
                let binary = self.binaries.identify(pid, &mapping);
                self.processes.map(pid, &mapping, binary);
            }
            Change::Executed(name) => {
                self.launching.take_if(|launched| *launched == pid);
                self.processes.exec(pid, name);
            }
            Change::Renamed(name) => self.processes.rename(pid, tid, name),
            Change::Forked { parent, parent_thread } => {
                self.processes.fork(pid, tid, parent, parent_thread)
            }
            Change::Exited => self.processes.exit(pid, tid),
        }
    }

    /// The samples and dictionary entries since the last batch.
    pub fn take_batch(&mut self) -> Batch {
        self.interner.take_batch()
    }

    /// The files that batches have named since the last call.
    pub fn take_named_files(&mut self) -> Vec<(Digest, Arc<File>)> {
        self.binaries.take_named_files()
    }

    pub fn waiting_samples(&self) -> usize {
        self.interner.waiting_samples()
    }

    pub fn dictionary_entries(&self) -> usize {
        self.interner.entries()
    }

    /// Call straight after [`Self::take_batch`].
    pub fn start_segment(&mut self) {
        self.interner = Interner::default();
    }

    pub fn live_processes(&self) -> Vec<ProcessInfo> {
        self.processes.list()
    }
}
