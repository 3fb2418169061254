//! What the agent's own options decide for every recording.

use std::path::PathBuf;
use std::sync::Arc;

use fleetprof_shared::diagnosis::Diagnosis;
use fleetprof_shared::names::NodeName;
use fleetprof_shared::units::written_size;
use rustix::process::Rlimit;

use crate::job::Door;
use crate::machine::raise_file_limit;
use crate::spool::DEFAULT_CAPACITY;
use crate::target::LaunchUser;

pub struct Settings {
    pub node: NodeName,
    pub incarnation: u32,
    pub allow_launch: bool,
    pub launch_as: Option<LaunchUser>,
    pub tenure: Tenure,
    pub share_terminal: bool,
    pub siblings: usize,
    pub file_limit: Rlimit,
    /// In thousandths of a CPU.
    pub cpu_budget: Option<u32>,
    pub spool_bytes: u64,
}

/// How an agent came to be here.
pub enum Tenure {
    Standing,
    /// Started by `record` on its own machine.
    Embedded,
    /// Started by `record` on another, where it leaves nothing outside this folder.
    Posted(PathBuf),
    /// Started by a rank of a job.
    Job(Arc<Door>),
}

impl Settings {
    /// Those of an agent that was given no options. It also raises the limit on open files.
    pub fn new(node: NodeName, tenure: Tenure) -> Self {
        Self {
            node,
            incarnation: 0,
            allow_launch: matches!(tenure, Tenure::Posted(_)),
            launch_as: None,
            tenure,
            share_terminal: false,
            siblings: 1,
            file_limit: raise_file_limit(),
            cpu_budget: None,
            spool_bytes: DEFAULT_CAPACITY,
        }
    }

    pub fn diagnosis(&self) -> Diagnosis {
        let unset = || "not set".to_owned();
        Diagnosis::of_this_process([
            ("starts", self.incarnation.to_string()),
            ("allow-launch", self.allow_launch.to_string()),
            ("launch-as", self.launch_as.as_ref().map_or_else(unset, |user| user.name.clone())),
            (
                "cpu-budget",
                self.cpu_budget.map_or_else(unset, |it| format!("{}%", it as f32 / 10.0)),
            ),
            ("spool-limit", written_size(self.spool_bytes)),
        ])
    }
}
