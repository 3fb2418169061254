//! What gets profiled: a launched command, or something that others start.

mod attach;
mod containers;
mod family;
mod handover;
mod launch;
mod pods;
mod program;
mod rank;
mod user;

pub use attach::{Finder, Findings, finder};
pub use containers::{Containers, Residence};
pub use family::Family;
pub use handover::{
    become_program, close_inherited_descriptors, ignore_job_warnings, keep_signal_dispositions,
    spawn_detached,
};
pub use launch::{HeldCommand, Launch};
pub use program::find_program;
pub use rank::{LAUNCHERS, is_task_of_step, rank_of};
pub use user::LaunchUser;
