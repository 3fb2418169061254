//! Gets agents to where an embedded coordinator needs them: on this machine as its children, and
//! elsewhere through a launcher that the user has already.

mod addresses;
mod carrier;
mod children;
mod job;
pub mod slurm;
mod ssh;

pub use addresses::{Interface, nearest};
pub use carrier::Carriers;
pub use children::Children;
pub use job::JobLauncher;
pub use ssh::Ssh;

pub enum Placement {
    /// One agent, or so many.
    Here(Option<u16>),
    /// The ranks start them.
    Job {
        takes_step: bool,
    },
    Ssh(Ssh),
    Srun(slurm::Srun),
}
