//! A process's own view of the file system. It is reached through `/proc`, because `setns` fails
//! in a process that has threads.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use fleetprof_shared::batch::Pid;
use rustix::fs::{Mode, OFlags, ResolveFlags, open, openat, openat2};
use rustix::io::Errno;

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
}

/// As [`Root::look_at`], in the agent's own view.
pub fn look_at(path: &Path) -> Option<File> {
    open(path, LOOK_ONLY, Mode::empty()).ok().map(File::from)
}

pub fn reopen_for_reading(handle: &File) -> io::Result<File> {
    if !handle.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    File::open(format!("/proc/self/fd/{}", handle.as_raw_fd()))
}
