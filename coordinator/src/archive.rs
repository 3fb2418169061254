//! A result as one `.tar.gz` file, with one folder at its top.

use std::fs::File;
use std::io::{self, BufReader, BufWriter};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use flate2::Compression;
use flate2::bufread::GzDecoder;
use flate2::write::GzEncoder;
use fleetprof_results::layout::{BINARIES, create_file, create_folder};
use fleetprof_results::manifest::{MANIFEST, Manifest};
use fleetprof_shared::batch::Content;
use fleetprof_shared::problem::Problem;

use crate::api::ResultFile;
use crate::client::Client;
use crate::server::files_of;

pub const SUFFIX: &str = ".tar.gz";

/// Debug info packs to a quarter at any level, and the higher ones take several times as long.
const LEVEL: Compression = Compression::new(2);

pub fn pack(result: &Path, top: &Path, to: &File) -> Result<()> {
    let mut archive = tar::Builder::new(GzEncoder::new(BufWriter::new(to), LEVEL));
    for file in files_of(result)? {
        archive.append_path_with_name(result.join(&file.path), top.join(&file.path))?;
    }
    archive.into_inner()?.finish()?.into_inner().map_err(|error| error.into_error())?;
    Ok(to.sync_data()?)
}

/// Takes only what a result can have, so no entry leads outside `to`.
pub fn unpack(path: &Path, to: &Path) -> Result<()> {
    let unpack = || {
        let mut archive = tar::Archive::new(GzDecoder::new(BufReader::new(File::open(path)?)));
        for entry in archive.entries()? {
            let mut entry = entry?;
            let name = entry.path()?.to_string_lossy().trim_start_matches("./").to_owned();
            let name = name.split_once('/').map_or("", |(_, inside)| inside);
            if entry.header().entry_type().is_file() && ResultFile::is_part_of_result(name) {
                let target = to.join(name);
                create_folder(target.parent().unwrap_or(to))?;
                io::copy(&mut entry, &mut create_file(&target)?)?;
            }
        }
        // The checksum comes last.
        io::copy(&mut archive.into_inner(), &mut io::sink())?;
        ensure!(to.join(MANIFEST).exists(), "it holds no result");
        Ok(())
    };
    unpack().with_context(|| {
        format!(
            "cannot unpack {}; give a result folder, or a whole file from `fleetprof archive`",
            path.display()
        )
    })
}

/// Takes binaries from a standing coordinator. Returns those that its cache no longer has.
pub async fn fetch_missing(
    files: Vec<(String, Content)>,
    copy: &Path,
    ticket: &Path,
) -> Result<Vec<(String, Content)>> {
    let id = Manifest::read(copy)?.recording.parse().map_err(Problem::usage)?;
    let (client, mut missing) = (Client::open(ticket).await?, Vec::new());
    for (shown, content) in files {
        if client.copy_file(&id, &format!("{BINARIES}/{}", content.digest), copy).await.is_err() {
            missing.push((shown, content));
        }
    }
    client.close().await;
    Ok(missing)
}
