//! Lists a target's processes, without opening events on them.

use fleetprof_core::batch::Pid;
use fleetprof_core::plan::Attach;
use fleetprof_core::problem::Problem;
use itertools::Itertools;
use procfs::process::StatFlags;

use super::finder::TargetFinder;
use super::kinds::finder_for;
use super::pids::{all_pids, is_agent};
use super::processes::check_is_process;
use crate::host::proc::live_stat;
use crate::host::unresponsive::try_memory_of;

pub struct ProcessList {
    target: Attach,
    finder: Box<dyn TargetFinder>,
}

impl ProcessList {
    pub fn new(target: &Attach, children: bool) -> Result<Self, Problem> {
        if matches!(target, Attach::Processes(_) | Attach::SlurmJob(_)) {
            try_memory_of(all_pids().collect());
        }
        Ok(Self { target: target.clone(), finder: finder_for(target, children)? })
    }

    pub fn pids(&self) -> Vec<Pid> {
        let mut pids = match self.target {
            Attach::SystemWide => all_pids().collect(),
            _ => self.finder.running_pids(),
        };
        let is_program =
            |pid| live_stat(pid).is_some_and(|stat| stat.flags & StatFlags::PF_KTHREAD.bits() == 0);
        pids.retain(|pid| !is_agent(*pid) && is_program(*pid) && check_is_process(*pid).is_ok());
        pids.into_iter().unique().collect()
    }

    /// Fails for pids, which unlike a name are not expected on only some nodes.
    pub fn explain_no_match(&self) -> Result<String, Problem> {
        let Attach::Pids(pids) = &self.target else { return Ok(self.finder.explain_no_match()) };
        Err(Problem::usage(
            pids.iter().filter_map(|pid| check_is_process(Pid(*pid)).err()).join("; "),
        ))
    }
}
