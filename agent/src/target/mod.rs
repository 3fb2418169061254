//! What gets profiled: a launched command, with its threads and children.

mod family;
mod launch;
mod program;

pub use family::Family;
pub use launch::{HeldCommand, Launch};
