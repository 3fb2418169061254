//! Finds a coordinator's result folders, and lists, copies and summarizes what is in one.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fleetprof_core::ids::{NodeName, RecordingId};
use fleetprof_core::plan::{Attach, Plan, Target};
use fleetprof_core::problem::{Problem, ProblemKind};
use fleetprof_core::secrets::MASK;
use fleetprof_results::ResultFolder;
use fleetprof_results::layout::{
    BINARIES, SNAPSHOTS, create_folder, log_path, raw_folder, subfolders,
};
use fleetprof_results::manifest::RecordingState::{self, Cancelled, Failed, Finished};
use fleetprof_results::manifest::{MANIFEST, Manifest};
use fleetprof_results::tables::NodeRow;
use fleetprof_shared::os::files::{create_private_folder, read_if_present, write_private};
use itertools::Itertools;

use super::raw_log::{LogReader, LogRecord};
use crate::api::{NodeStatus, RecordingSummary, ResultFile};

pub enum ResultStore {
    /// An embedded coordinator's only recording: its ID, its result folder, and the folder that has
    /// its manifest after a cancel.
    Embedded(RecordingId, PathBuf, PathBuf),
    /// The parent of a result folder for each recording.
    Standing(PathBuf),
}

impl ResultStore {
    pub fn folder(&self, id: &RecordingId) -> PathBuf {
        match self {
            Self::Embedded(own, folder, _) if own != id => folder.join(SNAPSHOTS).join(id.as_str()),
            Self::Embedded(_, _, moved) if moved.join(MANIFEST).exists() => moved.clone(),
            Self::Embedded(_, folder, _) => folder.clone(),
            Self::Standing(parent) => parent.join(id.as_str()),
        }
    }

    pub fn folder_for_new(&self, id: &RecordingId, target: &Target) -> Result<PathBuf> {
        let is_foreign = matches!(self, Self::Embedded(own, ..) if own != id);
        let is_dump = matches!(target, Target::Attach(Attach::Recording(_)));
        ensure!(!is_foreign || is_dump, "this coordinator serves only its own recording");
        ensure!(self.find(id).is_err(), "there is already a recording {id}");
        Ok(self.folder(id))
    }

    pub fn find(&self, id: &RecordingId) -> Result<(PathBuf, Manifest), Problem> {
        let folder = self.folder(id);
        match Manifest::read(&folder) {
            Ok(manifest) if manifest.recording == id.as_str() => Ok((folder, manifest)),
            Err(error) if folder.join(MANIFEST).exists() => Err(error.into()),
            _ => Err(Problem::usage(format!(
                "the coordinator has no recording {id}; `fleetprof list` shows those it has"
            ))),
        }
    }

    /// Whether a node's batches can still be added. True if the manifest is unreadable at present.
    pub fn wants_samples(&self, id: &RecordingId) -> bool {
        match self.find(id) {
            Ok((result, Manifest { state: Finished, .. })) => log_path(&result).exists(),
            Ok((_, manifest)) => !manifest.state.is_over(),
            Err(problem) => problem.kind != ProblemKind::Usage,
        }
    }

    /// Whether the recording is known not to have this node. An embedded coordinator never knows,
    /// since a job's hosts are not in the log's header.
    pub fn excludes_node(&self, id: &RecordingId, node: &NodeName) -> bool {
        let has_node = || {
            let mut reader = LogReader::open(&self.folder(id))?;
            let header = reader.header()?;
            let mut is_there = header.nodes.iter().any(|listed| listed.name == *node);
            while !is_there
                && header.join_selection.is_some()
                && let Some(record) = reader.next_before(u64::MAX)?
            {
                is_there = matches!(record, LogRecord::Joined(joined) if joined.name == *node);
            }
            anyhow::Ok(is_there)
        };
        matches!(self, Self::Standing(_)) && has_node().is_ok_and(|is_there| !is_there)
    }

    /// Deletes snapshots that a stop interrupted. They have no manifest, as that is written last.
    pub fn remove_unfinished_snapshots(&self) {
        for folder in self.ids().iter().map(|id| self.folder(id)) {
            if let Ok(false) = folder.join(MANIFEST).try_exists()
                && let Ok(header) = LogReader::open(&folder).and_then(|mut log| log.header())
                && header.plan.timing.keep_last.is_some()
                && header.join_selection.is_none()
            {
                let _ = fs::remove_dir_all(folder);
            }
        }
    }

