//! Recurring recordings.
//!
//! `timer`, `history` and `retention` decide, given the time. `firing` and `pruning` act.

mod cadence;
mod cron;
mod definition;
mod firing;
mod history;
mod pruning;
mod requests;
mod retention;
mod schedule;
mod timer;
mod verdict;

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::Result;
use fleetprof_shared::files::create_private_folder;
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::{FleetTime, wall_clock_ns};

pub use cadence::Cadence;
pub use definition::{Definition, ScheduleName};
pub use history::Entry;
pub use requests::{Added, ScheduleRequest, Summary, respond};
pub use retention::Retention;

use super::Coordinator;
use schedule::Schedule;

pub struct Scheduler {
    folder: PathBuf,
    started: FleetTime,
    schedules: Mutex<BTreeMap<ScheduleName, Arc<Schedule>>>,
    /// Held while one is added or removed, so that two never share a file.
    changing: tokio::sync::Mutex<()>,
}

/// Carries on the schedules under a coordinator's state folder.
pub fn start(coordinator: &Arc<Coordinator>, state: &Path) -> Result<()> {
    let (folder, started) = (state.join("schedules"), wall_clock());
    create_private_folder(&folder)?;
    let mut stored = Vec::new();
    for entry in std::fs::read_dir(&folder)? {
        let path = entry?.path();
        if path.extension().is_some_and(|extension| extension == "json") {
            stored.push(Schedule::load(&path, started)?);
        }
    }
    let scheduler =
        Scheduler { folder, started, schedules: Mutex::default(), changing: Default::default() };
    stored.into_iter().for_each(|schedule| scheduler.run(coordinator, schedule));
    coordinator.scheduler.get_or_init(|| scheduler.into());
    Ok(())
}

impl Scheduler {
    /// By name.
    pub fn summaries(&self) -> Vec<Summary> {
        lock(&self.schedules).values().map(|schedule| Summary::of(schedule)).collect()
    }

    fn run(&self, coordinator: &Arc<Coordinator>, schedule: Schedule) {
        let schedule = Arc::new(schedule);
        lock(&self.schedules).insert(schedule.definition.name.clone(), schedule.clone());
        tokio::spawn(firing::keep_firing(coordinator.clone(), schedule.clone()));
        tokio::spawn(pruning::keep_pruned(coordinator.clone(), schedule));
    }
}

/// A recording anchors its fleet time to this clock as it is armed.
fn wall_clock() -> FleetTime {
    FleetTime(wall_clock_ns())
}
