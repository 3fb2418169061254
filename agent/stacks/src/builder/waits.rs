//! The builder's support for waits: thread lookups, and stacks whose weight is known only later.

use fleetprof_core::batch::{KERNEL_MODULE, Pid, SampleTag, StackStatus, Tid, YIELDING};
use fleetprof_core::time::NodeTime;

use super::{SampleInfo, StackBuilder};
use crate::itt::IttHooks;
use crate::location::{Location, UNKNOWN};
use crate::records::StackSample;
use crate::scope::TargetOrigin;

/// How many threads are asked for their affinity. Any more most likely have the same.
const MAX_THREADS_QUERIED: usize = 1024;

/// A stack that is not interned, and so stays valid across segments.
#[derive(PartialEq, Eq, Hash)]
pub struct UnwoundStack {
    pub(super) locations: Vec<Location>,
    status: StackStatus,
}

/// The outermost frames of a whole stack, which identify the thread's entry function.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StackRoot([Location; 3]);

/// The stack of a sample that is in a batch. It can be used again until the segment ends.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct SampledStack {
    segment: u32,
    id: u32,
}

impl UnwoundStack {
    pub fn root(&self) -> Option<StackRoot> {
        let frames = self.locations.last_chunk()?;
        (self.status == StackStatus::Complete).then_some(StackRoot(*frames))
    }
}

impl<I: IttHooks> StackBuilder<I> {
    /// Whether a thread is a kernel thread, or `None` unless it is a live thread of the target.
    pub fn followed_thread_is_kernel(&mut self, pid: Pid, tid: Tid, at: NodeTime) -> Option<bool> {
        if pid.0 <= 0 || self.launching.contains(&pid) {
            return None;
        }
        // With per-thread events, a process that has had no record is a child without events.
        if matches!(self.scope.origin, TargetOrigin::Cpus { .. }) {
            self.refresh(pid, at);
        }
        let process = self.processes.find(pid)?;
        (!process.is_ignored && process.threads.contains_key(&tid))
            .then_some(process.is_kernel_thread)
    }

    pub fn threads(&self) -> impl Iterator<Item = (Pid, Tid)> {
        self.processes
            .iter()
            .flat_map(|process| process.threads.keys().map(|tid| (process.pid, *tid)))
    }

    /// Counts the CPUs that the target may use. The next batch has the highest count.
    pub fn read_allowed_cpus(&mut self) {
        let threads = self.threads().filter(|(pid, _)| !self.launching.contains(pid));
        let tids = Vec::from_iter(threads.map(|(_, tid)| tid).take(MAX_THREADS_QUERIED));
        self.pending.allowed_cpus = self.pending.allowed_cpus.max(self.host.allowed_cpus(&tids));
    }

    pub fn process_name(&self, pid: Pid) -> Option<String> {
        self.processes.find(pid)?.name.clone()
    }

    /// `kernel` has kernel frames to put innermost, each as a function name and an offset.
    pub fn unwind_stack(
        &mut self,
        pid: Pid,
        tid: Tid,
        sample: &StackSample,
        kernel: &[(String, u64)],
    ) -> UnwoundStack {
        self.refresh(pid, self.applied_until);
        let status = self.unwind(pid, tid, sample);
        let location = |(name, offset): &(String, u64)| {
            Location::new(self.modules.function(KERNEL_MODULE, &name.as_str().into()), *offset)
        };
        let locations = kernel.iter().map(location).chain(self.unwinder.locations.iter().copied());
        UnwoundStack { locations: locations.collect(), status }
    }

    pub fn add_wait(&mut self, row: SampleInfo, stack: Option<&UnwoundStack>, is_resumed: bool) {
        let unknown = (&[UNKNOWN][..], StackStatus::Unknown);
        let (locations, status) = stack.map_or(unknown, |stack| (&stack.locations, stack.status));
        self.add_row(row, locations, status, SampleTag { is_resumed, ..SampleTag::default() });
    }

    pub fn add_wait_on(&mut self, row: SampleInfo, stack: Option<SampledStack>, is_resumed: bool) {
        match stack.filter(|stack| stack.segment == self.segment) {
            Some(SampledStack { id, .. }) => {
                self.add_interned_row(row, id, SampleTag { is_resumed, ..SampleTag::default() })
            }
            None => self.add_wait(row, None, is_resumed),
        }
    }

    /// The stack of the last row, if that is a sample from this time.
    pub fn stack_sampled_at(&self, time: NodeTime) -> Option<SampledStack> {
        let last = self.interner.batch.samples.last().filter(|last| last.time == time)?;
        Some(SampledStack { segment: self.segment, id: last.stack })
    }

    pub fn yielding_stack(&mut self) -> UnwoundStack {
        let location = Location::new(self.modules.function(YIELDING, &YIELDING.into()), 0);
        UnwoundStack { locations: vec![location], status: StackStatus::Unknown }
    }
}
