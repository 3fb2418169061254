//! `--slurm-job`: matches the processes of a Slurm job.
//!
//! `SLURM_JOB_ID` is not enough: a process may have lost it, and all components of a heterogeneous
//! job have the leader's ID there. A step's cgroup and its slurmstepd have the component's ID.

use std::cell::RefCell;
use std::fs;

use fleetprof_core::batch::Pid;
use rustc_hash::{FxHashMap, FxHashSet};

use super::pids::all_pids;
use super::processes::ProcessFilter;
use crate::host::proc::{Environment, lineage, live_stat, read_from_memory};

const STEPD: &str = "slurmstepd";

/// These programs run inside a job without being its work.
const IGNORED_PROGRAMS: [&str; 3] = [STEPD, "fleetprof", "fleetprof-agent"];

/// The command line of the task that holds a job's external step open.
const PLACEHOLDER: &str = "sleep\x00100000000\0";

pub struct SlurmJob {
    id: u32,
    /// The job's ID, and the IDs of the components that it has been seen to lead.
    ids: RefCell<FxHashSet<u32>>,
    /// The job ID for each SLUID, by which Slurm names cgroups from version 26.05.
    sluids: RefCell<FxHashMap<String, u32>>,
}

impl SlurmJob {
    pub fn new(id: u32) -> Self {
        let ids = RefCell::new(FxHashSet::from_iter([id]));
        let job = Self { id, ids, sluids: RefCell::default() };
        // Learn the components now, so that the first scan does not depend on the order of pids.
        all_pids().for_each(|pid| _ = job.has_job_variable(pid));
        job
    }

    /// Checks `SLURM_JOB_ID`. For a task, it also notes which component runs on this node.
    fn has_job_variable(&self, pid: Pid) -> bool {
        let has_id = job_variable(pid) == Some(self.id);
        if has_id && lineage(pid).nth(1).is_some_and(is_stepd) {
            self.ids.borrow_mut().extend(self.job_of_step(pid));
        }
        has_id
    }

    fn job_of_step(&self, pid: Pid) -> Option<u32> {
        let cgroups = read(pid, "cgroup");
        let by_name = |folder: &str| match folder.strip_prefix("job_") {
            Some(id) => id.parse().ok(),
            None => self.job_of_sluid(folder),
        };
        job_folder(&cgroups).and_then(by_name).or_else(|| {
            // Most processes belong to no job, so skip the walk through their ancestors.
            job_variable(pid).and_then(|_| lineage(pid).find_map(job_of_stepd))
        })
    }

    /// Finds the job ID from a slurmstepd, which is in the job's cgroup too.
    fn job_of_sluid(&self, sluid: &str) -> Option<u32> {
        let mut known = self.sluids.borrow_mut();
        if !known.contains_key(sluid) {
            let inside = |pid: &Pid| job_folder(&read(*pid, "cgroup")) == Some(sluid);
            let stated = |pid| {
                let task = Environment::read(pid)?;
                task.number("SLURM_JOB_ID").filter(|_| task.text("SLURM_JOB_SLUID") == Some(sluid))
            };
            let pids = Vec::from_iter(all_pids().filter(inside));
            // With `hidepid` slurmstepd is invisible, and only our own user's tasks can tell.
            let by_stepd = pids.iter().copied().find_map(job_of_stepd);
            known.insert(sluid.into(), by_stepd.or_else(|| pids.into_iter().find_map(stated))?);
        }
        known.get(sluid).copied()
    }
}

impl ProcessFilter for SlurmJob {
    fn matches(&self, pid: Pid) -> bool {
        (self.has_job_variable(pid)
            || self.job_of_step(pid).is_some_and(|id| self.ids.borrow().contains(&id)))
            && live_stat(pid).is_some_and(|stat| !IGNORED_PROGRAMS.contains(&stat.comm.as_str()))
            && read_from_memory(pid, "cmdline") != PLACEHOLDER.as_bytes()
    }

    fn explain_no_match(&self) -> String {
        format!("no process of Slurm job {} has been found", self.id)
    }
}

fn job_variable(pid: Pid) -> Option<u32> {
    Environment::read(pid)?.number("SLURM_JOB_ID")
}

fn read(pid: Pid, file: &str) -> String {
    let bytes = fs::read(format!("/proc/{}/{file}", pid.0)).unwrap_or_default();
    String::from_utf8_lossy(&bytes).into_owned()
}

fn is_stepd(pid: Pid) -> bool {
    read(pid, "comm").trim_end() == STEPD
}

fn job_of_stepd(pid: Pid) -> Option<u32> {
    job_in_title(&String::from_utf8_lossy(
        &is_stepd(pid).then(|| read_from_memory(pid, "cmdline"))?,
    ))
}

/// Parses a process title such as `slurmstepd: [94.batch]`.
fn job_in_title(title: &str) -> Option<u32> {
    title.split_once(": [")?.1.split_once('.')?.0.parse().ok()
}

/// Finds the job's folder name in `/proc/PID/cgroup`, v1 or v2. The path above it varies by site.
fn job_folder(cgroups: &str) -> Option<&str> {
    let is_sluid = |name: &str| {
        let is_digit = |byte: u8| byte.is_ascii_digit() || byte.is_ascii_uppercase();
        name.strip_prefix('s').is_some_and(|rest| rest.len() == 13 && rest.bytes().all(is_digit))
    };
    let mut lines =
        cgroups.lines().filter(|line| line.contains("slurm") || line.contains("/step_"));
    lines.find_map(|line| line.split('/').find(|name| name.starts_with("job_") || is_sluid(name)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_jobs_cgroup_is_found_in_each_of_slurms_layouts() {
        let scope = "0::/system.slice/slurmstepd.scope";
        let cases = [
            ("5:cpu:/system.slice/slurmd.service\n4:freezer:/slurm/uid_7/job_93/step_0", "job_93"),
            ("4:cpuset:/batch/uid_7/job_93/step_batch\n0::/", "job_93"),
            (&format!("{scope}/job_93/step_0/user/task_0"), "job_93"),
            (&format!("{scope}/s8FXKC1M5T2A00/step_extern/user/task_special"), "s8FXKC1M5T2A00"),
            (&format!("{scope}/system"), ""),
            ("0::/ci/job_93", ""),
        ];
        for (cgroups, expected) in cases {
            assert_eq!(job_folder(cgroups).unwrap_or_default(), expected, "{cgroups}");
        }
    }

    #[test]
    fn a_stepds_title_has_the_job() {
        let titles = ["slurmstepd: [94.0]\0\0", "slurmstepd: [94.extern stepmgr]", "slurmstepd\0x"];
        assert_eq!(titles.map(job_in_title), [Some(94), Some(94), None]);
    }
}
