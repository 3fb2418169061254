//! Opening perf events, reading their rings, and putting the records in order.

mod denied;
mod events;
mod order;
mod records;
mod ring_size;

pub use events::{Events, SampledEvent};
pub use order::Sorter;
pub use records::{Change, FileIdentity, Mapping, Record, Registers, StackSample};
