//! Opening perf events, reading their rings, and putting the records in order.
//!
//! Each CPU has one ring for each [`Channel`], so that a flood of one kind of record cannot push
//! another out. All events of a recording share them.

mod denied;
mod group;
mod order;
mod records;
mod registers;
mod ring_size;
mod rings;
mod sources;
mod tape;
mod thinner;

use std::os::fd::{AsRawFd, BorrowedFd};

pub use denied::{Privilege, explain, explain_machine_wide, is_denial};
pub use group::{Channel, Duty, EventGroup, Layout, Member, Purpose, Subject, builder_for, dummy};
pub use order::Sorter;
pub use records::{
    Change, FileIdentity, Mapping, Marker, Parsed, Record, StackSample, Turn, parse,
};
pub use registers::{Register, Registers};
pub use ring_size::Demand;
pub use rings::Rings;
pub use sources::{Backing, Counts, Setting, Sources};
pub use tape::Tape;

#[expect(unsafe_code)]
fn descriptor(event: &perf_event::Counter) -> BorrowedFd<'_> {
    // SAFETY: the event owns the descriptor, and the borrow is tied to it.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}
