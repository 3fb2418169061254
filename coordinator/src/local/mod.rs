//! Recordings on this machine, with the coordinator inside `record`.

mod embedded;
pub mod nearby;
pub mod result_folder;
pub mod salvage;

pub use embedded::Embedded;
