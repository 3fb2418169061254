//! Chooses the finder for each kind of target.

use fleetprof_core::plan::Attach;
use fleetprof_core::problem::Problem;

use super::finder::TargetFinder;
use super::process_name::ProcessNames;
use super::processes::{ByMatch, ByPid};
use super::{cgroup, cpus, pods, slurm};

/// `children` says whether the children of a matching process are followed.
pub fn finder_for(target: &Attach, children: bool) -> Result<Box<dyn TargetFinder>, Problem> {
    Ok(match target {
        Attach::Pids(pids) => Box::new(ByPid::new(pids, children)),
        Attach::Processes(names) => Box::new(ByMatch::new(ProcessNames(names.clone()), children)),
        Attach::SlurmJob(id) => Box::new(ByMatch::new(slurm::SlurmJob::new(*id), children)),
        Attach::Pod(pattern) => Box::new(pods::ByPod::new(pattern)?),
        Attach::Cgroup(path) => Box::new(cgroup::ByCgroup::at(path.0.as_ref())?),
        Attach::Container(name) => Box::new(cgroup::ByCgroup::of_container(name)?),
        Attach::SystemWide => Box::new(cpus::WholeMachine::default()),
        Attach::Recording(_) => return Err(Problem::usage("only a stack dump takes a recording")),
    })
}
