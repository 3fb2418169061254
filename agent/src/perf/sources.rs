//! The events that write to the rings: for each subject and CPU, one for samples and one for
//! sideband. Sideband is never disabled, because the kernel replays nothing from a pause.

use std::collections::BTreeMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsRawFd, OwnedFd};

use fleetprof_shared::batch::{Loss, Tid};
use fleetprof_shared::plan::StackMode;
use fleetprof_shared::problem::Problem;
use perf_event::events::Software;
use perf_event::{Builder, Clock, Counter, ReadFormat, SampleFlag};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::ioctl::{IntegerSetter, Opcode, ioctl, opcode};

use super::denied::{explain, is_denial};
use super::rings::Outlet;
use super::{Rings, descriptor, registers};
use crate::machine::kernel_setting;

const SET_OUTPUT: Opcode = opcode::none(b'$', 5);

/// What a collector wants sampled, with stacks.
#[derive(Clone)]
pub struct SampledEvent {
    pub name: &'static str,
    pub builder: Builder<'static>,
    /// What one sample stands for, in the event's unit.
    pub weight: u64,
    pub frequency_hz: u32,
    pub stacks: StackMode,
    pub stack_bytes: u32,
}

#[derive(Clone, Copy)]
pub enum Subject<'a> {
    /// With the threads, and perhaps the processes, that it starts from now on.
    Thread(Tid),
    /// With the cgroups under it.
    Cgroup(&'a File),
    Machine,
}

/// What the kernel has counted since the events were opened.
#[derive(Clone, Debug, Default)]
pub struct Totals {
    /// Of the sampled event, while it was enabled, whether or not a sample fell due.
    pub count: u64,
    /// By CPU and ring.
    pub lost: BTreeMap<(u16, Loss), u64>,
}

struct Source {
    cpu: u16,
    samples: Counter,
    sideband: Counter,
}

pub struct Sources {
    samples: Builder<'static>,
    sideband: Builder<'static>,
    outlets: Vec<Outlet>,
    open: Vec<Source>,
    closed: Totals,
    is_sampling: bool,
    pub sees_kernel: bool,
    /// Whether events pass to child processes. Before Linux 5.13 they do even if that is unwanted.
    pub reaches_children: bool,
}

impl Sources {
    /// Finds out, on the agent itself, how much this kernel and our privileges allow.
    pub fn new(
        event: &SampledEvent,
        rings: &Rings,
        follow_children: bool,
    ) -> Result<Self, Problem> {
        let refusal = |error| explain(&error, kernel_setting("perf_event_paranoid"));
        let mut this = Self {
            samples: sample_builder(event),
            sideband: sideband_builder(),
            outlets: rings.outlets().map_err(refusal)?,
            open: Vec::new(),
            closed: Totals::default(),
            is_sampling: false,
            sees_kernel: true,
            reaches_children: follow_children,
        };
        let mut with_kernel = this.samples.clone();
        match with_kernel.include_kernel().exclude_callchain_kernel(false).build() {
            Ok(_) => this.samples = with_kernel,
            Err(error) if is_denial(&error) => this.sees_kernel = false,
            Err(error) => return Err(refusal(error)),
        }
        this.samples.build().map_err(refusal)?;
        // It came with Linux 6.0.
        if this.sideband.clone().read_format(ReadFormat::LOST).build().is_ok() {
            this.samples.read_format(ReadFormat::LOST);
            this.sideband.read_format(ReadFormat::LOST);
        }
        this.reaches_children |=
            this.sideband.clone().inherit(true).inherit_thread(true).build().is_err();
        Ok(this)
    }

    pub fn cpus(&self) -> Vec<u16> {
        self.outlets.iter().map(|outlet| outlet.cpu).collect()
    }

    /// What [`Self::add`] takes for one subject on all CPUs.
    pub fn descriptors_each(&self) -> usize {
        2 * self.outlets.len()
    }

    pub fn add(&mut self, subject: Subject<'_>) -> io::Result<()> {
        self.cpus().into_iter().try_for_each(|cpu| self.add_on(subject, cpu))
    }

