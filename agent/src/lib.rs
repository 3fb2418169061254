//! The agent: samples one machine, unwinds there, and spools batches for a coordinator to pull.

#[cfg(not(all(target_os = "linux", any(target_arch = "x86_64", target_arch = "aarch64"))))]
compile_error!("fleetprof runs on x86-64 and aarch64 Linux");

mod activity;
mod cli;
mod collect;
mod daemon;
mod doctor;
mod events;
#[doc(hidden)]
pub mod fuzzing;
mod job;
mod link;
mod machine;
mod markers;
mod perf;
mod proc;
mod rights;
mod scratch;
mod session;
mod signals;
mod spool;
mod stacks;
mod target;
mod visitor;

pub use cli::{AgentArgs, run};
pub use doctor::examine;
pub use job::{Joined, join_job};
pub use markers::{LIBRARY_VARIABLE, install_library, is_invited};
#[doc(hidden)]
pub use session::replay_rings;
pub use signals::{Signals, StopSignals};
pub use spool::{Sealer, Spool, Unsealed};
pub use target::{Family, become_program, find_program, keep_signal_dispositions};
pub use visitor::run_if_started_by_fleetprof;
