//! `finalize`: the tables again, from a result's raw log. They are staged, and the result is as it
//! was until all are ready, so it can be stopped at any point and run again.

use std::collections::BTreeSet;
use std::fs::{self, File, TryLockError};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use fleetprof_results::layout::{CONTROL_TICKET, binaries_folder, log_path, raw_folder};
use fleetprof_results::manifest::{Manifest, State};
use fleetprof_results::tables::{FrameRow, is_unnamed};
use fleetprof_results::{ResultFolder, StagedTable};
use fleetprof_shared::files::remove_folder;
use fleetprof_shared::problem::Problem;

use super::frames::Richness;
use super::replay::{Replay, Settings};

pub struct Finalized {
    /// The binaries and debug files on this machine that belong to the result.
    pub files: BTreeSet<PathBuf>,
    pub warnings: Vec<String>,
}

pub fn finalize(result: &Path, settings: &Settings) -> Result<Finalized> {
    let log = lock_log(result)?;
    // Again, since until the lock was ours a recording or another `finalize` could rewrite it.
    let mut manifest = Manifest::read(result)?;
    let settings = with_earlier_search_dirs(settings, &mut manifest);
    let earlier = ResultFolder::open(result).and_then(|earlier| richness(&earlier)).ok();
    let (mut replay, length) = Replay::begin(result, u64::MAX, &settings)?;
    let mut warnings = Vec::new();
    let unread = log.metadata()?.len().saturating_sub(length);
    if unread > 0 {
        let damage = format!("the raw log is damaged or cut short at byte {length}");
        // A tail that an earlier finalization has done without is no loss.
        let is_known = manifest.cut_at.is_some_and(|cut| length >= cut);
        ensure!(
            earlier.is_none() || is_known,
            "{damage}, so the tables are left as they are; copy raw/log again"
        );
        ensure!(
            !settings.discards_raw,
            "{damage}, and is not discarded unread; finalize without --discard-raw"
        );
        warnings.push(format!("{damage}, and its last {unread} bytes are left out"));
    }
    let is_cut = manifest.state != State::Finished || manifest.cut_at.is_some() || unread > 0;
    if manifest.state != State::Finished {
        warnings.push("the recording was cut short, so its last second or so is missing".into());
    }
    replay.advance_to(length)?;
    let closed = replay.close()?.context("the tables were closed twice")?;
    if is_cut {
        replay.end_at_last_sample()?;
    }
    let (summaries, recording) = replay.stage_summaries()?;
    let Richness { functions, lines } = closed.richness;
    ensure!(
        earlier.is_none_or(|earlier| earlier.functions <= functions && earlier.lines <= lines),
        "the new tables would have fewer names, because raw/names or some of the raw log is missing, \
         so the old ones are kept; give the binaries and debug files with --search-dir"
    );

    let files = closed.names.files();
    closed.names.publish()?;
    let manifest = Manifest {
        state: State::Finished,
        error: None,
        start_ns: Some(recording.start_ns),
        end_ns: Some(recording.end_ns),
        finalized: true,
        cut_at: is_cut.then_some(length),
        ..manifest
    };
    // For this moment some tables are old and some new, and no reader may take them for a result.
    Manifest { finalized: false, ..manifest.clone() }.write(result)?;
    closed.tables.into_iter().chain(summaries).try_for_each(StagedTable::publish)?;
    manifest.write(result)?;
    // Only a `record` that was killed leaves this.
    let _ = fs::remove_file(result.join(CONTROL_TICKET));
    if settings.discards_raw {
        discard_raw(result)?;
    }
    Ok(Finalized { files, warnings })
}

/// The manifest remembers those given now, for the next time.
fn with_earlier_search_dirs(settings: &Settings, manifest: &mut Manifest) -> Settings {
    let given: Vec<_> =
        settings.search_dirs.iter().map(|folder| folder.to_string_lossy().into_owned()).collect();
    manifest.search_dirs.retain(|folder| !given.contains(folder));
    let mut settings = settings.clone();
    settings.search_dirs.extend(manifest.search_dirs.iter().map(PathBuf::from));
    manifest.search_dirs.extend(given);
    settings
}

/// A running recording holds this lock too.
pub fn lock_log(result: &Path) -> Result<File> {
    let manifest = Manifest::read(result).map_err(|error| Problem::usage(format!("{error:#}")))?;
    let (shown, id) = (result.display(), &manifest.recording);
    // NFS gives an exclusive lock only on a file that is open for writing.
    let opened = File::options().read(true).write(true).open(log_path(result));
    let Ok(log) = opened.or_else(|_| File::open(log_path(result))) else {
        bail!(Problem::usage(match manifest.state {
            State::Finished => format!(
                "{shown} has no raw log, which was discarded, so it cannot be finalized again"
            ),
            State::Failed | State::Cancelled => format!(
                "{shown} has no raw log, because its recording never started or was cancelled"
            ),
            _ => format!(
                "{shown} has no raw log yet; `fleetprof fetch {id}` waits for the recording and copies it"
            ),
        }));
    };
    // Some network file systems have no locks.
    if let Err(TryLockError::WouldBlock) = log.try_lock() {
        bail!(Problem::usage(match manifest.state {
            State::Finished => format!(
                "{shown} is in use, by another `finalize` or by a `record` that waits for its command; wait \
                 for that, or work on a copy from `fleetprof fetch {shown} -o DIR`"
            ),
            _ => format!(
                "{shown} is still being recorded; wait for that, or run `fleetprof stop {shown}`"
            ),
        }));
    }
    Ok(log)
}

fn richness(result: &ResultFolder) -> Result<Richness> {
    let frames = result.some_columns::<FrameRow>(&["function", "module", "line"])?;
    Ok(Richness {
        functions: frames
            .iter()
            .filter(|frame| !is_unnamed(&frame.function, &frame.module))
            .count(),
        lines: frames.iter().filter(|frame| frame.line.is_some()).count(),
    })
}

/// Leaves only the tables, the manifest and the command's output.
pub fn discard_raw(result: &Path) -> Result<()> {
    [raw_folder(result), binaries_folder(result)]
        .iter()
        .try_for_each(|folder| remove_folder(folder))
}
