//! The events that follow one process tree: on each CPU, one for samples and one for sideband.
//!
//! Sideband (mappings, names, forks and exits) has an event of its own that is never disabled,
//! because the kernel replays nothing that happened during a pause. It has a ring of its own so
//! that a flood of samples cannot push it out.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd};
use std::time::Duration;

use fleetprof_shared::batch::{Loss, Pid};
use fleetprof_shared::messages::Armed;
use fleetprof_shared::problem::Problem;
use perf_event::events::Software;
use perf_event::{Builder, Clock, ReadFormat, SampleFlag, Sampler};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::denied::{explain, is_denial};
use super::records::{self, Parsed, Record};
use super::ring_size::{RingSize, allowance};
use crate::machine::{kernel_setting, online_cpus};

/// What a collector wants sampled, with stacks.
#[derive(Clone)]
pub struct SampledEvent {
    pub name: &'static str,
    pub builder: Builder<'static>,
    /// What one sample stands for, in the event's unit.
    pub weight: u64,
    pub frequency_hz: u32,
    pub stack_bytes: u32,
}

struct Ring {
    sampler: Sampler,
    cpu: u16,
    /// [`Loss::Ring`] for samples and [`Loss::Sideband`] for sideband.
    overflow: Loss,
    lost_so_far: u64,
    /// Every task has gone. Polling such a ring would spin.
    hung_up: bool,
}

pub struct Events {
    rings: Vec<Ring>,
}

/// What to ask of the kernel, lowered step by step until it agrees.
#[derive(Clone, Copy)]
struct Request {
    kernel_time: bool,
    count_lost: bool,
    ring: RingSize,
}

enum Refusal {
    Open(io::Error),
    Map(io::Error),
}

impl Events {
    /// Opens on `pid` and all its later threads and children, with sampling disabled.
    pub fn open(
        pid: Pid,
        event: &SampledEvent,
        siblings: usize,
        armed: &mut Armed,
    ) -> Result<Self, Problem> {
        let cpus = online_cpus()?;
        let allowance = allowance(cpus.len(), siblings);
        let ring = RingSize::wanted(event.frequency_hz, event.stack_bytes, cpus.len(), allowance);
        let mut request = Request { kernel_time: true, count_lost: true, ring };
        let rings = loop {
            match open_rings(pid, event, &cpus, request) {
                Ok(rings) => break rings,
                Err(Refusal::Open(error)) if request.kernel_time && is_denial(&error) => {
                    request.kernel_time = false;
                }
                // PERF_FORMAT_LOST came with Linux 6.0.
                Err(Refusal::Open(error))
                    if request.count_lost && error.raw_os_error() == Some(libc::EINVAL) =>
                {
                    request.count_lost = false;
                }
                Err(Refusal::Open(error)) => {
                    return Err(explain(&error, kernel_setting("perf_event_paranoid")));
                }
                Err(Refusal::Map(error)) => {
                    request.ring = request.ring.halved().ok_or_else(|| {
                        Problem::failure(format!(
                            "cannot lock memory for even the smallest sample buffers ({error}); \
                             raise `ulimit -l` or kernel.perf_event_mlock_kb"
                        ))
                    })?;
                }
            }
        };
        armed.kernel_visible = request.kernel_time;
        armed.frequency_hz = event.frequency_hz;
        if request.ring.is_cramped() {
            armed.warnings.push(format!(
                "sample buffers are only {} KiB for each CPU, so samples may be lost; raise \
                 `ulimit -l` or kernel.perf_event_mlock_kb",
                request.ring.samples / 1024
            ));
        }
        Ok(Self { rings })
    }

    pub fn set_sampling(&mut self, on: bool) -> io::Result<()> {
        let mut rings = self.rings.iter_mut().filter(|ring| ring.overflow == Loss::Ring);
        rings.try_for_each(|ring| if on { ring.sampler.enable() } else { ring.sampler.disable() })
    }

