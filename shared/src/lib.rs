//! What the agent and the coordinator agree on. This crate knows neither of them.

pub mod batch;
pub mod clock;
pub mod collection;
pub mod config;
pub mod diagnosis;
pub mod digest;
pub mod elf;
pub mod event_syntax;
pub mod files;
pub mod limits;
pub mod logging;
pub mod messages;
pub mod names;
pub mod net;
pub mod placement;
pub mod plan;
pub mod problem;
pub mod steering;
pub mod threads;
pub mod ticket;
pub mod time;
pub mod timeline;
pub mod units;
pub mod wire;
