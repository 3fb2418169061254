//! The cgroup file system that perf events follow.

use std::fs;
use std::path::{Path, PathBuf};

use fleetprof_shared::batch::Pid;
use fleetprof_shared::problem::Problem;
use procfs::process::{MountInfo, Process};

pub fn add_members(folder: &Path, members: &mut Vec<Pid>) {
    let listed = fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    members.extend(listed.lines().filter_map(|line| line.parse().ok()).map(Pid));
    for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
        if entry.file_type().is_ok_and(|kind| kind.is_dir()) {
            add_members(&entry.path(), members);
        }
    }
}

pub struct Hierarchy {
    /// Where the perf_event controller is: on a version 1 mount of its own, or else on version 2.
    pub perf: MountInfo,
    all: Vec<MountInfo>,
}

impl Hierarchy {
    pub fn find() -> Result<Self, Problem> {
        let mut all =
            Process::myself().and_then(|me| me.mountinfo()).map_or(Vec::new(), |all| all.0);
        all.retain(|mount| mount.fs_type.starts_with("cgroup"));
        let own = all.iter().find(|mount| mount.super_options.contains_key("perf_event"));
        match own.or_else(|| all.iter().find(|mount| mount.fs_type == "cgroup2")) {
            Some(perf) => Ok(Self { perf: perf.clone(), all }),
            None => Err(Problem::failure(
                "no cgroup file system with perf_event is mounted; mount cgroup2 at /sys/fs/cgroup",
            )),
        }
    }

    /// `path` is a folder under any cgroup mount, or a path within the hierarchy.
    pub fn folder_for(&self, path: &Path) -> PathBuf {
        let mounted = self.all.iter().find_map(|mount| path.strip_prefix(&mount.mount_point).ok());
        let within = mounted
            .or_else(|| path.strip_prefix(&self.perf.root).ok())
            .or_else(|| path.strip_prefix("/").ok());
        self.perf.mount_point.join(within.unwrap_or(path))
    }
}
