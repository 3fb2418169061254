//! Probes in programs, defined through tracefs. The uprobe PMU needs no cleaning up, but its
//! events cannot be inherited: they make the target's `fork` fail.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicU32, Ordering};

use fleetprof_shared::batch::{FileOffset, Pid};
use fleetprof_shared::files::path_of_descriptor;

use super::{Encoding, Tracefs};

const DEFINITIONS: &str = "uprobe_events";
const PREFIX: &str = "fleetprof_";

/// Removes its definitions when dropped, which works only once their events are closed.
pub struct Uprobes {
    tracefs: Tracefs,
    group: String,
    defined: usize,
}

impl Uprobes {
    pub fn new(tracefs: &Tracefs) -> Self {
        static SETS: AtomicU32 = AtomicU32::new(0);
        // Agents in different containers can have one pid, and tracefs is the same for all.
        let (set, salt) =
            (SETS.fetch_add(1, Ordering::Relaxed), fleetprof_shared::digest::random_bytes());
        let group = format!("{PREFIX}{}_{set}_{:x}", std::process::id(), u32::from_ne_bytes(salt));
        Self { tracefs: tracefs.clone(), group, defined: 0 }
    }

    pub fn define(&mut self, file: &File, offset: FileOffset) -> io::Result<Encoding> {
        let (group, name) = (&self.group, format!("f{}", self.defined));
        // By descriptor, since the real path may have spaces, or lead elsewhere by now.
        let place = format!("{}:{:#x}", path_of_descriptor(file).display(), offset.0);
        self.tracefs.append(DEFINITIONS, &format!("p:{group}/{name} {place}"))?;
        self.defined += 1;
        let id = self.tracefs.id_of(&format!("{group}:{name}"));
        id.map(Encoding::tracepoint).ok_or_else(|| io::Error::other("the probe has no number"))
    }

    /// Removes what killed agents have left. The kernel refuses for a probe that is in use.
    pub fn sweep(tracefs: &Tracefs) {
        for line in tracefs.read(DEFINITIONS).unwrap_or_default().lines() {
            let Some(name) = line.strip_prefix("p:").and_then(|it| it.split(' ').next()) else {
                continue;
            };
            let owner =
                name.strip_prefix(PREFIX).and_then(|rest| rest.split('_').next()?.parse().ok());
            if owner.is_some_and(|pid| crate::proc::living(Pid(pid)).is_none()) {
                let _ = tracefs.append(DEFINITIONS, &format!("-:{name}"));
            }
        }
    }
}

impl Drop for Uprobes {
    fn drop(&mut self) {
        for probe in 0..self.defined {
            // What stays is inert, and the next sweep takes it.
            let _ = self.tracefs.append(DEFINITIONS, &format!("-:{}/f{probe}", self.group));
        }
    }
}
