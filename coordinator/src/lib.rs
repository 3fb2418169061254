//! The coordinator, and the `fleetprof` command that embeds it or talks to a standing one.

pub mod api;
mod archive;
pub mod cli;
mod client;
mod event_table;
pub mod finalize;
mod fleet;
#[doc(hidden)]
pub use fleet::hostlist;
mod local;
mod placement;
pub mod raw_log;
pub mod recording;
mod server;
