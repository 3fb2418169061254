//! Finalization: replays a raw log into Parquet tables.
//!
//! `replay` applies the log's records. Each `node` converts its batches to fleet time and clips
//! them to the windows, and `tables` interns, symbolizes and writes what remains. The output
//! depends only on the log and the binaries, so `live` and `offline` give the same tables.

mod coverage;
mod folding;
mod frames;
mod live;
mod markers;
mod metrics;
mod node;
mod offline;
mod packing;
mod presence;
mod readings;
mod replay;
mod runtimes;
mod segment;
mod stacks;
mod tables;
mod thread_states;
mod totals;

pub(crate) use live::Finalizer;
pub use offline::{FinalizeOutcome, finalize};
pub(crate) use offline::{discard_raw, lock_log};
pub(crate) use packing::{BinaryPacker, pack_found_file, pack_unless_cached};
pub use replay::FinalizeOptions;
