//! Programs that call ITT. `docs/markers.md` says what they see.
//!
//! - `library` puts the collector where a program can load it.
//! - `read` copies calls out of the memory that the collector shares, and trusts none of it.
//! - `replay` applies them in step with the samples.

mod hostile;
mod library;
mod read;
mod replay;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use fleetprof_markers::{Caller, Name, State};
use fleetprof_shared::batch::Pid;
use fleetprof_shared::time::NodeTime;

pub use hostile::read_hostile_arena;
pub use library::{
    Invitation, LIBRARY_VARIABLE, Variables, install_library, is_invited, is_library,
};
pub use read::{Harvest, Taps};
pub use replay::{Moment, Programs};

use read::Source;

/// What the drain has learnt from one arena, for one instant or from that instant on.
pub struct News {
    time: NodeTime,
    source: Arc<Source>,
    item: Item,
}

enum Item {
    /// One thread's calls, which are known to be whole and to lie in the past.
    Calls {
        caller: Caller,
        base: i64,
        words: Vec<u64>,
    },
    Joined(Box<Member>),
    /// Of the processes in `switched`, pauses and resumes may be among them. Zero stands for all.
    Lost {
        count: u64,
        until: NodeTime,
        switched: Vec<u32>,
    },
    /// What holds now, though the call itself was not written down.
    Settled {
        pid: u32,
        state: State,
    },
}

/// A process that the kernel shows to have the arena, with what it said before it was watched.
struct Member {
    pid: Pid,
    parent: Pid,
    /// In its own pid namespace.
    own_pid: u32,
    /// It paused or resumed while nobody watched, at times that are not known.
    unsure_until: Option<NodeTime>,
    thread_names: Vec<(u32, Name)>,
}

impl Source {
    fn news(self: &Arc<Self>, time: NodeTime, item: Item) -> News {
        News { time, source: self.clone(), item }
    }
}
