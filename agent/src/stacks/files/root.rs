//! A process's own view of the file system. It is reached through `/proc`, because `setns` fails
//! in a process that has threads.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use fleetprof_shared::batch::Pid;
use fleetprof_shared::files::path_of_descriptor;
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat, openat2};
use rustix::io::Errno;

use crate::rights::Rights;

/// Opening this way has no side effects, even on a device or a FIFO.
const LOOK_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub struct Root(File);

impl Root {
    pub fn of(pid: Pid) -> Option<Self> {
        look_at(format!("/proc/{}/root", pid.0).as_ref()).map(Self)
    }

    /// A handle that can be examined but not read. No link leads out of the root.
    pub fn look_at(&self, path: &Path) -> Option<File> {
        let resolve = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let opened = match openat2(&self.0, path, LOOK_ONLY, Mode::empty(), resolve) {
            // Before Linux 5.6 a link can lead out, and only the caller's checks stand in its way.
            Err(Errno::NOSYS | Errno::PERM) => {
                openat(&self.0, path.strip_prefix("/").ok()?, LOOK_ONLY, Mode::empty())
            }
            opened => opened,
        };
        opened.ok().map(File::from)
    }

    pub fn of_agent() -> Option<Self> {
        look_at("/".as_ref()).map(Self)
    }

    /// `None` if there is no such file. It is an error if those rights would not have reached it.
    pub fn open_with(&self, rights: &Rights, path: &Path) -> Option<io::Result<File>> {
        let base = place_of(&self.0)?;
        // For a process in a chroot, `/proc` gives the path from our own root.
        let from_ours = || self.look_at(&Path::new("/").join(path.strip_prefix(&base).ok()?));
        let handle = self.look_at(path).or_else(from_ours)?;
        let allowed = match rights {
            Rights::All => Some(handle),
            _ => self.walk(rights, place_of(&handle)?.strip_prefix(&base).ok()?),
        };
        Some(allowed.ok_or_else(forbidden).and_then(|handle| reopen_for_reading(&handle)))
    }

    /// Step by step, so that nothing can be swapped between a check and the use of what it passed.
    fn walk(&self, rights: &Rights, inside: &Path) -> Option<File> {
        let step = |folder: File, name| {
            rights.may_search(&folder).then_some(())?;
            openat(&folder, name, LOOK_ONLY | OFlags::NOFOLLOW, Mode::empty()).ok().map(File::from)
        };
        inside.iter().try_fold(self.0.try_clone().ok()?, step).filter(|file| rights.may_read(file))
    }
}

pub fn forbidden() -> io::Error {
    io::Error::other("the profiled process's user may not read it")
}

/// With no links in it.
fn place_of(handle: &File) -> Option<PathBuf> {
    std::fs::read_link(path_of_descriptor(handle)).ok()
}

/// As [`Root::look_at`], in the agent's own view.
pub fn look_at(path: &Path) -> Option<File> {
    open(path, LOOK_ONLY, Mode::empty()).ok().map(File::from)
}

pub fn reopen_for_reading(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(path_of_descriptor(handle))
}
