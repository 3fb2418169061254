//! The rings of one recording. They belong to idle events on the agent itself, so they outlive
//! whichever threads, cgroups and CPUs write to them.

use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::time::Duration;

use fleetprof_shared::batch::{Account, Loss};
use fleetprof_shared::plan::StackMode;
use fleetprof_shared::problem::Problem;
use perf_event::events::Software;
use perf_event::{Builder, Clock, Sampler};
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::denied::explain;
use super::records::{self, Parsed, Record};
use super::ring_size::{RingSize, allowance};
use super::{SampledEvent, Totals, descriptor};
use crate::machine::kernel_setting;

const HEADER_BYTES: usize = 8;

/// A mapping with a path of some hundreds of bytes.
const LONGEST_SIDEBAND: usize = 1024;

struct Ring {
    sampler: Sampler,
    bytes: usize,
    cpu: u16,
    /// [`Loss::Ring`] for samples and [`Loss::Sideband`] for sideband.
    overflow: Loss,
    lost_so_far: u64,
}

pub struct Rings {
    rings: Vec<Ring>,
    stacks: StackMode,
}

/// Where the events on one CPU send their records.
pub(super) struct Outlet {
    pub cpu: u16,
    pub samples: OwnedFd,
    pub sideband: OwnedFd,
}

enum Refusal {
    Open(io::Error),
    Map(io::Error),
}

impl Rings {
    pub fn open(
        event: &SampledEvent,
        cpus: &[u16],
        siblings: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Problem> {
        let copied = if event.stacks == StackMode::Dwarf { event.stack_bytes } else { 0 };
        let allowance = allowance(cpus.len(), siblings);
        let mut size = RingSize::wanted(event.frequency_hz, copied, cpus.len(), allowance);
        let rings = loop {
            match open_all(cpus, size) {
                Ok(rings) => break rings,
                Err(Refusal::Open(error)) => {
                    return Err(explain(&error, kernel_setting("perf_event_paranoid")));
                }
                Err(Refusal::Map(error)) => {
                    size = size.halved().ok_or_else(|| {
                        Problem::failure(format!(
                            "cannot lock memory for even the smallest sample buffers ({error}); \
                             raise `ulimit -l` or kernel.perf_event_mlock_kb"
                        ))
                    })?;
                }
            }
        };
        if size.is_cramped() {
            warnings.push(format!(
                "sample buffers are only {} KiB for each CPU, so samples may be lost; raise \
                 `ulimit -l` or kernel.perf_event_mlock_kb",
                size.samples / 1024
            ));
        }
        Ok(Self { rings, stacks: event.stacks })
    }

    pub(super) fn outlets(&self) -> io::Result<Vec<Outlet>> {
        let copy = |ring: &Ring| descriptor(&ring.sampler).try_clone_to_owned();
        let outlet = |[samples, sideband]: &[Ring; 2]| {
            Ok(Outlet { cpu: samples.cpu, samples: copy(samples)?, sideband: copy(sideband)? })
        };
        self.rings.as_chunks().0.iter().map(outlet).collect()
    }

    /// Sleeps until a ring of samples is a quarter full, `wake` is readable, or the time is up.
    /// With `for_sideband`, any sideband record ends the sleep too.
    pub fn wait(
        &self,
        wake: BorrowedFd<'_>,
        patience: Duration,
        for_sideband: bool,
    ) -> io::Result<()> {
        let rings = self.rings.iter().filter(|ring| for_sideband || ring.overflow == Loss::Ring);
        let descriptors = rings.map(|ring| descriptor(&ring.sampler)).chain([wake]);
        let mut polled: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match poll(&mut polled, Timespec::try_from(patience).ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Empties every ring. Records come out ring by ring, not in order of time.
    /// Returns whether sideband may have been lost, which the kernel admits only with the next record.
    pub fn drain(&mut self, mut keep: impl FnMut(Record), account: &mut Account) -> bool {
        let mut lacks_sideband = false;
        for ring in &mut self.rings {
            let (mut lost, mut bytes) = (0, 0);
            while let Some(raw) = ring.sampler.next_record() {
                let body = raw.to_contiguous();
                bytes += HEADER_BYTES + body.len();
                match records::parse(raw.ty(), raw.misc(), &body, ring.cpu, self.stacks) {
                    Some(Parsed::Record(record)) => keep(record),
                    Some(Parsed::Lost(count)) => lost += count,
                    Some(Parsed::Throttled) => account.lose(Loss::Throttle, 1),
                    Some(Parsed::Irrelevant) => {}
                    None => lost += 1,
                }
            }
            ring.count_lost(lost, account);
            lacks_sideband |= ring.overflow == Loss::Sideband
                && (lost > 0 || bytes + LONGEST_SIDEBAND > ring.bytes);
        }
        lacks_sideband
    }

    /// The kernel announces a loss only with the next record, so one at the very end must be read.
    pub fn final_losses(&mut self, totals: &Totals, account: &mut Account) {
        for ring in &mut self.rings {
            let total = totals.lost.get(&(ring.cpu, ring.overflow)).copied().unwrap_or(0);
            ring.count_lost(total.saturating_sub(ring.lost_so_far), account);
        }
    }
}

impl Ring {
    fn count_lost(&mut self, count: u64, account: &mut Account) {
        self.lost_so_far += count;
        account.lose(self.overflow, count);
        if count > 0 && self.overflow == Loss::Ring {
            account.ring_losses.push((self.cpu, count));
        }
    }
}

fn open_all(cpus: &[u16], size: RingSize) -> Result<Vec<Ring>, Refusal> {
    let mut owner = Builder::new(Software::DUMMY);
    owner.observe_pid(std::process::id() as i32).clockid(Clock::MONOTONIC);
    // A new binary must be opened before its process can exit, so sideband wakes us at once.
    let kinds =
        [(Loss::Ring, size.samples, size.samples / 4), (Loss::Sideband, size.sideband(), 1)];
    let mut rings = Vec::new();
    for &cpu in cpus {
        for (overflow, bytes, watermark) in kinds {
            let event = owner.one_cpu(cpu.into()).wakeup_watermark(watermark).build();
            let sampler = event.map_err(Refusal::Open)?.sampled(bytes).map_err(Refusal::Map)?;
            rings.push(Ring { sampler, bytes, cpu, overflow, lost_so_far: 0 });
        }
    }
    Ok(rings)
}
