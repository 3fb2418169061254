//! The way from the kernel's rings to sealed batches. One sample passes through:
//!
//! 1. [`reader`], the thread that follows the timeline and drains the rings into a round. It never
//!    waits on disk or network. [`accounting`] adds the CPU time that has no samples.
//! 2. [`queue`], which is bounded. Its prefetch thread opens newly mapped files.
//! 3. [`unwinder`], the thread that sorts, unwinds and interns, and seals batches into the spool.
//!
//! A stack dump has only the thread in [`dump`]. Other threads reach these only through a [`PipelineHandle`].

mod accounting;
mod benchmark;
mod cpu_usage;
mod dump;
mod handle;
mod queue;
mod reader;
mod unwinder;

pub use accounting::CpuAccounting;
pub use benchmark::replay_rings;
pub use cpu_usage::CpuUsage;
pub use dump::DumpThread;
pub use handle::{PipelineHandle, PipelineStatus, TargetEvent};
pub use reader::{CpuBudget, RingReader};
pub use unwinder::{Collectors, DataBudget, UnwinderThread};
