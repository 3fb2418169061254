//! Opening perf events, reading their rings, and putting the records in order.
//!
//! Each CPU has one ring for samples and one for sideband (mappings, names, forks and exits), so
//! that a flood of samples cannot push the sideband out. All events of a recording share them.

mod denied;
mod order;
mod records;
mod registers;
mod ring_size;
mod rings;
mod sources;

use std::os::fd::{AsRawFd, BorrowedFd};

pub use denied::{explain_machine_wide, is_denial};
pub use order::Sorter;
pub use records::{Change, FileIdentity, Mapping, Record, StackSample};
pub use registers::{Register, Registers};
pub use rings::Rings;
pub use sources::{SampledEvent, Sources, Subject, Totals};

#[expect(unsafe_code)]
fn descriptor(event: &perf_event::Counter) -> BorrowedFd<'_> {
    // SAFETY: the event owns the descriptor, and the borrow is tied to it.
    unsafe { BorrowedFd::borrow_raw(event.as_raw_fd()) }
}
