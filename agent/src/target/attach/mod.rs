//! Targets that others start. A finder opens events on them as they appear, and never stops or
//! signals them.

mod cgroup;
mod cpus;
mod hierarchy;
mod names;
mod pods;
mod processes;
mod slurm;
mod threads;

use std::sync::Mutex;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::plan::Attach;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::time::NodeTime;

use crate::perf::Sources;

#[derive(Default)]
pub struct Findings {
    /// Processes that were running before their events were opened, so no record describes them.
    pub found: Vec<Pid>,
    /// When events were opened on a CPU that had come online.
    pub reopened_at: Option<NodeTime>,
    pub warnings: Vec<String>,
    pub has_matched: bool,
    /// Nothing more can ever match.
    pub is_over: bool,
    /// There have been matches, and there are none now.
    pub is_vacant: bool,
}

pub trait Finder: Send {
    /// Called once for arming, when an error refuses the recording, and then several times a
    /// second, when it is only a warning.
    fn look(&mut self, sources: &Mutex<Sources>, findings: &mut Findings) -> Result<(), Problem>;

    /// The processes that match now, before the first look. None for a whole machine.
    fn running(&self) -> Vec<Pid> {
        Vec::new()
    }

    /// What to say for as long as nothing has matched.
    fn absence(&self) -> String;

    /// Events on a whole CPU count its idle time too.
    fn counts_idle_time(&self) -> bool {
        false
    }

    /// The container that all samples are from.
    fn container(&self) -> Option<String> {
        None
    }
}

pub fn finder(target: &Attach, follow_children: bool) -> Result<Box<dyn Finder>, Problem> {
    Ok(match target {
        Attach::Pids(pids) => Box::new(processes::ByPid::new(pids, follow_children)),
        Attach::Processes(names) => {
            Box::new(processes::ByMatch::new(names::Names(names.clone()), follow_children))
        }
        Attach::SlurmJob(id) => {
            Box::new(processes::ByMatch::new(slurm::SlurmJob::new(*id), follow_children))
        }
        Attach::Pod(pattern) => Box::new(pods::ByPod::new(pattern)?),
        Attach::Cgroup(path) => Box::new(cgroup::ByCgroup::at(path.0.as_ref())?),
        Attach::Container(name) => Box::new(cgroup::ByCgroup::of_container(name)?),
        Attach::SystemWide => Box::new(cpus::WholeMachine::default()),
    })
}
