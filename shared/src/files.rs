//! Private folders, atomic writes and locks.

use std::fs::{DirBuilder, File, TryLockError};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};

use crate::problem::Problem;

/// Of the state folders of a coordinator and an agent.
const STATE_FORMAT: u32 = 1;

pub fn create_private_folder(path: &Path) -> Result<()> {
    let created = DirBuilder::new().recursive(true).mode(0o700).create(path);
    created.with_context(|| format!("cannot create the folder {}", path.display()))
}

/// It is no error if there is none.
pub fn remove_folder(folder: &Path) -> Result<()> {
    match std::fs::remove_dir_all(folder) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            Err(error).with_context(|| format!("cannot delete {}", folder.display()))
        }
        _ => Ok(()),
    }
}

/// Replaces a file with one that only its owner can read. A crash leaves the old or the new.
pub fn write_private(path: &Path, bytes: &[u8]) -> Result<()> {
    let write = || -> io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(Path::new(".")))?;
        file.write_all(bytes)?;
        file.as_file().sync_data()?;
        file.persist(path)?;
        Ok(())
    };
    write().with_context(|| format!("cannot write {}", path.display()))
}

/// The file's bytes, or `None` if there is no such file.
pub fn read_if_present(path: &Path) -> Result<Option<Vec<u8>>> {
    match std::fs::read(path) {
        Ok(bytes) => Ok(Some(bytes)),
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        Err(error) => Err(error).with_context(|| format!("cannot read {}", path.display())),
    }
}

/// Takes a state folder for this process, or returns `None` if another has it. The kernel drops
/// the lock with the process, so one that was killed never blocks the next.
pub fn lock_folder(folder: &Path) -> Result<Option<File>> {
    create_private_folder(folder)?;
    let path = folder.join("lock");
    let cannot = || format!("cannot lock {}", path.display());
    let file =
        File::options().create(true).append(true).mode(0o600).open(&path).with_context(cannot)?;
    match file.try_lock() {
        Ok(()) => Ok(Some(file)),
        Err(TryLockError::WouldBlock) => Ok(None),
        Err(TryLockError::Error(error)) => Err(error).with_context(cannot),
    }
}

/// Marks a state folder with its format, or refuses one that a newer fleetprof has marked.
pub fn check_state_format(folder: &Path) -> Result<()> {
    let path = folder.join("format");
    let Some(text) = read_if_present(&path)? else {
        // The mark can wait, and a full disk must not keep what is there from being served.
        return write_private(&path, format!("{STATE_FORMAT}\n").as_bytes()).or(Ok(()));
    };
    let format: u32 = serde_json::from_slice(&text).map_err(|_| {
        Problem::usage(format!("{} should hold the number of a format; restore it", path.display()))
    })?;
    ensure!(
        format <= STATE_FORMAT,
        Problem::usage(format!(
            "{} is in format {format} and this fleetprof reads up to format {STATE_FORMAT}; upgrade it",
            folder.display()
        ))
    );
    Ok(())
}

/// Whether it may work once there is more room on the disk.
pub fn is_out_of_space(error: &anyhow::Error) -> bool {
    let mut causes = error.chain().filter_map(|cause| cause.downcast_ref::<io::Error>());
    causes.any(|it| matches!(it.kind(), io::ErrorKind::StorageFull | io::ErrorKind::QuotaExceeded))
}

/// fleetprof's folder under an XDG base folder, whose default is `in_home`.
pub fn xdg_folder(variable: &str, in_home: &str) -> Option<PathBuf> {
    let absolute =
        |name| std::env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute());
    let base = absolute(variable).or_else(|| Some(absolute("HOME")?.join(in_home)))?;
    Some(base.join("fleetprof"))
}

/// A path that leads to this very file for as long as it is open, whatever becomes of its name.
pub fn path_of_descriptor(open: &impl AsRawFd) -> PathBuf {
    format!("/proc/self/fd/{}", open.as_raw_fd()).into()
}
