//! How far a finalization has got, in work really done.

use std::fmt;
use std::sync::Mutex;

use fleetprof_results::render::{counted, grouped};
use fleetprof_shared::threads::lock;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    pub log_bytes: u64,
    pub log_bytes_done: u64,
    pub samples: u64,
    pub frames_seen: u64,
    pub frames_named: u64,
}

impl fmt::Display for Work {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let percent = self.log_bytes_done * 100 / self.log_bytes.max(1);
        let (samples, named) = (counted(self.samples, "sample"), grouped(self.frames_named));
        let frames = counted(self.frames_seen, "frame");
        write!(formatter, "{percent}% of the log, {samples} written, {named} of {frames} looked up")
    }
}

#[derive(Default)]
pub struct Progress(Mutex<Work>);

impl Progress {
    pub fn now(&self) -> Work {
        *lock(&self.0)
    }

    pub(super) fn update(&self, change: impl FnOnce(&mut Work)) {
        change(&mut lock(&self.0));
    }

    pub(super) fn named_a_frame(&self) {
        self.update(|work| work.frames_named += 1);
    }
}
