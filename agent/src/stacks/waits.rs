//! What following waits needs: threads by name, and stacks that are kept until their weight is known.

use fleetprof_shared::batch::{KERNEL_MODULE, Pid, Sample, StackStatus, Tag, Tid};
use fleetprof_shared::time::NodeTime;

use super::StackBuilder;
use super::address_space::Place;
use super::modules::UNKNOWN;
use crate::perf::StackSample;

/// It belongs to no segment, so it can outlast one.
#[derive(PartialEq, Eq, Hash)]
pub struct Stack {
    places: Vec<Place>,
    status: StackStatus,
}

/// The outermost frames of a whole stack, which reach into the thread's own first function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Root([Place; 3]);

impl Stack {
    pub fn root(&self) -> Option<Root> {
        self.places
            .last_chunk()
            .filter(|_| self.status == StackStatus::Complete)
            .map(|it| Root(*it))
    }
}

impl StackBuilder {
    /// Whether it is a kernel thread, if it is a living thread of the target.
    pub fn follows(&mut self, pid: Pid, tid: Tid, at: NodeTime) -> Option<bool> {
        if pid.0 <= 0 || self.launching.contains(&pid) {
            return None;
        }
        // With events on threads, one that no record has introduced is a child that has none.
        if matches!(self.scope.origin, super::Origin::Cpus { .. }) {
            self.processes.describe(pid, at, &mut self.modules);
        }
        let process = self.processes.find(pid)?;
        (!process.is_ignored && process.threads.contains_key(&tid))
            .then_some(process.is_kernel_thread)
    }

    pub fn threads(&mut self) -> Vec<(Pid, Tid)> {
        let each = self.processes.each().map(|process| &*process);
        each.flat_map(|process| process.threads.keys().map(|tid| (process.pid, *tid))).collect()
    }

    pub fn process_name(&self, pid: Pid) -> Option<String> {
        self.processes.find(pid)?.name.clone()
    }

    /// `kernel` has frames to go on top, each a name and an offset.
    pub fn stack_of(
        &mut self,
        pid: Pid,
        tid: Tid,
        sample: &StackSample,
        kernel: &[(String, u64)],
    ) -> Stack {
        self.processes.describe(pid, self.applied_until, &mut self.modules);
        let status = self.unwind(pid, tid, sample);
        let place = |(name, offset): &(String, u64)| {
            Place::new(self.modules.function(KERNEL_MODULE, &name.as_str().into()), *offset)
        };
        Stack {
            places: kernel.iter().map(place).chain(self.unwinder.places.iter().copied()).collect(),
            status,
        }
    }

    pub fn add_wait(
        &mut self,
        (pid, tid, cpu): (Pid, Tid, u16),
        event: u32,
        stack: Option<&Stack>,
        (time, weight): (NodeTime, u64),
        is_resumed: bool,
    ) {
        let (places, status) =
            stack.map_or((&[UNKNOWN][..], StackStatus::Unknown), |it| (&it.places, it.status));
        let sample = Sample {
            time,
            cpu,
            thread: self.intern_thread(pid, tid),
            event: self.interner.event(event, &self.scope.events[event as usize]),
            weight,
            stack: self.interner.stack(places, status, &mut self.modules),
            running: 0,
        };
        self.interner.add_sample(sample, Tag { is_resumed, ..Tag::default() });
    }
}
