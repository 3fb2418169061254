//! Deletes the results that a schedule made, and no longer keeps.

use std::collections::HashMap;
use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use fleetprof_results::layout::log_path;
use fleetprof_results::manifest::State;
use fleetprof_shared::files::remove_folder;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::threads::{blocking, lock};
use fleetprof_shared::time::FleetTime;

use super::retention::{Kept, Retention};
use super::schedule::Schedule;
use super::wall_clock;
use crate::local::nearby::is_held;
use crate::server::{Coordinator, Store};

/// Results are looked at after each firing, and this often as they age.
const PERIOD: Duration = Duration::from_secs(60);

/// A result is moved here first, so that a crash leaves no half of one among the others.
const BIN: &str = ".pruned";

/// By when each folder last changed, so that a month of results is not walked at every firing.
type Measured = HashMap<RecordingId, (SystemTime, Kept)>;

pub async fn keep_pruned(coordinator: Arc<Coordinator>, schedule: Arc<Schedule>) {
    let mut measured = Measured::new();
    while schedule.definition.retention != Retention::default() && schedule.turn().await.is_some() {
        let (coordinator, pruned) = (coordinator.clone(), schedule.clone());
        let pass = blocking(move || prune(&coordinator, &pruned, measured)).await;
        measured = pass.unwrap_or_else(|error| {
            tracing::warn!(schedule = %schedule.definition.name, "cannot prune: {error:#}");
            Measured::new()
        });
        let _ = tokio::time::timeout(PERIOD, schedule.concluded.notified()).await;
    }
}

/// Blocks on the disk.
fn prune(coordinator: &Coordinator, schedule: &Schedule, mut before: Measured) -> Result<Measured> {
    let Store::Many(results) = &coordinator.store else { return Ok(before) };
    let is_in_use = |id: &RecordingId| {
        coordinator.runner(id).is_some() || schedule.current().is_some_and(|(_, it)| it == *id)
    };
    let ids =
        fs::read_dir(results)?.flatten().filter_map(|it| it.file_name().to_str()?.parse().ok());
    let mut measured = Measured::new();
    for id in ids.filter(|id| schedule.made(id) && !is_in_use(id)) {
        let folder = coordinator.store.folder(&id);
        let Ok(changed) = folder.metadata().and_then(|it| it.modified()) else { continue };
        let known = before.remove(&id).filter(|(then, _)| *then == changed).map(|(_, kept)| kept);
        if let Some(kept) = known.or_else(|| measure(coordinator, schedule, &id)) {
            measured.insert(id, (changed, kept));
        }
    }

    let awaits_publishing = |id: &RecordingId| {
        let is_unpublished = coordinator.publisher.get().is_some_and(|it| !it.is_published(id));
        is_unpublished && measured[id].1.has_result
    };
    let kept = measured.values().map(|(_, kept)| kept.clone()).collect();
    let bin = results.join(format!("{BIN}-{}", schedule.definition.name));
    remove_folder(&bin)?;
    for id in schedule.definition.retention.surplus(kept, wall_clock()) {
        let folder = coordinator.store.folder(&id);
        {
            let Some(_turn) = schedule.blocking_turn() else { break };
            // A node that returns late reopens its recording, and a user may be finalizing one.
            let _opening = coordinator.opening.blocking_lock();
            if is_in_use(&id) || is_held(&log_path(&folder)) || awaits_publishing(&id) {
                continue;
            }
            fs::rename(&folder, &bin)
                .with_context(|| format!("cannot move {}", folder.display()))?;
            lock(&schedule.progress).history.pruned += 1;
        }
        remove_folder(&bin)?;
        tracing::info!(schedule = %schedule.definition.name, recording = %id, "pruned");
    }
    Ok(measured)
}

fn measure(coordinator: &Coordinator, schedule: &Schedule, id: &RecordingId) -> Option<Kept> {
    let (folder, manifest) = coordinator.store.find(id).ok()?;
    let is_its_own = manifest.schedule == Some(schedule.definition.name.to_string());
    (is_its_own && manifest.state.is_over()).then(|| Kept {
        id: id.clone(),
        ended: FleetTime(manifest.end_ns.unwrap_or(manifest.created_ns)),
        bytes: bytes_under(&folder),
        has_result: manifest.state == State::Finished,
    })
}

fn bytes_under(folder: &Path) -> u64 {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(metadata) if metadata.is_dir() => bytes_under(&entry.path()),
        metadata => metadata.map_or(0, |metadata| metadata.len()),
    };
    fs::read_dir(folder).into_iter().flatten().flatten().map(size).sum()
}
