//! `--cgroup` and `--container`. Their events belong to CPUs, so they see the shortest processes,
//! and cost nothing when a thread is made.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Mutex;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::problem::Problem;

use super::cpus::OnEachCpu;
use super::hierarchy::{Hierarchy, add_members};
use super::{Finder, Findings};
use crate::perf::{Sources, Subject, explain_machine_wide};
use crate::target::containers::{cgroup_of, inspect};

pub struct ByCgroup {
    hierarchy: Hierarchy,
    /// A restarted service or container gets a new folder at the same path.
    folder: Option<PathBuf>,
    container: Option<String>,
    open: Option<(File, OnEachCpu)>,
    has_matched: bool,
}

impl ByCgroup {
    pub fn at(path: &Path) -> Result<Self, Problem> {
        let hierarchy = Hierarchy::find()?;
        // A whole line of `/proc/PID/cgroup` begins so.
        let folder = hierarchy.folder_for(path.strip_prefix("0::").unwrap_or(path));
        if !folder.is_dir() || path.components().any(|part| part == Component::ParentDir) {
            return Err(Problem::usage(format!(
                "there is no cgroup at {}; give a folder under {}, or a path from /proc/PID/cgroup",
                path.display(),
                hierarchy.perf.mount_point.display()
            )));
        }
        Ok(Self {
            hierarchy,
            folder: Some(folder),
            container: None,
            open: None,
            has_matched: false,
        })
    }

    pub fn of_container(name: &str) -> Result<Self, Problem> {
        let container = Some(inspect(name)?.name);
        let hierarchy = Hierarchy::find()?;
        Ok(Self { hierarchy, folder: None, container, open: None, has_matched: false })
    }

    fn is_still_there(&self) -> bool {
        let inode = |found: fs::Metadata| found.ino();
        let held = self.open.as_ref().and_then(|(file, _)| file.metadata().ok()).map(inode);
        held.is_some() && self.folder.as_ref().and_then(|at| at.metadata().ok()).map(inode) == held
    }

    /// `None` while it is not running.
    fn container_folder(&self, name: &str) -> Result<Option<PathBuf>, Problem> {
        let Some(container) = inspect(name).ok().filter(|container| container.pid.0 > 0) else {
            return Ok(None);
        };
        let controller = (self.hierarchy.perf.fs_type == "cgroup").then_some("perf_event");
        match cgroup_of(container.pid, controller) {
            Some((id, path)) if id == container.id => Ok(Some(self.hierarchy.folder_for(&path))),
            _ if inspect(name).is_ok_and(|again| again.pid == container.pid)
                && crate::proc::living(container.pid).is_some() =>
            {
                Err(Problem::failure(format!(
                    "container {name} has no cgroup that perf events can follow; use --pid {}",
                    container.pid.0
                )))
            }
            _ => Ok(None),
        }
    }
}

impl Finder for ByCgroup {
    fn look(&mut self, sources: &Mutex<Sources>, findings: &mut Findings) -> Result<(), Problem> {
        if !self.is_still_there() {
            if let Some(name) = &self.container {
                self.folder = self.container_folder(name)?;
            }
            let file = self.folder.as_ref().and_then(|folder| File::open(folder).ok());
            self.open = file.map(|file| (file, OnEachCpu::default()));
        }
        let (Some((file, cpus)), Some(folder)) = (&mut self.open, &self.folder) else {
            return Ok(());
        };
        let option = if self.container.is_some() { "--container" } else { "--cgroup" };
        let opened = cpus.keep_open(Subject::Cgroup(file), sources, findings);
        if opened.map_err(|error| explain_machine_wide(&error, option))? || !self.has_matched {
            add_members(folder, &mut findings.found);
            self.has_matched |= !findings.found.is_empty();
        }
        findings.has_matched = self.has_matched;
        Ok(())
    }

    fn running(&self) -> Vec<Pid> {
        let of_container = || self.container_folder(self.container.as_ref()?).ok()?;
        let mut members = Vec::new();
        self.folder
            .clone()
            .or_else(of_container)
            .inspect(|folder| add_members(folder, &mut members));
        members
    }

    fn absence(&self) -> String {
        match (&self.container, &self.folder) {
            (Some(name), _) => format!("container {name} has not been running"),
            (None, folder) => {
                format!(
                    "no process has been found in {}",
                    folder.clone().unwrap_or_default().display()
                )
            }
        }
    }

    fn counts_idle_time(&self) -> bool {
        self.folder.as_ref() == Some(&self.hierarchy.perf.mount_point)
    }

    fn container(&self) -> Option<String> {
        self.container.clone()
    }
}
