//! The folders of a result.

use std::path::{Path, PathBuf};

const RAW: &str = "raw";
const LOGS: &str = "logs";
pub const BINARIES: &str = "binaries";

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