    pub fn add_on(&mut self, subject: Subject<'_>, cpu: u16) -> io::Result<()> {
        let outlet = self.outlets.iter().find(|outlet| outlet.cpu == cpu);
        let outlet = outlet.ok_or_else(|| io::Error::other("it has no sample buffer"))?;
        let open = |builder: &Builder<'static>, ring: &OwnedFd| {
            let mut builder: Builder<'_> = builder.clone();
            match subject {
                Subject::Thread(tid) => {
                    builder.observe_pid(tid.0).inherit(true).inherit_thread(!self.reaches_children)
                }
                Subject::Cgroup(folder) => builder.observe_cgroup(folder).exclude_idle(true),
                Subject::Machine => builder.any_pid().exclude_idle(true),
            };
            let event = builder.one_cpu(cpu.into()).build()?;
            set_output(&event, ring).map(|()| event)
        };
        let mut source = Source {
            cpu,
            sideband: open(&self.sideband, &outlet.sideband)?,
            samples: open(&self.samples, &outlet.samples)?,
        };
        source.sideband.enable()?;
        if self.is_sampling {
            source.samples.enable()?;
        }
        self.open.push(source);
        Ok(())
    }

    pub fn set_sampling(&mut self, on: bool) -> io::Result<()> {
        self.is_sampling = on;
        let mut events = self.open.iter_mut().map(|source| &mut source.samples);
        events.try_for_each(|event| if on { event.enable() } else { event.disable() })
    }

    pub fn close_on(&mut self, cpu: u16) {
        self.close_where(|source| source.cpu == cpu);
    }

    /// Closes the events of threads that have exited, once all that inherited them have too.
    pub fn close_finished(&mut self) {
        self.close_where(|source| {
            let mut polled = [PollFd::from_borrowed_fd(descriptor(&source.samples), PollFlags::IN)];
            poll(&mut polled, Some(&Timespec::default())).is_ok()
                && polled[0].revents().contains(PollFlags::HUP)
        });
    }

    fn close_where(&mut self, is_done: impl Fn(&Source) -> bool) {
        let done = self.open.extract_if(.., |source| is_done(source));
        done.for_each(|mut source| source.add_to(&mut self.closed));
    }

    /// A system call or two for each event.
    pub fn totals(&mut self) -> Totals {
        let mut totals = self.closed.clone();
        self.open.iter_mut().for_each(|source| source.add_to(&mut totals));
        totals
    }
}

impl Source {
    fn add_to(&mut self, totals: &mut Totals) {
        for (event, ring) in [(&mut self.samples, Loss::Ring), (&mut self.sideband, Loss::Sideband)]
        {
            if let Ok(read) = event.read_full() {
                totals.count += read.count();
                *totals.lost.entry((self.cpu, ring)).or_default() += read.lost().unwrap_or(0);
            }
        }
    }
}

#[expect(unsafe_code)]
fn set_output(event: &Counter, ring: &OwnedFd) -> io::Result<()> {
    // SAFETY: this request takes a descriptor by value, and touches none of our memory.
    Ok(unsafe {
        ioctl(descriptor(event), IntegerSetter::<SET_OUTPUT>::new_usize(ring.as_raw_fd() as usize))
    }?)
}

/// `records.rs` parses exactly these layouts.
fn sample_builder(event: &SampledEvent) -> Builder<'static> {
    let mut builder = event.builder.clone();
    builder.sample(SampleFlag::IP | SampleFlag::TID | SampleFlag::TIME | SampleFlag::ID);
    if event.stacks != StackMode::None {
        builder.sample(SampleFlag::CALLCHAIN).exclude_callchain_kernel(true);
    }
    if event.stacks == StackMode::Dwarf {
        builder
            .sample(SampleFlag::REGS_USER | SampleFlag::STACK_USER)
            .sample_regs_user(registers::SAMPLED_MASK)
            .sample_stack_user(event.stack_bytes);
    }
    // The one clock that PMU interrupts can read and that user space can too.
    builder.clockid(Clock::MONOTONIC).read_format(ReadFormat::empty());
    builder
}

fn sideband_builder() -> Builder<'static> {
    let mut builder = Builder::new(Software::DUMMY);
    // `mmap2` alone selects the format but switches nothing on.
    builder.mmap(true).mmap2(true).comm(true).comm_exec(true).task(true);
    builder.sample(SampleFlag::TID | SampleFlag::TIME).sample_id_all(true);
    builder.clockid(Clock::MONOTONIC).read_format(ReadFormat::empty());
    builder
}
