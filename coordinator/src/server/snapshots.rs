//! Answers `snapshot`. A standing coordinator keeps the result like any other. An embedded one has
//! only its user's result folder, and keeps it there until it has been copied.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use fleetprof_shared::files::remove_folder;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::blocking;
use quinn::{RecvStream, SendStream};

use super::operator::reply;
use super::{Coordinator, Store};
use crate::api::new_recording_id;

pub async fn respond(
    coordinator: Arc<Coordinator>,
    of: RecordingId,
    outgoing: &mut SendStream,
    mut incoming: RecvStream,
) -> Result<()> {
    let id = new_recording_id();
    let (folder, taken) = (coordinator.store.folder(&id), take(&coordinator, &of, &id).await);
    let is_kept = taken.is_ok() && matches!(coordinator.store, Store::Many(_));
    let answered = reply(outgoing, taken.map(|()| id)).await;
    if !is_kept {
        let _ = incoming.read_to_end(0).await;
        let is_embedded = matches!(coordinator.store, Store::One(..));
        blocking(move || {
            remove_folder(&folder)?;
            // Unless another snapshot is in it.
            folder.parent().filter(|_| is_embedded).map(fs::remove_dir);
            Ok(())
        })
        .await?;
    }
    answered
}

async fn take(coordinator: &Coordinator, of: &RecordingId, id: &RecordingId) -> Result<()> {
    let Some(runner) = coordinator.runner(of) else {
        coordinator.store.find(of)?;
        return Err(ended(of).into());
    };
    runner.snapshot(id.clone(), coordinator.store.folder(id)).await?;
    tracing::info!(recording = %id, "taken as a snapshot of {of}");
    coordinator.result_changed();
    Ok(())
}

pub fn ended(id: &RecordingId) -> Problem {
    Problem::usage(format!(
        "recording {id} has ended, so it has no ring; `fleetprof fetch {id}` copies what it kept"
    ))
}
