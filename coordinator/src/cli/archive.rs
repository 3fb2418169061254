//! `archive`: finalizes a copy of the result, and packs it with every file that names its code.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use fleetprof_agent::StopSignals;
use fleetprof_results::ResultFolder;
use fleetprof_results::layout::binaries_folder;
use fleetprof_results::render::{abridged, printable};
use fleetprof_shared::problem::Problem;

use tokio::task::yield_now;

use super::args::ArchiveArgs;
use super::finalize::{settings_for, with_progress};
use super::output::{emit, say};
use super::report::named_or_newest;
use crate::archive::{SUFFIX, fetch_missing, pack};
use crate::finalize::{Packer, lock_log, pack_found_file};
use crate::server::copy_result;

/// A signal takes effect between two steps, so that the copy is cleared away.
pub async fn run(args: ArchiveArgs) -> Result<u8> {
    let mut signals = StopSignals::install()?;
    tokio::select! {
        biased;
        signal = signals.next() => Ok(128 + signal as u8),
        outcome = archive(args) => outcome.map(|()| 0),
    }
}

async fn archive(args: ArchiveArgs) -> Result<()> {
    let result = named_or_newest(args.result.as_ref())?;
    let has_raw_log = ResultFolder::open(&result).map_or(true, |result| result.has_raw_log());
    let _unchanging = has_raw_log.then(|| lock_log(&result)).transpose()?;
    let top = PathBuf::from(result.canonicalize()?.file_name().context("it has no name")?);
    let path = args.output.clone().unwrap_or_else(|| top.with_added_extension(&SUFFIX[1..]));
    let shown = path.display();
    let taken = || {
        Problem::usage(format!(
            "{shown} already exists, and is never overwritten; choose another -o"
        ))
    };
    ensure!(path.symlink_metadata().is_err(), taken());
    let beside = path.parent().filter(|folder| *folder != "").unwrap_or(".".as_ref());
    let scratch = tempfile::Builder::new().prefix(".fleetprof-archive-").tempdir_in(beside);
    let scratch = scratch.map_err(|_| {
        Problem::usage(format!(
            "cannot write {shown}; give -o a file in a folder that you can write to"
        ))
    })?;

    copy_result(&result, scratch.path())?;
    yield_now().await;
    if has_raw_log {
        add_files(&result, scratch.path(), &args).await?;
    } else {
        say("warning: the raw log was discarded, so the archive has the tables alone");
    }
    yield_now().await;
    let file = tempfile::NamedTempFile::new_in(scratch.path())?;
    pack(scratch.path(), &top, file.as_file()).with_context(|| format!("cannot write {shown}"))?;
    yield_now().await;
    file.persist_noclobber(&path).with_context(taken)?;
    emit(&format!("{shown}\n"))
}

async fn add_files(result: &Path, copy: &Path, args: &ArchiveArgs) -> Result<()> {
    let settings = settings_for(result, &args.search)?;
    let mut missing = Packer::default().pack(copy, &settings.caches)?;
    if let Some(ticket) = args.ticket.or_from_environment().filter(|_| !missing.is_empty()) {
        match fetch_missing(missing.clone(), copy, &ticket).await {
            Ok(still) => missing = still,
            // A ticket in the environment may have nothing to do with this result.
            Err(_) if args.ticket.ticket.is_none() => {}
            Err(error) => return Err(error),
        }
    }
    for path in with_progress(copy, &settings, args.quiet)?.files {
        if !path.starts_with(binaries_folder(copy)) {
            let digest = pack_found_file(copy, &path)?;
            missing.retain(|(_, content)| content.digest != digest);
        }
    }
    if !missing.is_empty() {
        let paths: Vec<_> = missing.iter().map(|(path, _)| printable(path)).collect();
        say(format!(
            "warning: the archive keeps the names found so far, but lacks the nodes' own copies of {}, \
             which are not in this user's cache; give their folder with --search-dir, or if a standing \
             coordinator made the recording, give its --ticket",
            abridged(&paths, 4)
        ));
    }
    Ok(())
}
