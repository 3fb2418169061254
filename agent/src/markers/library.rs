//! The collector library as a file, and the environment that leads a program to it.

use std::ffi::{CStr, OsString};
use std::fs::{self, DirBuilder, File, Permissions};
use std::io::Write;
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use fleetprof_markers::{LIBRARY, TICKET_VARIABLE};
use fleetprof_shared::clock::boot_id;
use fleetprof_shared::digest::{Digest, random_bytes};
use fleetprof_shared::files::{create_private_folder, xdg_folder};
use rustix::fs::{StatVfsMountFlags, statvfs};
use rustix::process::geteuid;

const PREFIX: &str = "libfleetprof-itt-";

pub const LIBRARY_VARIABLE: &str = text(fleetprof_markers::LIBRARY_VARIABLE);

const fn text(name: &CStr) -> &str {
    match name.to_str() {
        Ok(text) => text,
        Err(_) => panic!("the names of variables are ASCII"),
    }
}

pub fn is_library(path: &Path) -> bool {
    path.file_name().is_some_and(|name| name.as_bytes().starts_with(PREFIX.as_bytes()))
}

/// Whether this process descends from a recording's command, and so has that recording's library.
pub fn is_invited() -> bool {
    let library = std::env::var_os(LIBRARY_VARIABLE);
    std::env::var_os(text(TICKET_VARIABLE)).is_some()
        && library.is_some_and(|path| is_library(path.as_ref()))
}

/// Its name follows from its bytes, so one that a program has loaded is never changed.
pub fn install_library(folder: Option<&Path>) -> Result<PathBuf> {
    if let Some(folder) = folder {
        return install_in(&std::path::absolute(folder)?);
    }
    let user = geteuid();
    let cache = xdg_folder("XDG_CACHE_HOME", ".cache");
    // A command that root launches may well go on as another user.
    let of_machine = user.is_root().then(|| PathBuf::from("/var/cache/fleetprof-markers"));
    let folders = [
        of_machine.filter(|_| std::env::var_os("XDG_CACHE_HOME").is_none()),
        cache.filter(|cache| create_private_folder(cache).is_ok()).map(|it| it.join("markers")),
        Some(std::env::temp_dir().join(format!("fleetprof-markers-{}", user.as_raw()))),
    ];
    let mut failures = Vec::new();
    for folder in folders.into_iter().flatten() {
        match install_in(&folder) {
            Ok(path) => return Ok(path),
            Err(error) => failures.push(format!("{error:#}")),
        }
    }
    Err(anyhow!("{}; set XDG_CACHE_HOME to a folder of your own", failures.join(", and ")))
}

fn install_in(folder: &Path) -> Result<PathBuf> {
    let path = folder.join(format!("{PREFIX}{}.so", &Digest::of(LIBRARY).to_string()[..12]));
    let install = || {
        if !folder.exists() {
            DirBuilder::new().recursive(true).mode(0o755).create(folder)?;
            // Whatever the umask: libittnotify copes badly with a collector that it cannot load.
            fs::set_permissions(folder, Permissions::from_mode(0o755))?;
        }
        let (found, user) = (fs::symlink_metadata(folder)?, geteuid().as_raw());
        // Whoever can swap the file can run code in the program.
        let is_safe = |it: &fs::Metadata| [user, 0].contains(&it.uid()) && it.mode() & 0o002 == 0;
        ensure!(
            [user, 0].contains(&found.uid()) && is_safe(&fs::metadata(folder)?),
            "other users can write there"
        );
        ensure!(!statvfs(folder)?.f_flag.contains(StatVfsMountFlags::NOEXEC), "it is noexec");
        if fs::symlink_metadata(&path).is_ok_and(|it| it.is_file() && is_safe(&it))
            && fs::read(&path).is_ok_and(|bytes| bytes == LIBRARY)
        {
            return Ok(());
        }
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(LIBRARY)?;
        file.as_file().set_permissions(Permissions::from_mode(0o644))?;
        file.persist(&path)?;
        Ok(())
    };
    install().with_context(|| format!("cannot put the ITT library in {}", folder.display()))?;
    Ok(path)
}

/// For as long as this lives, a launched program waits to be greeted when it loads the library.
pub struct Invitation {
    path: PathBuf,
    pub(super) ticket: u64,
    _lock: File,
}

impl Invitation {
    pub fn new(folder: Option<&Path>) -> Result<Self> {
        // NFS may know no larger offsets, and zero stands for no ticket.
        let (path, ticket) =
            (install_library(folder)?, u32::from_le_bytes(random_bytes()) >> 1 | 1);
        let file = File::open(&path)?;
        lock_byte(&file, ticket).with_context(|| {
            format!("cannot lock {}; set XDG_CACHE_HOME to a local folder", path.display())
        })?;
        Ok(Self { path, ticket: ticket.into(), _lock: file })
    }

    pub fn variables(&self) -> Variables {
        Variables { library: self.path.clone(), ticket: format!("{}/{}", self.ticket, boot_id()) }
    }
}

/// What leads a program to the library, and to wait for its greeting.
pub struct Variables {
    library: PathBuf,
    ticket: String,
}

impl Variables {
    /// A child that is not followed must not wait, so then only a child of this `parent` does.
    pub fn for_children_of(&self, parent: Option<i32>) -> [(OsString, OsString); 2] {
        let parent = parent.map(|pid| format!("/{pid}")).unwrap_or_default();
        [
            (LIBRARY_VARIABLE.into(), self.library.clone().into()),
            (text(TICKET_VARIABLE).into(), format!("{}{parent}", self.ticket).into()),
        ]
    }
}

/// The kind that belongs to the open file. A process's own would go with any `close` of that file.
#[expect(unsafe_code)]
fn lock_byte(file: &File, place: u32) -> std::io::Result<()> {
    let (l_type, l_start) = (libc::F_RDLCK as i16, place.into());
    let lock = libc::flock { l_type, l_whence: 0, l_start, l_len: 1, l_pid: 0 };
    // SAFETY: the descriptor is open, and the kernel only reads `lock`.
    match unsafe { libc::fcntl(file.as_raw_fd(), libc::F_OFD_SETLK, &lock) } {
        0 => Ok(()),
        _ => Err(std::io::Error::last_os_error()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_damaged_library_is_replaced_and_a_folder_that_anyone_can_write_is_refused() {
        let folder = tempfile::tempdir().unwrap();
        let path = install_library(Some(folder.path())).unwrap();
        assert!(is_library(&path));
        fs::write(&path, "damaged").unwrap();
        assert_eq!(fs::read(install_library(Some(folder.path())).unwrap()).unwrap(), LIBRARY);

        fs::set_permissions(folder.path(), Permissions::from_mode(0o1777)).unwrap();
        let refusal = format!("{:#}", install_library(Some(folder.path())).unwrap_err());
        assert!(refusal.ends_with("other users can write there"), "{refusal}");
    }
}
