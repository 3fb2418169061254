//! Opens the very file that a process mapped, whatever has become of its path.

use std::fs::{File, Metadata};
use std::io::{ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, Weak};

use anyhow::{Context, Error, Result, anyhow, ensure};
use fleetprof_shared::batch::Pid;
use fleetprof_shared::clock::wall_shift_ns;
use fleetprof_shared::time::{NodeTime, wall_clock_ns};
use procfs::process::{MMapPath, Process};
use rustix::fs::{MemfdFlags, fstatfs, makedev, memfd_create};

use super::MappedFile;
use super::held_file::{FileKey, HeldFile};
use super::root::{Root, forbidden, look_at, reopen_for_reading};
use crate::perf::{FileIdentity, Mapping};
use crate::rights::{IS_PRIVILEGED, Rights};
use crate::stacks::snapshot::executable_mappings;

/// On these a mapping and `stat` can report different devices for one file.
const DEVICE_HIDING: [i64; 3] =
    [libc::OVERLAYFS_SUPER_MAGIC, libc::BTRFS_SUPER_MAGIC, libc::FUSE_SUPER_MAGIC];

/// Memory that has an inode, but that JITs write their code to.
const SHARED_MEMORY: [&str; 4] = ["/memfd:", "/dev/zero", "/anon_hugepage", "/SYSV"];

pub enum Sighting {
    Found(FileKey, File),
    /// It is no ELF file, so its code was put there by the process.
    Generated,
    Missing(Error),
}

#[derive(Default)]
pub struct Opener {
    /// A process maps its libraries in a row, and they can share one descriptor for its root.
    last_root: Option<(Pid, Weak<Root>)>,
}

impl Opener {
    pub fn open(&self, relatives: &[Pid], mapping: &Mapping, at: NodeTime) -> Sighting {
        if mapping.file.inode == 0 && !mapping.is_vdso() {
            return Sighting::Generated;
        }
        let opened = if mapping.is_vdso() { vdso() } else { find(relatives, mapping, at) };
        let path = mapping.path.as_os_str().as_bytes();
        match opened.and_then(|file| Ok((file.metadata()?, file))) {
            Ok((metadata, file)) if is_elf(&file) => Sighting::Found(metadata.into(), file),
            Err(error) if !SHARED_MEMORY.iter().any(|name| path.starts_with(name.as_bytes())) => {
                Sighting::Missing(error)
            }
            _ => Sighting::Generated,
        }
    }

    pub fn hold(
        &mut self,
        relatives: &[Pid],
        mapping: &Mapping,
        file: Result<File>,
    ) -> Box<MappedFile> {
        Box::new(MappedFile {
            path: mapping.original_path().to_owned(),
            held: file.and_then(|file| HeldFile::hold(file).context("it is damaged")),
            root: self.root_of(relatives),
            rights: rights_behind(relatives, mapping),
            debug_files: None,
            tables: None,
            described: None,
        })
    }

    /// For a file whose first process had gone before its rights could be read.
    pub fn reconsider(&mut self, file: &mut MappedFile, relatives: &[Pid], mapping: &Mapping) {
        if file.rights != Rights::Anyone {
            return;
        }
        file.rights = rights_behind(relatives, mapping);
        let may_lack_some = file.debug_files.as_ref().is_none_or(|it| !it.warnings.is_empty());
        if file.rights != Rights::Anyone && may_lack_some {
            file.root = self.root_of(relatives);
            (file.debug_files, file.tables, file.described) = (None, None, None);
        }
    }

    fn root_of(&mut self, relatives: &[Pid]) -> Option<Arc<Root>> {
        let shared = self.last_root.as_ref().filter(|(pid, _)| Some(pid) == relatives.first());
        shared.and_then(|(_, root)| root.upgrade()).or_else(|| {
            let root = Arc::new(relatives.iter().find_map(|pid| Root::of(*pid))?);
            self.last_root = Some((relatives[0], Arc::downgrade(&root)));
            Some(root)
        })
    }
}

fn is_elf(file: &File) -> bool {
    let mut magic = [0; 4];
    file.read_exact_at(&mut magic, 0).is_ok() && magic == *b"\x7fELF"
}

