//! Where a coordinator keeps results, and what can be read from one that is not running.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fleetprof_results::ResultFolder;
use fleetprof_results::layout::{
    BINARIES, SNAPSHOTS, create_folder, log_path, raw_folder, subfolders,
};
use fleetprof_results::manifest::{MANIFEST, Manifest, State};
use fleetprof_results::tables::NodeRow;
use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::plan::Plan;
use fleetprof_shared::problem::{Kind, Problem};

use crate::api::{Listed, NodeStatus, ResultFile};
use crate::raw_log::LogReader;

pub enum Store {
    /// An embedded coordinator's only recording, in the user's own folder.
    One(RecordingId, PathBuf),
    /// A folder for each recording, under this one.
    Many(PathBuf),
}

impl Store {
    pub fn folder(&self, id: &RecordingId) -> PathBuf {
        match self {
            Self::One(own, folder) if own == id => folder.clone(),
            Self::One(_, folder) => folder.join(SNAPSHOTS).join(id.as_str()),
            Self::Many(parent) => parent.join(id.as_str()),
        }
    }

    pub fn folder_for_new(&self, id: &RecordingId) -> Result<PathBuf> {
        ensure!(
            !matches!(self, Self::One(only, _) if only != id),
            "this coordinator serves only its own recording"
        );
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

    /// A recording whose manifest cannot be read just now may still want them.
    pub fn wants_samples(&self, id: &RecordingId) -> bool {
        match self.find(id) {
            Ok((result, manifest)) if manifest.state == State::Finished => {
                log_path(&result).exists()
            }
            Ok((_, manifest)) => !manifest.state.is_over(),
            Err(problem) => problem.kind != Kind::Usage,
        }
    }

    /// Whether the recording is known not to have this node. A job's hosts are in no header.
    pub fn leaves_out(&self, id: &RecordingId, node: &NodeName) -> bool {
        let header = || LogReader::open(&self.folder(id))?.header();
        matches!(self, Self::Many(_))
            && header().is_ok_and(|it| it.nodes.iter().all(|it| it.name != *node))
    }

    /// Some may have no manifest yet.
    pub fn ids(&self) -> Vec<RecordingId> {
        match self {
            Self::One(id, _) => vec![id.clone()],
            Self::Many(parent) => {
                let entries = fs::read_dir(parent).into_iter().flatten().flatten();
                entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok()).collect()
            }
        }
    }

    /// Oldest first.
    pub fn all(&self) -> Vec<(RecordingId, Manifest)> {
        let mut all: Vec<_> = self
            .ids()
            .into_iter()
            .filter_map(|id| self.find(&id).ok().map(|(_, manifest)| (id, manifest)))
            .collect();
        all.sort_by_key(|(_, manifest)| manifest.created_ns);
        all
    }

    /// The file and its length. Only what [`files_of`] could list can be had, and for an archive,
    /// binaries from the cache.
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
    /// Both ends check this, so that neither can be led outside the folder.
    pub fn is_part_of_result(path: &str) -> bool {
        let Some((folder, name)) = path.split_once('/') else { return path == MANIFEST };
        let is_plain = !name.is_empty() && !name.starts_with('.') && !name.contains('/');
        subfolders().any(|known| known == folder) && is_plain && !name.ends_with(".staged")
    }
}

/// The manifest comes last, so that a copy says it is finished only once it is.
pub fn files_of(result: &Path) -> Result<Vec<ResultFile>> {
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

/// From a folder on this machine.
pub fn copy_result(from: &Path, to: &Path) -> Result<()> {
    for file in files_of(from)? {
        let target = to.join(&file.path);
        let copied = create_folder(target.parent().unwrap_or(to))
            .and_then(|()| fs::copy(from.join(&file.path), &target));
        copied.with_context(|| format!("cannot copy {} to {}", file.path, to.display()))?;
    }
    Ok(())
}

pub fn listed(result: &Path, manifest: Manifest) -> Listed {
    let command = serde_json::from_value(manifest.plan)
        .ok()
        .and_then(|plan: Plan| shlex::try_join(plan.target.words().iter().map(AsRef::as_ref)).ok());
    Listed {
        recording: manifest.recording,
        state: manifest.state,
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
    }
}

pub fn require_finished(manifest: &Manifest) -> Result<(), Problem> {
    let outcome = match (manifest.state, &manifest.error) {
        (State::Finished, _) => return Ok(()),
        (State::Cancelled, _) => "was cancelled, so it".to_owned(),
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
    ensure!(
        manifest.finalized,
        Problem::usage(format!(
            "recording {id} has finished with --no-finalize, so nothing is known of its nodes until `fleetprof finalize` \
         has run on its result; `fleetprof fetch {id}` makes a copy"
        ))
    );
    let result = ResultFolder::open(result)?;
    let status = |row: NodeRow| NodeStatus {
        recording: manifest.recording.clone(),
        recording_state: result.manifest.state,
        node: row.node.to_string(),
        state: if &*row.status == "missing" { "missing" } else { "finished" }.into(),
        reason: row.reason.map(|reason| reason.to_string()),
        samples: row.samples as u64,
        lost_samples: row.lost_samples as u64,
        clock_error_ns: row.clock_error_ns,
        command_running: false,
        exit_code: row.exit_code,
        processes: Vec::new(),
    };
    Ok(result.rows()?.into_iter().map(status).collect())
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
