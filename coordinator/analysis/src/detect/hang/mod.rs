//! Says whether a job is stuck, and which members it waits for. `docs/internals/stack-dumps.md` has
//! the method.
//!
//! `threads` reads each thread's stacks, `sites` reduces those to call sites, and `activity` decides
//! what the thread did. `lead` picks the thread that stands for its member, `groups` merges like
//! members, and `verdict` weighs the groups, with the `traffic` and the members that are `absent`.

mod absent;
mod activity;
mod groups;
mod lead;
mod phrases;
mod report;
mod sites;
mod threads;
mod traffic;
mod verdict;

pub use activity::Activity;
pub use groups::StackGroup;
pub(crate) use phrases::{call_name, located};
pub use report::StackReport;
pub use verdict::HangStatus;
