//! The folders of a result. It has a program's names and output, so all of it is its owner's alone.

use std::fs::{DirBuilder, File};
use std::io;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

const RAW: &str = "raw";
const LOGS: &str = "logs";
pub const BINARIES: &str = "binaries";

/// In the result folder of an embedded coordinator, while it runs.
pub const CONTROL_TICKET: &str = "control.ticket";

/// In the same folder, while a snapshot is being copied.
pub const SNAPSHOTS: &str = ".snapshots";

pub fn raw_folder(result: &Path) -> PathBuf {
    result.join(RAW)
}

pub fn log_path(result: &Path) -> PathBuf {
    raw_folder(result).join("log")
}

pub fn logs_folder(result: &Path) -> PathBuf {
    result.join(LOGS)
}

/// Only an archive, or a result that is yet to be finalized, has it.
pub fn binaries_folder(result: &Path) -> PathBuf {
    result.join(BINARIES)
}

/// Every folder that a result can have.
pub fn subfolders() -> impl Iterator<Item = &'static str> {
    crate::tables::NAMES.iter().copied().chain([RAW, LOGS, BINARIES])
}

/// With any above it that are missing.
pub fn create_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

/// Empties one that is there.
pub fn create_file(path: &Path) -> io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}
