//! This machine and its processes, as `/proc`, sysfs and system calls show them.
//!
//! [`LiveHost`] presents them to stack building.

pub mod containers;
pub mod cpu;
pub mod fd_passing;
pub mod files;
pub mod inheritance;
mod jit_dump;
mod live;
pub mod machine;
mod map_growth;
pub mod memory;
pub mod node_files;
pub mod node_options;
pub mod orphans;
mod perf_map;
pub mod pods;
mod polling;
pub mod prefetch;
pub mod priority;
pub mod proc;
pub mod rank;
pub mod rights;
mod stack_watcher;
pub mod tcp_sockets;
pub mod unresponsive;

pub use live::LiveHost;
