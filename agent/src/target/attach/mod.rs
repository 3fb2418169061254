//! Targets that something else starts. A [`TargetFinder`] opens events on them as they appear, and
//! never stops or signals them. Processes get events on each thread, and cgroups on each CPU.

mod cgroup;
mod cpus;
mod finder;
mod kinds;
mod list;
mod nearest;
mod pids;
mod pods;
mod process_name;
mod processes;
mod slurm;
mod threads;

pub use finder::{ScanReport, TargetFinder};
pub use kinds::finder_for;
pub use list::ProcessList;
pub use threads::attach;
