//! Totals of samples that only grow, though the recordings that they came from may be deleted.

use std::collections::HashMap;
use std::path::Path;

use fleetprof_results::ResultFolder;
use fleetprof_results::manifest::Manifest;
use fleetprof_results::tables::NodeRow;
use fleetprof_shared::names::RecordingId;

use crate::api::Overview;

#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub samples: u64,
    pub lost: u64,
}

/// A recording as one scrape finds it.
pub struct Sighting {
    pub id: RecordingId,
    pub manifest: Manifest,
    pub live: Option<Overview>,
}

#[derive(Default)]
struct Counted {
    counts: Counts,
    /// Its tables have been read, and need not be again unless it is reopened.
    is_final: bool,
}

#[derive(Default)]
pub struct SampleTally {
    pub total: Counts,
    counted: HashMap<RecordingId, Counted>,
}

impl SampleTally {
    /// Leaves out what ended before `since_ns`, which a restart would otherwise count again.
    pub fn update(&mut self, sightings: &[Sighting], results: &Path, since_ns: i64) {
        let mut earlier = std::mem::take(&mut self.counted);
        for Sighting { id, manifest, live } in sightings {
            if manifest.state.is_over() && manifest.end_ns.is_some_and(|end| end < since_ns) {
                continue;
            }
            let Counted { counts: before, is_final } = earlier.remove(id).unwrap_or_default();
            let found = match live {
                Some(live) => Some(Counts { samples: live.samples, lost: live.lost_samples }),
                None if is_final => Some(before),
                None => in_tables(&results.join(id.as_str())),
            };
            let is_final = live.is_none() && found.is_some();
            let found = found.unwrap_or(before);
            let counts = Counts {
                samples: found.samples.max(before.samples),
                lost: found.lost.max(before.lost),
            };
            self.total.samples += counts.samples - before.samples;
            self.total.lost += counts.lost - before.lost;
            self.counted.insert(id.clone(), Counted { counts, is_final });
        }
    }
}

fn in_tables(result: &Path) -> Option<Counts> {
    let mut counts = Counts::default();
    let add = |node: NodeRow| {
        counts.samples += node.samples as u64;
        counts.lost += node.lost_samples as u64;
    };
    ResultFolder::open(result).ok()?.each_row(&["samples", "lost_samples"], add).ok()?;
    Some(counts)
}
