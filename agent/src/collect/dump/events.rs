//! The events of a stack dump, which together are each thread's whole time.

use fleetprof_core::collection::{CPU_CLOCK, Collector, EventInfo, OFF_CPU, RUN_QUEUE};

pub const EVENTS: [&str; 3] = [CPU_CLOCK, OFF_CPU, RUN_QUEUE];
pub const CPU_CLOCK_EVENT: u32 = 0;
pub const OFF_CPU_EVENT: u32 = 1;
pub const RUN_QUEUE_EVENT: u32 = 2;

pub fn dump_events() -> Vec<EventInfo> {
    let collector = Some(Collector::Stacks);
    let event = |name: &str| EventInfo {
        name: name.into(),
        collector,
        is_in_ns: true,
        ..Default::default()
    };
    EVENTS.map(event).into()
}
