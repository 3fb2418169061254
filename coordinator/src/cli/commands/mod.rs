//! One module for each command, with its clap arguments and a `run`. No command imports another.

pub mod archive;
pub mod compare;
pub mod completions;
pub mod control;
pub mod diff;
pub mod doctor;
pub mod exec;
pub mod export;
pub mod fetch;
pub mod finalize;
pub mod list;
pub mod manuals;
pub mod markers;
pub mod nodes;
pub mod record;
pub mod report;
pub mod schedule;
pub mod serve;
pub mod snapshot;
pub mod stacks;
pub mod status;
pub mod ticket;
pub mod view;
