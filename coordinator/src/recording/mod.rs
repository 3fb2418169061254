//! One recording, from arming to a finished result.
//!
//! [`Recording`] decides everything. It takes the time and events as arguments and gives back
//! [`Action`]s, so a simulation can drive it. `Runner` gives it real clocks, links and disks.

mod control;
mod courier;
mod held_knots;
mod job;
mod machine;
mod member;
mod runner;
mod snapshot;
mod start;
mod usage;
mod views;
mod wrap_up;

use std::time::Duration;

use fleetprof_shared::clock::Observation;
use fleetprof_shared::messages::{Armed, Assignment, Pulled};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::steering::Steering;
use fleetprof_shared::time::NodeTime;

pub use control::Effect;
pub use machine::Recording;
pub(crate) use runner::Runner;

use crate::raw_log::Record;

/// Something that happened to one node.
#[derive(Debug)]
pub enum Event {
    /// It has a new connection, from this boot.
    Online {
        boot_id: String,
    },
    Offline,
    /// It will never be back, so there is no use in waiting.
    Gone,
    Nudged,
    /// Every [`Action::Call`] gets exactly one of these.
    Replied(Reply),
    /// Every [`Action::Steer`] gets exactly one of these. `None` means that it failed.
    Steered {
        revision: u64,
        heard_at: Option<NodeTime>,
    },
}

/// A node has one call in flight at a time, so no upload disturbs its clock probes.
#[derive(Clone, Debug)]
pub enum Call {
    Arm(Box<Assignment>),
    /// With the fastest recent round trip.
    Probe(Option<Duration>),
    /// Must not be sent before the log is synced, if `keep` is set: it acknowledges.
    Pull {
        acknowledged: Option<fleetprof_shared::batch::BatchKey>,
        keep: bool,
    },
    /// Must not be sent before the log is synced.
    Release,
    /// A pull that acknowledges nothing and takes nothing.
    Inquire,
}

impl Call {
    /// What to send in its place if the log cannot be synced.
    pub fn unsynced(self) -> Option<Self> {
        match self {
            Self::Pull { .. } => Some(Self::Inquire),
            Self::Release => None,
            other => Some(other),
        }
    }
}

#[derive(Debug)]
pub enum Reply {
    Armed(Armed),
    Refused(Problem),
    Probed(Observation),
    Pulled(Pulled),
    Released,
    /// The call may or may not have arrived.
    Failed,
}

#[derive(Debug)]
pub enum Action {
    Append(Record),
    Call(usize, Call),
    /// Goes out at once, beside any call.
    Steer {
        node: usize,
        revision: u64,
        steering: Steering,
    },
    /// Bring the tables up to date with the log, then call [`Recording::wrapped_up`].
    Publish,
    /// Delete the data, then call [`Recording::wrapped_up`].
    Discard,
}
