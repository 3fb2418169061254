//! Finalization: one replay of the raw log into Parquet.
//!
//! The tables depend only on the log and the binaries, and not on how the work was divided. So
//! following a live recording and replaying it later give the same ones.

mod cache;
mod coverage;
mod frames;
mod live;
mod markers;
mod names;
mod node;
mod offline;
mod packing;
mod parallel;
mod progress;
mod readings;
mod replay;
mod runtimes;
mod segment;
mod stacks;
mod streams;
mod tally;
mod tenancy;
mod wait_kinds;

pub(crate) use cache::BinaryCache;
pub(crate) use live::Finalizer;
pub use offline::{Finalized, finalize};
pub(crate) use offline::{discard_raw, lock_log};
pub(crate) use packing::{Packer, pack_found_file, pack_unless_cached};
pub use progress::{Progress, Work};
pub use replay::Settings;