    /// Includes recordings that have no manifest yet.
    pub fn ids(&self) -> Vec<RecordingId> {
        let parent = match self {
            Self::Embedded(id, ..) => return vec![id.clone()],
            Self::Standing(parent) => parent,
        };
        let entries = fs::read_dir(parent).into_iter().flatten().flatten();
        entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
    }

    /// Returns the readable manifests, oldest first.
    pub fn manifests(&self) -> Vec<(RecordingId, Manifest)> {
        let with_manifest = |id| self.find(&id).ok().map(|(_, manifest)| (id, manifest));
        let all = self.ids().into_iter().filter_map(with_manifest);
        all.sorted_by_key(|(_, manifest)| manifest.created_ns).collect()
    }

    /// Returns the file and its length. `path` must be one that [`result_files`] could list. A
    /// binary that the result lacks comes from `cache`, for an archive.
    pub fn open_file(&self, id: &RecordingId, path: &str, cache: &Path) -> Result<(File, u64)> {
        ensure!(ResultFile::is_part_of_result(path), "{path:?} is not part of a result");
        let cached = |error| match path.split_once('/') {
            Some((BINARIES, digest)) => File::open(cache.join(digest)),
            _ => Err(error),
        };
        let file = File::open(self.find(id)?.0.join(path)).or_else(cached);
        let file = file.with_context(|| format!("cannot open {path} of {id}"))?;
        let length = file.metadata()?.len();
        Ok((file, length))
    }
}

impl ResultFile {
    /// Client and server both check this, so that neither can be led outside the result folder.
    pub fn is_part_of_result(path: &str) -> bool {
        let Some((folder, name)) = path.split_once('/') else { return path == MANIFEST };
        let is_plain = !name.is_empty() && !name.starts_with('.') && !name.contains('/');
        subfolders().any(|known| known == folder) && is_plain && !name.ends_with(".staged")
    }
}

/// Lists a result's files. The manifest is last, so that only a complete copy looks finished.
pub fn result_files(result: &Path) -> Result<Vec<ResultFile>> {
    let mut paths = Vec::new();
    let unwanted = Manifest::read(result)?.raw_log_is_unwanted().then(|| raw_folder(result));
    for folder in subfolders().filter(|folder| Some(result.join(folder)) != unwanted) {
        for entry in fs::read_dir(result.join(folder)).into_iter().flatten() {
            paths.push(format!("{folder}/{}", entry?.file_name().display()));
        }
    }
    paths.push(MANIFEST.to_owned());
    let describe = |path: String| {
        let metadata = result.join(&path).metadata()?;
        Ok(ResultFile { path, size: metadata.len(), modified: metadata.modified()? })
    };
    paths.into_iter().filter(|path| ResultFile::is_part_of_result(path)).map(describe).collect()
}

pub fn copy_result(from: &Path, to: &Path) -> Result<()> {
    for file in result_files(from)? {
        let target = to.join(&file.path);
        let copied = create_folder(target.parent().unwrap_or(to))
            .and_then(|()| fs::copy(from.join(&file.path), &target));
        copied.with_context(|| format!("cannot copy {} to {}", file.path, to.display()))?;
    }
    Ok(())
}

pub fn listing_of(result: &Path, manifest: Manifest) -> RecordingSummary {
    let command = serde_json::from_value(manifest.plan).ok().and_then(|plan: Plan| {
        shlex::try_join(plan.target.masked().to_args().iter().map(AsRef::as_ref)).ok()
    });
    RecordingSummary {
        recording: manifest.recording,
        state: shown_state(manifest.state, manifest.error.is_some()),
        nodes: manifest.nodes,
        start_ns: manifest.start_ns,
        end_ns: manifest.end_ns,
        command: command.unwrap_or_default(),
        error: manifest.error,
        schedule: manifest.schedule,
        snapshot_of: manifest.snapshot_of,
        result: result.display().to_string(),
        publish_state: None,
        publish_url: None,
        publish_error: None,
        health: None,
        health_reason: None,
    }
}

/// A finished recording is shown as failed if it has an error, as when nothing matched the target.
pub fn shown_state(state: RecordingState, has_error: bool) -> RecordingState {
    if state == Finished && has_error { Failed } else { state }
}

