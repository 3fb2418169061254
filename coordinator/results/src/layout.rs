//! The folders of a result.

use std::path::{Path, PathBuf};

const RAW: &str = "raw";
const LOGS: &str = "logs";

pub fn raw_folder(result: &Path) -> PathBuf {
    result.join(RAW)
}

pub fn logs_folder(result: &Path) -> PathBuf {
    result.join(LOGS)
}

/// Every folder that a result can have.
pub fn subfolders() -> impl Iterator<Item = &'static str> {
    crate::tables::NAMES.iter().copied().chain([RAW, LOGS])
}
