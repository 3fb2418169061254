//! Collectors choose the perf events of a recording. That choice ignores delays and pauses: the
//! timeline applies those to every event.
//!
//! To add one, write a file like `uarch.rs` or `waits.rs`, and list it in [`PRESETS`] or
//! [`COLLECTORS`]. Then add its variant to [`Collector`], to `Collector::SAMPLING` if it takes
//! samples, and to the command line's `COLLECT_CHOICES`. The header of `metrics/mod.rs` says how to
//! add a metric.

mod blocking_call;
mod calls;
pub mod dump;
mod flops;
pub mod markers;
pub mod metrics;
mod periodic;
mod plan;
pub mod polled_waits;
mod preset;
mod probe;
mod request;
pub mod switches;
mod trial;
mod uarch;
mod waits;

use fleetprof_core::collection::{Collection, Collector};
use fleetprof_core::plan::SamplingOptions;
use fleetprof_core::problem::Problem;

use crate::perf::events::PmuCatalog;
use plan::PlanInputs;
use preset::PresetTable;
use request::RequestGroup;

pub use periodic::Pace;
pub use plan::{BinarySource, EventPlan, EventScope, OpenBinary, WaitPlan};
pub use trial::warn_of_implausible_cycles;
pub use waits::WAIT_STACK_PERIODS;

/// The collectors that are only a table of PMU events for each microarchitecture.
const PRESETS: &[(Collector, PresetTable)] =
    &[(Collector::Uarch, uarch::preset), (Collector::Flops, flops::preset)];

/// The collectors that build their own event groups. Each checks whether it was asked for.
const COLLECTORS: &[fn(&mut EventPlan, &PlanInputs<'_>)] = &[waits::add, calls::add];

impl EventPlan {
    /// Fails only for bad syntax, or if no perf event at all can be opened. An event that is
    /// unavailable stays in the plan, with the reason as its `absence`.
    pub fn build(
        collection: &Collection,
        sampling: SamplingOptions,
        scope: EventScope,
        binaries: &dyn BinarySource,
    ) -> Result<Self, Problem> {
        let (mut plan, mut catalog) = (Self::new(sampling)?, PmuCatalog::of_this_machine());
        catalog.vendor = collection.vendor_events.clone();
        let inputs = PlanInputs { collection, sampling, scope, binaries, catalog: &catalog };
        trial::add(&mut plan, &inputs, &requested_groups(&catalog, collection)?);
        COLLECTORS.iter().for_each(|add| add(&mut plan, &inputs));
        Ok(plan)
    }
}

fn requested_groups(
    catalog: &PmuCatalog,
    collection: &Collection,
) -> Result<Vec<RequestGroup>, Problem> {
    let mut groups = request::named_groups(catalog, collection)?;
    for &(collector, table) in PRESETS.iter().filter(|(collector, _)| collection.has(*collector)) {
        groups.extend(preset::groups(catalog, collector, table));
    }
    request::normalize(&mut groups);
    Ok(groups)
}