    /// Sleeps until a ring is a quarter full, `wake` is readable, or the time is up.
    pub fn wait(&mut self, wake: BorrowedFd<'_>, patience: Duration) -> io::Result<()> {
        let live = self.rings.iter().filter(|ring| !ring.hung_up);
        let descriptors = live.map(Ring::descriptor).chain([wake]);
        let mut polled: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match poll(&mut polled, Timespec::try_from(patience).ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => {}
            Err(error) => return Err(error.into()),
        }
        let hung_up: Vec<_> =
            polled.iter().map(|fd| fd.revents().contains(PollFlags::HUP)).collect();
        let live = self.rings.iter_mut().filter(|ring| !ring.hung_up);
        live.zip(hung_up).for_each(|(ring, hung_up)| ring.hung_up = hung_up);
        Ok(())
    }

    /// Empties every ring. Records come out ring by ring, not in order of time.
    pub fn drain(&mut self, mut keep: impl FnMut(Record), losses: &mut Vec<(Loss, u64)>) {
        for ring in &mut self.rings {
            while let Some(raw) = ring.sampler.next_record() {
                match records::parse(raw.ty(), raw.misc(), &raw.to_contiguous(), ring.cpu) {
                    Some(Parsed::Record(record)) => keep(record),
                    Some(Parsed::Lost(count)) => {
                        ring.lost_so_far += count;
                        losses.push((ring.overflow, count));
                    }
                    Some(Parsed::Throttled) => losses.push((Loss::Throttle, 1)),
                    Some(Parsed::Irrelevant) => {}
                    None => losses.push((ring.overflow, 1)),
                }
            }
        }
    }

    /// The kernel announces a loss only with the next record, so one at the very end must be read.
    pub fn final_losses(&mut self, losses: &mut Vec<(Loss, u64)>) {
        for ring in &mut self.rings {
            let total = ring.sampler.read_full().ok().and_then(|counts| counts.lost());
            losses.push((ring.overflow, total.unwrap_or(0).saturating_sub(ring.lost_so_far)));
        }
    }
}

impl Ring {
    #[expect(unsafe_code)]
    fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the sampler owns the descriptor, and the borrow is tied to it.
        unsafe { BorrowedFd::borrow_raw(self.sampler.as_raw_fd()) }
    }
}

fn open_rings(
    pid: Pid,
    event: &SampledEvent,
    cpus: &[u16],
    request: Request,
) -> Result<Vec<Ring>, Refusal> {
    let mut samples = event.builder.clone();
    samples
        .sample(SampleFlag::REGS_USER | SampleFlag::STACK_USER)
        .sample_regs_user(records::REGISTER_MASK)
        .sample_stack_user(event.stack_bytes)
        .exclude_kernel(!request.kernel_time);
    let mut sideband = Builder::new(Software::DUMMY);
    // `mmap2` alone selects the format but switches nothing on.
    sideband
        .enabled(true)
        .mmap(true)
        .mmap2(true)
        .comm(true)
        .comm_exec(true)
        .task(true)
        .sample_id_all(true);

    let mut rings = Vec::new();
    let kinds = [
        (samples, Loss::Ring, request.ring.samples),
        (sideband, Loss::Sideband, request.ring.sideband()),
    ];
    for (mut builder, overflow, bytes) in kinds {
        builder
            .observe_pid(pid.0)
            .inherit(true)
            .sample(SampleFlag::TID | SampleFlag::TIME)
            // The one clock that PMU interrupts can read and that user space can too.
            .clockid(Clock::MONOTONIC)
            .read_format(if request.count_lost { ReadFormat::LOST } else { ReadFormat::empty() })
            .wakeup_watermark(bytes / 4);
        // The kernel maps no ring for an inherited event unless it is bound to one CPU.
        for &cpu in cpus {
            let counter = builder.one_cpu(cpu.into()).build().map_err(Refusal::Open)?;
            let sampler = counter.sampled(bytes).map_err(Refusal::Map)?;
            rings.push(Ring { sampler, cpu, overflow, lost_so_far: 0, hung_up: false });
        }
    }
    Ok(rings)
}
