//! A job on one host. Each rank's `fleetprof exec` calls at the host's door, and the first to find
//! none makes it, and starts the agent that answers there.

mod door;
mod host;
mod own_step;
mod rank;

pub use door::{Answer, Caller, Door};
pub use host::{AGENT_FLAG, run_agent};
pub use rank::{Joined, join_job};
