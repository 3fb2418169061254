//! Opens the very file that a process mapped, and keeps it open. The process is not trusted: its
//! paths may lead anywhere, and its files may change.

use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use fleetprof_shared::batch::{Content, Pid};
use fleetprof_shared::digest::Hasher;
use procfs::process::{MMapPath, Process};
use rustix::fs::{MemfdFlags, Mode, OFlags, ResolveFlags, makedev, memfd_create, open, openat2};

use crate::perf::Mapping;

/// Opening this way has no side effects, even on a device or a FIFO.
const LOOK_ONLY: OFlags = OFlags::PATH.union(OFlags::CLOEXEC);

pub struct HeldFile {
    pub file: Arc<File>,
    stamp: Stamp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Stamp {
    size: u64,
    modified: (i64, i64),
}

impl From<Metadata> for Stamp {
    fn from(metadata: Metadata) -> Self {
        Self { size: metadata.len(), modified: (metadata.mtime(), metadata.mtime_nsec()) }
    }
}

impl HeldFile {
    pub fn open(pid: Pid, mapping: &Mapping) -> Result<Self> {
        let wanted = mapping.file;
        // Overlay and btrfs mounts report other devices than the mapping does, so inside the
        // process's own view the inode alone decides.
        let same_inode = |found: &Metadata| found.is_file() && found.ino() == wanted.inode;
        let same_file = |found: &Metadata| {
            same_inode(found) && found.dev() == makedev(wanted.major, wanted.minor)
        };
        let mapped = format!("/proc/{}/map_files/{:x}-{:x}", pid.0, mapping.start, mapping.end);
        let found = checked(open(mapped, LOOK_ONLY, Mode::empty()), same_inode)
            .or_else(|| checked(in_root_of(pid, &mapping.path), same_inode))
            // The process may have exited already.
            .or_else(|| checked(open(&mapping.path, LOOK_ONLY, Mode::empty()), same_file))
            .context("it was deleted or replaced before the agent could open it")?;
        let readable = File::open(format!("/proc/self/fd/{}", found.as_raw_fd()));
        Self::hold(readable.context("the agent cannot read it")?)
    }

    /// The vDSO is in no file, but every 64-bit process has the same one as ours.
    pub fn vdso() -> Result<Self> {
        let me = Process::myself()?;
        let Some(map) = me.maps()?.into_iter().find(|map| map.pathname == MMapPath::Vdso) else {
            bail!("the agent has no vDSO of its own to copy");
        };
        let mut image = vec![0; (map.address.1 - map.address.0) as usize];
        me.mem()?.read_exact_at(&mut image, map.address.0)?;
        let mut file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC)?);
        file.write_all(&image)?;
        Self::hold(file)
    }

    fn hold(file: File) -> Result<Self> {
        let mut magic = [0; 4];
        ensure!(
            file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"\x7fELF",
            "it is not an ELF file"
        );
        Ok(Self { stamp: file.metadata()?.into(), file: Arc::new(file) })
    }

    /// False once the file has been rewritten in place.
    pub fn is_unchanged(&self) -> bool {
        self.file.metadata().is_ok_and(|now| Stamp::from(now) == self.stamp)
    }

    pub fn content(&self) -> Result<Content> {
        use io::{BufReader, Seek};
        let (mut file, mut hasher) = (&*self.file, Hasher::default());
        file.rewind()?;
        let size = io::copy(&mut BufReader::with_capacity(256 << 10, file), &mut hasher)?;
        ensure!(self.is_unchanged(), "it was rewritten while in use");
        Ok(Content { digest: hasher.finish(), size })
    }
}

fn checked(
    opened: rustix::io::Result<OwnedFd>,
    accept: impl Fn(&Metadata) -> bool,
) -> Option<File> {
    let file = File::from(opened.ok()?);
    accept(&file.metadata().ok()?).then_some(file)
}

fn in_root_of(pid: Pid, path: &Path) -> rustix::io::Result<OwnedFd> {
    let root = open(format!("/proc/{}/root", pid.0), LOOK_ONLY, Mode::empty())?;
    openat2(
        root,
        path,
        LOOK_ONLY,
        Mode::empty(),
        ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS,
    )
}
