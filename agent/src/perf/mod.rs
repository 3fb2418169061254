//! Opens perf events, reads their rings, and puts the records in time order.
//!
//! Each CPU has one ring for each [`RingKind`], so that a flood of one kind of record cannot push
//! out another. All events of a recording share these rings.

mod denied;
pub mod events;
mod group;
mod open_events;
mod order;
mod records;
mod ring_size;
mod rings;
mod thread_sampler;
mod weights;

use std::os::fd::{AsRawFd, BorrowedFd};

pub use denied::{PerfPrivilege, explain_cpu_wide_error, explain_open_error, is_denial};
pub use group::{
    EventAttr, EventCounts, EventGroup, GroupRole, PerfTarget, RingKind, SampleLayout,
    SamplePurpose, builder_for, dummy_event,
};
pub use open_events::{EnabledGroups, EventResources, OpenEvents};
pub use order::RecordSorter;
pub use records::{ParsedRecord, parse};
pub use ring_size::RingDemand;
pub use rings::{RecordedSamples, Rings};
pub use thread_sampler::ThreadSampler;
pub use weights::{ClockPeriods, ClockStats, SampleWeigher};

#[expect(unsafe_code)]
fn descriptor(event: &perf_event::Counter) -> BorrowedFd<'_> {
    // SAFETY: the event owns the descriptor, and the borrow is tied to it.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}
