//! Opening, finalizing and summarizing a result folder.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Result, anyhow};
use fleetprof_analysis::detect::hang::StackReport;
use fleetprof_analysis::detect::{Comparison, ComparisonOptions};
use fleetprof_analysis::model::Profile;
use fleetprof_analysis::model::samples::SampleFilter;
use fleetprof_analysis::render::report::{self, FrameRates, Inlined, Report};
use fleetprof_core::problem::Problem;
use fleetprof_core::sync::lock;
use fleetprof_core::text::{self, printable};
use fleetprof_results::ResultFolder;
use fleetprof_results::layout::logs_folder;
use fleetprof_results::manifest::Manifest;
use fleetprof_shared::os::signals::StopSignals;

use super::{ProgressDisplay, SearchArgs, say, terminal, usage, warn};
use crate::finalize::{FinalizeOptions, FinalizeOutcome, finalize};
use crate::store::binary_cache::BinaryCache;
use crate::store::claimed_folder::{ClaimedFolder, newest_result};
use crate::store::local_recordings::{as_abandoned, was_killed};
use crate::store::results::require_finished;

const SUMMARY_FUNCTIONS: usize = 10;
const PROGRESS_INTERVAL: Duration = Duration::from_millis(200);

pub fn named_or_newest(named: Option<&PathBuf>) -> Result<PathBuf, Problem> {
    let missing = || usage!("there is no fleetprof-NNN folder here; name a result folder");
    named.cloned().or_else(newest_result).ok_or_else(missing)
}

/// Opens a finished result for analysis, and verifies its checksums.
pub fn open_result(named: Option<&PathBuf>) -> Result<ResultFolder> {
    let path = named_or_newest(named)?;
    if was_killed(&path) {
        require_finished(&as_abandoned(Manifest::read(&path)?))?;
    }
    let whole = ResultFolder::open(&path).and_then(|result| result.check().map(|()| result));
    let result = whole.map_err(|error| usage!("{error:#}"))?;
    if result.manifest.cut_at.is_some() {
        warn(format!("the recording in {} was cut short, and may lack its end", path.display()));
    }
    Ok(result)
}

pub fn finalize_options(result: &Path, search: &SearchArgs) -> Result<FinalizeOptions> {
    Ok(FinalizeOptions {
        caches: BinaryCache::folders_near(result),
        search_dirs: search.folders(true)?,
        ..FinalizeOptions::default()
    })
}

pub fn finalize_with_progress(
    result: &Path,
    options: &FinalizeOptions,
    quiet: bool,
) -> Result<FinalizeOutcome> {
    let ((done, is_done), mut progress) = (channel::<()>(), ProgressDisplay::new(quiet, false));
    let finalized = std::thread::scope(|scope| {
        let thread = scope.spawn(move || (finalize(result, options), drop(done)).0);
        while is_done.recv_timeout(PROGRESS_INTERVAL) == Err(RecvTimeoutError::Timeout) {
            let work = *lock(&options.progress);
            progress.show_finalizing(work);
        }
        thread.join().map_err(|_| anyhow!("finalization hit a bug; the result is as it was"))?
    })?;
    drop(progress);
    finalized.warnings.iter().for_each(|warning| warn(printable(warning)));
    Ok(finalized)
}

/// Prints the closing summary of `record`, `finalize` or `snapshot`. If `quiet`, prints only the
/// warnings that are not in `already_warned`.
pub fn print_summary(path: &Path, quiet: bool, already_warned: &[String]) -> Result<()> {
    let (logs, shown) = (logs_folder(path), path.display());
    let output = logs.exists().then(|| format!(" (the command's output is in {})", logs.display()));
    let location = format!("Result: {shown}{}", output.unwrap_or_default());
    if !Manifest::read(path)?.finalized {
        if !quiet {
            let hint = format!("make them with `fleetprof finalize {shown}`");
            say(format!("{location}\nIt has no tables yet; {hint}."));
        }
        return Ok(());
    }
    let result = ResultFolder::open(path)?;
    result.check()?;
    let profile = Profile::open(&result, SampleFilter::default())?;
    if quiet {
        let warnings = report::warnings(&profile)?;
        warnings.iter().filter(|line| !already_warned.contains(line)).for_each(warn);
        return Ok(());
    }
    let report = Report::new(&profile, Inlined::ToOuter, FrameRates::default())?;
    let width = terminal::width(std::io::stderr());
    say(format!("\n{}\n{location}", report.to_text(None, SUMMARY_FUNCTIONS, width)));
    if let Ok(Some(hang)) = StackReport::if_relevant(&profile) {
        say(format!("\n{}", hang.to_text(false, width).trim_end()));
    } else if profile.members(profile.default_member_kind()?)?.len() > 1 {
        // The recording succeeded, so a failed comparison must not change the exit status.
        let verdict = match Comparison::new(&profile, &ComparisonOptions::default()) {
            Ok(comparison) => comparison.verdict,
            Err(error) => format!("No verdict: {error:#}"),
        };
        let verdict = text::wrap_line(&verdict, width.unwrap_or(usize::MAX), "");
        say(format!("\n{}", verdict.trim_end()));
    }
    Ok(())
}

/// Runs `fetch` or `snapshot`, and returns the exit status. `copy` fills the folder, which is
/// removed again if that fails or a signal arrives, and `report` then tells the user of it.
pub async fn receive_result(
    folder: Option<&Path>,
    interrupted: &str,
    copy: impl AsyncFnOnce(&Path) -> Result<()>,
    report: impl FnOnce(&Path) -> Result<()>,
) -> Result<u8> {
    let mut signals = StopSignals::install()?;
    let mut folder = ClaimedFolder::claim_for_copy(folder)?;
    tokio::select! {
        outcome = copy(&folder.path) => outcome?,
        signal = signals.next() => {
            say(format!("{interrupted}, and the recording is not affected."));
            return Ok(128 + signal as u8);
        }
    }
    folder.set_kept(true);
    report(&folder.path)?;
    let Manifest { error, recording, .. } = Manifest::read(&folder.path)?;
    error.map_or(Ok(0), |error| Err(anyhow!("recording {recording} failed: {error}")))
}
