//! Host lists as Slurm, Open MPI, Hydra, PBS, pdsh and Ansible write them.
//!
//! `argument` and `file` read into a [`HostList`]. Errors are messages that begin with their origin.

mod ansible;
mod argument;
mod file;
mod list;
mod login;
mod name_index;
mod origin;
mod plain;
mod ranges;
#[cfg(test)]
mod tests;
mod word;

pub use list::HostList;
pub use login::Host;
pub use name_index::NameIndex;
pub use ranges::expand;
