//! The names that exist only on the node: the kernel's, and those of generated code.

mod generated;
mod kallsyms;
mod kernel;
mod perf_map;

pub use generated::{Generated, Notes};
pub use kernel::KernelNames;
pub use perf_map::MapFolder;
