//! What a firing's recording came to.

use std::path::Path;

use fleetprof_results::ResultFolder;
use fleetprof_results::manifest::{Manifest, State};
use fleetprof_results::render::counted;
use fleetprof_results::tables::NodeRow;

use super::history::Outcome;

/// With the reason, if anything went wrong. Blocks on the disk.
pub fn verdict(folder: &Path, manifest: &Manifest, was_late: bool) -> (Outcome, Option<String>) {
    match manifest.state {
        State::Finished => {
            let failure = manifest.exit_status.filter(|status| *status != 0);
            let failure = failure.map(|status| format!("its exit status was {status}"));
            (Outcome::Fired, failure.or_else(|| missing_nodes(folder)))
        }
        State::Cancelled if was_late => {
            (Outcome::Missed, Some("the nodes were not armed in time".into()))
        }
        State::Cancelled => (Outcome::Missed, Some("it was cancelled".into())),
        _ => {
            let unknown = || "it could not be carried on; see the coordinator's log".into();
            (Outcome::Failed, Some(manifest.error.clone().unwrap_or_else(unknown)))
        }
    }
}

/// Nobody watches a firing, so a mistyped `--process` would otherwise leave empty results for months.
fn missing_nodes(folder: &Path) -> Option<String> {
    let nodes = ResultFolder::open(folder).and_then(|result| result.rows::<NodeRow>()).ok()?;
    let missing = Vec::from_iter(nodes.iter().filter(|node| &*node.status == "missing"));
    let NodeRow { node, reason, .. } = missing.first()?;
    Some(format!(
        "it lacks {} of {} ({node}: {})",
        missing.len(),
        counted(nodes.len() as u64, "node"),
        reason.as_deref().unwrap_or("missing")
    ))
}
