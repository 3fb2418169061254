//! Finds the results that the bucket lacks, and uploads them one at a time. The folder of results is
//! the only queue, so neither a restart nor an outage of any length loses one.

use std::collections::HashSet;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use anyhow::Result;
use fleetprof_results::manifest::State;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::threads::lock;

use super::ledger::Ledger;
use super::upload::Upload;
use super::{Publisher, Standing};
use crate::server::Coordinator;

/// For what wakes nobody, such as a `finalize` in the coordinator's folder.
const LOOK_PERIOD: Duration = Duration::from_secs(10);

const FIRST_PAUSE: Duration = Duration::from_secs(1);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);

pub fn keep_publishing(publisher: &Publisher, coordinator: &Coordinator) {
    let mut pause = FIRST_PAUSE;
    loop {
        let failure = due(publisher, coordinator).into_iter().find_map(|id| {
            let failure = publish(publisher, coordinator, &id).err();
            if failure.is_none() {
                pause = FIRST_PAUSE;
            }
            failure.map(|error| (id, format!("{error:#}")))
        });
        let Some((id, reason)) = failure else {
            std::thread::park_timeout(LOOK_PERIOD);
            continue;
        };
        tracing::warn!(recording = %id, "not published, trying again in {pause:?}: {reason}");
        publisher.failures.fetch_add(1, Ordering::Relaxed);
        lock(&publisher.standings).insert(id, Standing::Failed(Instant::now(), reason));
        std::thread::sleep(pause);
        pause = LONGEST_PAUSE.min(pause * 2);
    }
}

/// Oldest first, but those that have failed last, so that one bad result holds up no other.
fn due(publisher: &Publisher, coordinator: &Coordinator) -> Vec<RecordingId> {
    let held = HashSet::<_>::from_iter(coordinator.store.ids());
    let created = |id: &RecordingId| {
        let (_, manifest) = coordinator.store.find(id).ok()?;
        (manifest.state == State::Finished).then(|| (id.clone(), manifest.created_ns))
    };
    let lacking = held.iter().filter(|id| !publisher.is_published(id));
    let mut due = Vec::from_iter(lacking.filter_map(created));
    let mut standings = lock(&publisher.standings);
    standings.retain(|id, _| held.contains(id));
    due.sort_by_key(|(id, created_ns)| match standings.get(id) {
        Some(Standing::Failed(when, _)) => (Some(*when), *created_ns),
        _ => (None, *created_ns),
    });
    due.into_iter().map(|(id, _)| id).collect()
}

fn publish(publisher: &Publisher, coordinator: &Coordinator, id: &RecordingId) -> Result<()> {
    let result = publisher.folder(id);
    if !is_steady(coordinator, id) || !result.exists() {
        return Ok(());
    }
    let url = publisher.url_of(id);
    let upload = Upload {
        bucket: &*publisher.bucket,
        result: &result,
        prefix: &publisher.destination.prefix_of(id),
        ledger: Ledger::read(&result, &url),
        uploaded_bytes: &publisher.uploaded_bytes,
    };
    if let Some(stamp) = upload.run(|| is_steady(coordinator, id))? {
        lock(&publisher.standings).insert(id.clone(), Standing::Published(stamp));
        tracing::info!(recording = %id, "published to {url}");
    }
    Ok(())
}

/// A runner ends in a moment and is worth waiting for, unless a command that outlives the
/// recording keeps it.
fn is_steady(coordinator: &Coordinator, id: &RecordingId) -> bool {
    coordinator.runner(id).is_none_or(|runner| {
        runner.look(|machine, now| {
            !machine.is_wrapping_up() && machine.overview(now).commands_running > 0
        })
    })
}
