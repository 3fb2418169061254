//! Where CPU time goes. It samples `cpu-clock` on every node, so that nodes with and without a
//! PMU compare.

use fleetprof_shared::plan::Sampling;
use perf_event::Builder;
use perf_event::events::Software;

use crate::machine::kernel_setting;
use crate::perf::SampledEvent;

/// The kernel's timer does not go below a period of 10 microseconds.
const FASTEST_HZ: u32 = 100_000;

pub fn event(sampling: Sampling, warnings: &mut Vec<String>) -> SampledEvent {
    let cap = kernel_setting("perf_event_max_sample_rate").and_then(|cap| cap.try_into().ok());
    let cap = cap.unwrap_or(FASTEST_HZ).clamp(1, FASTEST_HZ);
    if sampling.frequency_hz > cap {
        warnings.push(format!(
            "sampling at {cap} Hz, the most that this kernel allows (kernel.perf_event_max_sample_rate), \
             and not at {} Hz",
            sampling.frequency_hz
        ));
    }
    let frequency_hz = sampling.frequency_hz.clamp(1, cap);
    let period_ns = 1_000_000_000 / u64::from(frequency_hz);
    let mut builder = Builder::new(Software::CPU_CLOCK);
    builder.sample_period(period_ns);
    SampledEvent {
        name: "cpu-clock",
        builder,
        weight: period_ns,
        frequency_hz,
        stacks: sampling.stacks,
        stack_bytes: sampling.stack_bytes,
    }
}
