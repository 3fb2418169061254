//! How large each CPU's rings should be.

use rustix::param::page_size;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use super::{Channel, Registers};
use crate::machine::kernel_setting;

const KIB: usize = 1024;
/// Small samples need less, but the ring for sideband is sized from this too.
const ROOMY: usize = 2 * KIB * KIB;
const LARGEST: usize = 8 * KIB * KIB;
const LARGEST_TOTAL: usize = 256 * KIB * KIB;

const REGISTERS_AND_CHAIN: usize = size_of::<Registers>() + 248;

/// Below this many samples a ring overflows whenever the agent waits its turn for a CPU.
const COMFORTABLE_SAMPLES: usize = 12;

/// What a recording will write on each CPU.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Demand {
    pub samples_per_second: u32,
    pub stack_bytes: u32,
    pub has_switches: bool,
    pub has_wait_stacks: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct RingSize {
    /// A power of two.
    pub samples: usize,
    sample_bytes: usize,
    demand: Demand,
}

impl RingSize {
    /// Room for half a second: waking up is most of what a sample costs.
    pub fn wanted(demand: Demand, cpus: usize, allowance: usize) -> Self {
        // The ring pays for the whole stack copy, however little of it was there.
        let sample_bytes = demand.stack_bytes as usize + REGISTERS_AND_CHAIN;
        let samples =
            (demand.samples_per_second as usize / 2).max(4 * COMFORTABLE_SAMPLES) * sample_bytes;
        let mut size = Self {
            samples: samples.next_power_of_two().clamp(ROOMY, LARGEST),
            sample_bytes,
            demand,
        };
        while size.locked_bytes() * cpus > allowance.min(LARGEST_TOTAL) {
            let Some(smaller) = size.halved() else { break };
            size = smaller;
        }
        size
    }

    pub fn halved(self) -> Option<Self> {
        let samples = self.samples / 2;
        (samples >= (2 * self.sample_bytes).max(32 * KIB)).then_some(Self { samples, ..self })
    }

    /// Powers of two, and at least a page, whatever its size.
    pub fn each(self) -> impl Iterator<Item = (Channel, usize)> {
        let Demand { samples_per_second, has_switches, has_wait_stacks, .. } = self.demand;
        let rings = [
            (samples_per_second > 0).then_some((Channel::Samples, self.samples)),
            Some((Channel::Sideband, (self.samples / 8).clamp(16 * KIB, 512 * KIB))),
            has_wait_stacks.then_some((Channel::WaitStacks, self.samples)),
            has_switches.then_some((Channel::Switches, self.samples / 2)),
        ];
        rings.into_iter().flatten().map(|(channel, bytes)| (channel, bytes.max(page_size())))
    }

    /// How full a ring of so many `bytes` gets before it wakes the agent.
    pub fn watermark(self, channel: Channel, bytes: usize) -> usize {
        let a_second = self.demand.samples_per_second as usize * self.sample_bytes;
        match channel {
            // A new binary must be opened before its process can exit.
            Channel::Sideband => 1,
            // The other half lasts long enough for an agent that is kept waiting.
            Channel::Samples if bytes / 2 >= a_second / 5 => bytes / 2,
            _ => bytes / 4,
        }
    }

    pub fn is_cramped(self) -> bool {
        self.demand.samples_per_second > 0 && self.samples < COMFORTABLE_SAMPLES * self.sample_bytes
    }

    fn locked_bytes(self) -> usize {
        self.each().map(|(_, bytes)| bytes + page_size()).sum()
    }
}

/// The memory that this agent may lock, if it leaves its siblings their share of the per-user part.
pub fn allowance(cpus: usize, siblings: usize) -> usize {
    let may_lock =
        capabilities(None).is_ok_and(|held| held.effective.contains(CapabilitySet::IPC_LOCK));
    match getrlimit(Resource::Memlock).current {
        Some(own) if !may_lock && kernel_setting("perf_event_paranoid") != Some(-1) => {
            let per_cpu = kernel_setting("perf_event_mlock_kb").unwrap_or(516) as usize * KIB;
            (own as usize).saturating_add(per_cpu * cpus / siblings)
        }
        _ => usize::MAX,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rings_shrink_evenly_to_the_allowance_but_always_hold_two_samples() {
        let demand = Demand { samples_per_second: 999, stack_bytes: 16_384, ..Demand::default() };
        let samples = |cpus, allowance| RingSize::wanted(demand, cpus, allowance).samples;
        assert_eq!(samples(2, usize::MAX), 8192 * KIB);
        assert_eq!(samples(64, 64 * 516 * KIB), 256 * KIB);
        assert_eq!(samples(256, usize::MAX), 512 * KIB);
        assert_eq!(samples(2, 0), 64 * KIB);
    }
}
