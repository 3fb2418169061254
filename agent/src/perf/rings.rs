//! The rings of one recording. They belong to idle events on the agent itself, so they outlive
//! whichever threads, cgroups and CPUs write to them.

use std::collections::BTreeMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetprof_shared::batch::{Account, Loss};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::{NodeTime, Span};
use perf_event::Sampler;
use rustc_hash::FxHashMap;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::records::{self, Change, Parsed, RECORD_SAMPLE, Record};
use super::ring_size::{Demand, RingSize, allowance};
use super::sources::Totals;
use super::tape::Raw;
use super::thinner::Thinner;
use super::{Channel, Layout, descriptor, dummy, explain};

const HEADER_BYTES: usize = 8;

/// A mapping with a path of some hundreds of bytes.
const LONGEST_SIDEBAND: usize = 1024;

/// By the ID of each event that writes samples.
pub(super) type Layouts = Arc<Mutex<FxHashMap<u64, Layout>>>;

struct Ring {
    sampler: Sampler,
    bytes: usize,
    cpu: u16,
    channel: Channel,
    lost_so_far: u64,
    thinner: Thinner,
}

pub struct Rings {
    rings: Vec<Ring>,
    layouts: Layouts,
}

/// Records that may have been lost, which the kernel admits only with the next one.
#[derive(Default)]
pub struct Gaps {
    pub sideband: bool,
    pub switches: bool,
    /// From the first time that the kernel held samples back to the last.
    pub throttled: Option<Span<NodeTime>>,
}

enum Refusal {
    Open(io::Error),
    Map(io::Error),
}

impl Rings {
    pub fn open(
        demand: Demand,
        cpus: &[u16],
        siblings: usize,
        warnings: &mut Vec<String>,
    ) -> Result<Self, Problem> {
        let allowance = allowance(cpus.len(), siblings);
        let mut size = RingSize::wanted(demand, cpus.len(), allowance);
        let rings = loop {
            match open_all(cpus, size) {
                Ok(rings) => break rings,
                Err(Refusal::Open(error)) => return Err(explain(&error)),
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
        Ok(Self { rings, layouts: Layouts::default() })
    }

    /// Where the events on each CPU send their records.
    pub(super) fn outlets(&self) -> io::Result<BTreeMap<(u16, Channel), OwnedFd>> {
        let outlet = |ring: &Ring| {
            Ok(((ring.cpu, ring.channel), descriptor(&ring.sampler).try_clone_to_owned()?))
        };
        self.rings.iter().map(outlet).collect()
    }

    pub(super) fn layouts(&self) -> Layouts {
        self.layouts.clone()
    }

    /// Sleeps until a ring reaches its watermark, `wake` is readable, or the time is up.
    /// With `for_sideband`, any sideband record ends the sleep too.
    pub fn wait(
        &self,
        wake: BorrowedFd<'_>,
        patience: Duration,
        for_sideband: bool,
    ) -> io::Result<()> {
        let rings =
            self.rings.iter().filter(|ring| for_sideband || ring.channel != Channel::Sideband);
        let descriptors = rings.map(|ring| descriptor(&ring.sampler)).chain([wake]);
        let mut polled: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        match poll(&mut polled, Timespec::try_from(patience).ok().as_ref()) {
            Ok(_) | Err(rustix::io::Errno::INTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }

    /// Empties every ring. Records come out ring by ring, not in order of time. Of the samples, only
    /// `one_in` so many is even parsed.
    pub fn drain(
        &mut self,
        one_in: u32,
        mut keep: impl FnMut(Record),
        account: &mut Account,
    ) -> Gaps {
        let (mut gaps, layouts) = (Gaps::default(), lock(&self.layouts));
        for ring in &mut self.rings {
            let (mut lost, mut spared, mut bytes) = (0, 0, 0);
            let one_in = if ring.channel == Channel::Samples { one_in } else { 1 };
            // A ring that fills as fast as it is read must not starve the rest.
            while bytes < ring.bytes
                && let Some(raw) = ring.sampler.next_record()
            {
                bytes += HEADER_BYTES + raw.len();
                if raw.ty() == RECORD_SAMPLE && !ring.thinner.keeps(one_in) {
                    spared += 1;
                    continue;
                }
                let body = raw.to_contiguous();
                match records::parse(raw.ty(), raw.misc(), &body, ring.cpu, |id| {
                    layouts.get(&id).copied()
                }) {
                    Some(Parsed::Record(mut record)) => {
                        if let Change::Sampled(sample) = &mut record.change {
                            sample.weight = sample.weight.saturating_mul(one_in.into());
                        }
                        keep(record)
                    }
                    Some(Parsed::Lost(count)) => lost += count,
                    Some(Parsed::Throttled { at, begins }) => {
                        account.lose(Loss::Throttle, begins.into());
                        let span = gaps.throttled.get_or_insert(Span::new(at, at));
                        *span = Span::new(span.start.min(at), span.end.max(at));
                    }
                    Some(Parsed::Irrelevant) => {}
                    None => lost += 1,
                }
            }
            ring.count_lost(lost, account);
            account.lose(Loss::Spared, spared);
            let has_gap = lost > 0 || bytes + LONGEST_SIDEBAND > ring.bytes;
            gaps.sideband |= has_gap && ring.channel == Channel::Sideband;
            // One that was written to as it was read has not been full, or will say so in the next round.
            let is_unexplained = lost > 0 || bytes < ring.bytes;
            gaps.switches |= has_gap && is_unexplained && ring.channel == Channel::Switches;
        }
        gaps
    }

    pub(super) fn take_raw(&mut self) -> impl Iterator<Item = Raw> {
        self.rings.iter_mut().flat_map(|ring| {
            std::iter::from_fn(|| {
                let raw = ring.sampler.next_record()?;
                Some((raw.ty(), raw.misc(), ring.cpu, raw.to_vec()))
            })
        })
    }

    /// The kernel announces a loss only with the next record, so one at the very end must be read.
    pub fn final_losses(&mut self, totals: &Totals, account: &mut Account) {
        for ring in &mut self.rings {
            let total = totals.lost.get(&(ring.cpu, ring.channel)).copied().unwrap_or(0);
            ring.count_lost(total.saturating_sub(ring.lost_so_far), account);
        }
    }
}

impl Ring {
    fn count_lost(&mut self, count: u64, account: &mut Account) {
        self.lost_so_far += count;
        match self.channel {
            Channel::Samples => {
                account.lose(Loss::Ring, count);
                account.ring_losses.extend((count > 0).then_some((self.cpu, count)));
            }
            Channel::Sideband => account.lose(Loss::Sideband, count),
            Channel::Switches => account.lose(Loss::Switch, count),
            // Such a wait is still timed, and is counted as thinned.
            Channel::WaitStacks => {}
        }
    }
}

fn open_all(cpus: &[u16], size: RingSize) -> Result<Vec<Ring>, Refusal> {
    let mut owner = dummy();
    owner.observe_pid(std::process::id() as i32);
    let mut rings = Vec::new();
    for &cpu in cpus {
        for (channel, bytes) in size.each() {
            let event =
                owner.one_cpu(cpu.into()).wakeup_watermark(size.watermark(channel, bytes)).build();
            let sampler = event.map_err(Refusal::Open)?.sampled(bytes).map_err(Refusal::Map)?;
            rings.push(Ring {
                sampler,
                bytes,
                cpu,
                channel,
                lost_so_far: 0,
                thinner: Thinner::default(),
            });
        }
    }
    Ok(rings)
}