fn find(relatives: &[Pid], mapping: &Mapping, at: NodeTime) -> Result<File> {
    let is_mapped = |handle: &File| {
        let hides_device = || fstatfs(handle).is_ok_and(|fs| DEVICE_HIDING.contains(&fs.f_type));
        handle.metadata().is_ok_and(|found| is_same_file(mapping.file, &found, hides_device))
    };
    // Once the process has gone, a new file at the path can even have the old one's inode.
    let is_as_it_was = |handle: &File| {
        let since = at.0 + wall_shift_ns()..wall_clock_ns();
        let modified = |found: Metadata| found.mtime() * 1_000_000_000 + found.mtime_nsec();
        is_mapped(handle) && handle.metadata().is_ok_and(|found| !since.contains(&modified(found)))
    };
    let own = |entry: &str| {
        look_at(format!("/proc/{}/{entry}", relatives[0].0).as_ref()).filter(is_mapped)
    };
    let in_root = |pid: &Pid| Root::of(*pid)?.look_at(&mapping.path);
    let found = own(&format!("map_files/{:x}-{:x}", mapping.start, mapping.end))
        // Unlike `map_files`, these need no privilege.
        .or_else(|| own("exe"))
        .or_else(|| in_root(&relatives[0]).filter(is_mapped))
        .or_else(|| relatives[1..].iter().find_map(|pid| in_root(pid).filter(is_as_it_was)))
        // For a process in a chroot, `/proc` gives the path from our own root.
        .or_else(|| look_at(&mapping.path).filter(is_as_it_was))
        .ok_or_else(|| match std::fs::read_link(format!("/proc/{}/root", relatives[0].0)) {
            Err(error) if error.kind() == ErrorKind::PermissionDenied => {
                anyhow!("the agent may not look into its process; run it as root")
            }
            _ => anyhow!("it was deleted or replaced before the agent could open it"),
        })?;
    // A program can be run without the right to read it.
    if *IS_PRIVILEGED && !Rights::Anyone.may_read(&found) {
        ensure!(rights_behind(relatives, mapping).may_read(&found), forbidden());
    }
    reopen_for_reading(&found).context("the agent cannot read it")
}

/// Those of whoever made the mapping. A process can since have run a setuid program, and its pid
/// can have gone to another, so they count only if the mapping is still there afterwards.
fn rights_behind(relatives: &[Pid], mapping: &Mapping) -> Rights {
    let folder = format!("/proc/{}", relatives[0].0);
    let is_it = |found: &Mapping| {
        let [found_file, file] =
            [found.file, mapping.file].map(|it| (it.major, it.minor, it.inode));
        found_file == file && found.start < mapping.end && mapping.start < found.end
    };
    let is_still_mapped = || {
        let entry = format!("{folder}/map_files/{:x}-{:x}", mapping.start, mapping.end);
        std::fs::metadata(entry).is_ok_and(|found| found.ino() == mapping.file.inode)
            || std::fs::read(format!("{folder}/maps"))
                .is_ok_and(|maps| executable_mappings(&maps).any(|found| is_it(&found)))
    };
    let own = Rights::of(relatives[0]).filter(|_| !*IS_PRIVILEGED || is_still_mapped());
    own.unwrap_or_else(|| Rights::by_ancestors(&relatives[1..]))
}

fn is_same_file(mapped: FileIdentity, found: &Metadata, hides_device: impl Fn() -> bool) -> bool {
    // An overlay may number its layers in the inode's highest bits.
    let low = |inode: u64| inode << 16;
    let is_exact =
        found.ino() == mapped.inode && found.dev() == makedev(mapped.major, mapped.minor);
    found.is_file() && (is_exact || (low(found.ino()) == low(mapped.inode) && hides_device()))
}

/// The vDSO is in no file, but every 64-bit process has the same one as ours.
#[expect(unsafe_code)]
fn vdso() -> Result<File> {
    let map = Process::myself()?.maps()?.into_iter().find(|map| map.pathname == MMapPath::Vdso);
    let (start, end) = map.context("the agent has no vDSO of its own to copy")?.address;
    // SAFETY: the kernel keeps these pages mapped, readable and unchanged for the process's life.
    // `/proc/self/mem` will not do, since it is closed to a program that has file capabilities.
    let image = unsafe { std::slice::from_raw_parts(start as *const u8, (end - start) as usize) };
    let mut file = File::from(memfd_create("vdso", MemfdFlags::CLOEXEC)?);
    file.write_all(image)?;
    Ok(file)
}

impl Mapping {
    /// A 32-bit process has a vDSO that is not the same as ours.
    pub fn is_vdso(&self) -> bool {
        self.path.as_os_str() == "[vdso]" && self.start > u64::from(u32::MAX)
    }

    pub(super) fn original_path(&self) -> &Path {
        let path = self.path.as_os_str().as_bytes();
        std::ffi::OsStr::from_bytes(path.strip_suffix(b" (deleted)").unwrap_or(path)).as_ref()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_device_rejects_a_file_only_where_devices_are_reliable() {
        let found = tempfile::tempfile().unwrap().metadata().unwrap();
        let mapped = FileIdentity { major: 4000, minor: 1, inode: found.ino(), generation: None };
        assert!(is_same_file(mapped, &found, || true));
        assert!(!is_same_file(mapped, &found, || false));
        assert!(!is_same_file(FileIdentity { inode: found.ino() + 1, ..mapped }, &found, || true));
    }
}
