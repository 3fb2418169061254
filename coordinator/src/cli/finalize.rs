//! `finalize`.

use std::path::{Path, PathBuf};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use fleetprof_results::ResultFolder;
use fleetprof_results::manifest::MANIFEST;
use fleetprof_results::render::printable;
use fleetprof_shared::problem::Problem;

use super::args::{FinalizeArgs, SearchArgs};
use super::output::say;
use super::progress::Progress;
use super::report::{named_or_newest, summarize};
use crate::archive;
use crate::finalize::{BinaryCache, Finalized, Settings, finalize};
use crate::local::result_folder::ClaimedFolder;
use crate::local::salvage::take_in_spools;

const SHOW_EVERY: Duration = Duration::from_millis(200);

pub fn run(args: &FinalizeArgs) -> Result<()> {
    let mut result = named_or_newest(args.result.as_ref())?;
    let settings =
        Settings { discards_raw: args.discard_raw, ..settings_for(&result, &args.search)? };
    ensure!(
        result.is_file() || args.result_dir.is_none(),
        Problem::usage(
            "a result folder is finalized in place; -o is only for unpacking an archive"
        )
    );
    if result.is_file() {
        let name = result.file_name().unwrap_or_default().to_string_lossy();
        let beside =
            name.strip_suffix(archive::SUFFIX).filter(|name| !name.is_empty()).map(PathBuf::from);
        let wanted = args.result_dir.clone().or(beside);
        if let Some(unpacked) = wanted.as_ref().filter(|folder| folder.join(MANIFEST).exists()) {
            let unpacked = unpacked.display();
            bail!(Problem::usage(format!(
                "{unpacked} holds a result already; run `fleetprof finalize {unpacked}`, or choose another -o"
            )));
        }
        let mut folder = ClaimedFolder::claim(wanted.as_deref())?;
        archive::unpack(&result, &folder.path)
            .map_err(|error| Problem::usage(format!("{error:#}")))?;
        folder.set_kept(true);
        result = folder.path.clone();
        if ResultFolder::open(&result).is_ok_and(|unpacked| !unpacked.has_raw_log()) {
            say("warning: the archive has no raw log, so its tables are unpacked as they are");
            return summarize(&result, args.quiet, &[]);
        }
    }
    take_in_spools(&result, &settings.caches)?;
    with_progress(&result, &settings, args.quiet)?;
    summarize(&result, args.quiet, &[])
}

pub fn settings_for(result: &Path, search: &SearchArgs) -> Result<Settings> {
    Ok(Settings {
        caches: BinaryCache::folders_near(result),
        search_dirs: search.folders(true)?,
        ..Settings::default()
    })
}

pub fn with_progress(result: &Path, settings: &Settings, quiet: bool) -> Result<Finalized> {
    let ((done, is_done), mut progress) = (channel::<()>(), Progress::new(quiet, false));
    let finalized = std::thread::scope(|scope| {
        let work = scope.spawn(move || (finalize(result, settings), drop(done)).0);
        while is_done.recv_timeout(SHOW_EVERY) == Err(RecvTimeoutError::Timeout) {
            progress.show_finalizing(settings.progress.now());
        }
        work.join().map_err(|_| anyhow!("finalization hit a bug; the result is as it was"))?
    })?;
    drop(progress);
    finalized.warnings.iter().for_each(|warning| say(format!("warning: {}", printable(warning))));
    Ok(finalized)
}