pub fn require_finished(manifest: &Manifest) -> Result<(), Problem> {
    let outcome = match (manifest.state, &manifest.error) {
        (Finished, _) => return Ok(()),
        (Cancelled, _) => "was cancelled, so it".to_owned(),
        (_, Some(error)) if manifest.start_ns.is_some() => format!(
            "failed ({error}); `fleetprof finalize RESULT` makes tables of what its raw log has, and until then it"
        ),
        (_, Some(error)) => format!("failed ({error}), so it"),
        (state, None) => format!("was left {state}, so it"),
    };
    Err(Problem::usage(format!("recording {} {outcome} has no result", manifest.recording)))
}

pub fn stored_statuses(result: &Path, manifest: &Manifest) -> Result<Vec<NodeStatus>> {
    require_finished(manifest)?;
    let id = &manifest.recording;
    if !manifest.finalized {
        bail!(Problem::usage(format!(
            "recording {id} has finished with --no-finalize, so nothing is known of its nodes until \
             `fleetprof finalize` has run on its result; `fleetprof fetch {id}` makes a copy"
        )));
    }
    let result = ResultFolder::open(result)?;
    let status = |row: NodeRow| NodeStatus {
        recording: manifest.recording.clone(),
        recording_state: result.manifest.state,
        node: row.node.to_string(),
        state: if &*row.status == "missing" { "missing" } else { "finished" }.into(),
        reason: row.reason.as_deref().map(str::to_owned),
        samples: row.perf_samples() as u64,
        lost_samples: row.lost_samples as u64,
        clock_error_ns: row.clock_error_ns,
        command_running: false,
        exit_code: row.exit_code,
        processes: Vec::new(),
    };
    Ok(result.rows()?.into_iter().map(status).collect())
}

fn has_mask(target: &Target) -> bool {
    target.to_args().iter().any(|word| word.contains(MASK))
}

/// Returns the target to resume. A masked command must never run, so without `kept` it is emptied.
pub fn unmask_target(mut logged: Target, kept: Option<Target>) -> Target {
    if let (true, Target::Launch { command, .. }) = (has_mask(&logged), &mut logged) {
        command.clear();
    }
    kept.unwrap_or(logged)
}

/// Secrets are masked in a result's command. A standing coordinator needs the real command after a
/// restart, so it keeps that in a private file outside the result, until the recording ends.
impl ResultStore {
    fn commands_folder(&self) -> Option<PathBuf> {
        let Self::Standing(results) = self else { return None };
        Some(results.with_file_name("commands"))
    }

    pub fn keep_command(&self, id: &RecordingId, target: &Target) -> Result<()> {
        let Some(folder) = self.commands_folder().filter(|_| has_mask(&target.masked())) else {
            return Ok(());
        };
        create_private_folder(&folder)?;
        write_private(&folder.join(id.as_str()), &serde_json::to_vec(target)?)
    }

    pub fn kept_command(&self, id: &RecordingId) -> Option<Target> {
        let bytes = read_if_present(&self.commands_folder()?.join(id.as_str())).ok()??;
        serde_json::from_slice(&bytes).ok()
    }

    pub fn forget_command(&self, id: &RecordingId) {
        let _ = self.commands_folder().map(|folder| fs::remove_file(folder.join(id.as_str())));
    }

    /// Deletes the commands of ended recordings, which a killed coordinator leaves behind.
    pub fn forget_stale_commands(&self) {
        let is_running = |id| self.find(&id).is_ok_and(|(_, found)| found.exit_status.is_none());
        for entry in self.commands_folder().into_iter().flat_map(fs::read_dir).flatten().flatten() {
            if !entry.file_name().to_string_lossy().parse().is_ok_and(is_running) {
                let _ = fs::remove_file(entry.path());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_path_leads_outside_a_result_or_to_a_secret() {
        for path in [
            "../secrets.json",
            "/etc/passwd",
            "raw/../../x",
            "raw/..",
            "raw/",
            "control.ticket",
            "x/y",
        ] {
            assert!(!ResultFile::is_part_of_result(path), "{path}");
        }
        assert!(
            ["manifest.json", "raw/log", "logs/cn1.stdout"]
                .into_iter()
                .all(ResultFile::is_part_of_result)
        );
    }
}
