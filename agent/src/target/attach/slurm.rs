//! `--slurm-job`: whether a process belongs to a job.

use std::fs;

use fleetprof_shared::batch::Pid;

use super::processes::Criterion;
use crate::proc::{Environment, living};

/// Slurm's own, and ours, run inside a job without being its work.
const BYSTANDERS: [&str; 3] = ["slurmstepd", "fleetprof", "fleetprof-agent"];

pub struct SlurmJob {
    id: u32,
    cgroup: String,
}

impl SlurmJob {
    pub fn new(id: u32) -> Self {
        Self { id, cgroup: format!("job_{id}") }
    }

    /// This finds a process that has lost its variables, where Slurm uses cgroups.
    fn is_in_cgroup(&self, pid: Pid) -> bool {
        let cgroups = fs::read_to_string(format!("/proc/{}/cgroup", pid.0)).unwrap_or_default();
        let mut ours = cgroups.lines().filter(|line| line.contains("slurm"));
        ours.any(|line| line.split('/').any(|folder| folder == self.cgroup))
    }
}

impl Criterion for SlurmJob {
    fn matches(&self, pid: Pid) -> bool {
        let stated = Environment::of(pid).and_then(|it| it.number("SLURM_JOB_ID"));
        (stated == Some(self.id) || self.is_in_cgroup(pid))
            && living(pid).is_some_and(|stat| !BYSTANDERS.contains(&stat.comm.as_str()))
    }

    fn absence(&self) -> String {
        format!("no process of Slurm job {} has been found", self.id)
    }
}
