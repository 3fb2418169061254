//! `--pod`: the cgroup of each pod that matches, now or later.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::problem::Problem;
use glob::Pattern;

use super::cpus::OnEachCpu;
use super::hierarchy::{Hierarchy, add_members};
use super::{Finder, Findings};
use crate::perf::{Sources, Subject, explain_machine_wide};
use crate::target::pods;

/// How far down the kubelet's `--cgroup-root` may have put `kubepods`, and that its pods.
const ROOT_DEPTH: usize = 4;
const POD_DEPTH: usize = 2;

pub struct ByPod {
    pattern: Pattern,
    mount_point: PathBuf,
    kubepods: Vec<PathBuf>,
    open: BTreeMap<PathBuf, (File, OnEachCpu)>,
    opened: u32,
}

impl ByPod {
    pub fn new(pattern: &str) -> Result<Self, Problem> {
        let pattern = Pattern::new(pattern).map_err(|error| {
            Problem::usage(format!("--pod {pattern:?} is no glob: {}", error.msg))
        })?;
        pods::on_this_node().map_err(|error| {
            Problem::failure(format!(
                "cannot list the kubelet's {} ({error}); mount it for the agent, set \
                 FLEETPROF_KUBELET_LOGS to the folder above it, or leave this node out",
                pods::logs_folder().join("pods").display()
            ))
        })?;
        let mount_point = Hierarchy::find()?.perf.mount_point;
        let kubepods = find_kubepods(&mount_point);
        Ok(Self { pattern, mount_point, kubepods, open: BTreeMap::new(), opened: 0 })
    }

    fn matching_uids(&self) -> Vec<String> {
        let all = pods::on_this_node().unwrap_or_default().into_iter();
        all.filter(|pod| self.pattern.matches(&pod.name)).map(|pod| pod.uid).collect()
    }

    fn cgroups_of(&self, uids: &[String]) -> Vec<PathBuf> {
        let roots = self.kubepods.iter().filter(|_| !uids.is_empty());
        let all = roots.flat_map(|root| search(root, POD_DEPTH, &|it| pods::uid_of(it).is_some()));
        all.filter(|folder| pods::uid_of(folder).is_some_and(|uid| uids.contains(&uid))).collect()
    }
}

fn find_kubepods(mount_point: &Path) -> Vec<PathBuf> {
    let is_root = |folder: &Path| {
        folder.file_stem().is_some_and(|name| name.as_encoded_bytes().ends_with(b"kubepods"))
    };
    search(mount_point, ROOT_DEPTH, &is_root)
}

/// The outermost folders that are wanted, down to `depth` below this one.
fn search(folder: &Path, depth: usize, is_wanted: &dyn Fn(&Path) -> bool) -> Vec<PathBuf> {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    let folders = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    let within = |entry: fs::DirEntry| match entry.path() {
        path if is_wanted(&path) => vec![path],
        path if depth > 1 => search(&path, depth - 1, is_wanted),
        _ => Vec::new(),
    };
    folders.flat_map(within).collect()
}

impl Finder for ByPod {
    fn look(&mut self, sources: &Mutex<Sources>, findings: &mut Findings) -> Result<(), Problem> {
        let uids = self.matching_uids();
        if self.kubepods.is_empty() && !uids.is_empty() {
            self.kubepods = find_kubepods(&self.mount_point);
        }
        let gone = self.open.extract_if(.., |folder, _| !folder.exists());
        gone.for_each(|(_, (_, cpus))| cpus.close(sources));
        for folder in self.cgroups_of(&uids) {
            if !self.open.contains_key(&folder)
                && let Ok(file) = File::open(&folder)
            {
                self.opened += 1;
                self.open.insert(folder, (file, OnEachCpu::numbered(self.opened)));
            }
        }
        for (folder, (file, cpus)) in &mut self.open {
            match cpus.keep_open(Subject::Cgroup(file), sources, findings) {
                Ok(true) => add_members(folder, &mut findings.found),
                Err(error) if folder.exists() => return Err(explain_machine_wide(&error, "--pod")),
                _ => {}
            }
        }
        findings.has_matched = self.opened > 0;
        Ok(())
    }

    fn running(&self) -> Vec<Pid> {
        let mut members = Vec::new();
        self.cgroups_of(&self.matching_uids()).iter().for_each(|it| add_members(it, &mut members));
        members
    }

    fn absence(&self) -> String {
        format!("no pod that matches {} has been running here", self.pattern)
    }
}
