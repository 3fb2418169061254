//! The parts of a recording's plan that analyses need. Unlike the core crate's `Plan`, these types
//! accept missing fields, and targets and collectors that a later release may add.

use fleetprof_core::collection::Collector;
use fleetprof_core::plan::SamplingOptions;
use serde::Deserialize;
use serde::de::IgnoredAny;

use crate::manifest::Manifest;

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Plan {
    pub target: Target,
    pub sampling: SamplingOptions,
    pub collection: Collection,
    pub timing: Timing,
    pub kill: bool,
}

/// Both fields are `None` for a launched command.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Target {
    job: Option<IgnoredAny>,
    attach: Option<Attach>,
}

#[derive(Debug, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Attach {
    SystemWide,
    SlurmJob(IgnoredAny),
    Pids(IgnoredAny),
    #[serde(untagged)]
    Other(IgnoredAny),
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Collection {
    pub collectors: Vec<String>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Timing {
    pub start_paused: bool,
}

impl Plan {
    /// Falls back to defaults, so that an unreadable plan does not make the tables unreadable.
    pub fn of(manifest: &Manifest) -> Self {
        Self::deserialize(&manifest.plan).unwrap_or_default()
    }
}

impl Collection {
    pub fn is_stack_dump(&self) -> bool {
        self.collectors.contains(&Collector::Stacks.name())
    }
}

impl Target {
    pub fn is_job(&self) -> bool {
        self.job.is_some() || matches!(self.attach, Some(Attach::SlurmJob(_)))
    }

    /// Whether the recording's exit status is that of a job's launcher.
    pub fn has_launcher(&self) -> bool {
        self.job.is_some()
    }

    /// Whether the target is only some processes of one node, and so may be a part of a job.
    pub fn is_by_pid(&self) -> bool {
        matches!(self.attach, Some(Attach::Pids(_)))
    }

    pub fn is_system_wide(&self) -> bool {
        matches!(self.attach, Some(Attach::SystemWide))
    }

    /// Whether the target's processes may come and go during the recording.
    pub fn can_be_absent(&self) -> bool {
        matches!(self.attach, Some(Attach::Pids(_) | Attach::Other(_)))
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn each_kind_of_target_is_told_apart() {
        for (target, expected) in [
            (json!({ "launch": { "command": ["a"] } }), [false, false, false]),
            (json!({ "job": { "launcher": [] } }), [true, false, false]),
            (json!({ "attach": { "slurm_job": 7 } }), [true, false, false]),
            (json!({ "attach": "system_wide" }), [false, true, false]),
            (json!({ "attach": { "processes": ["a"] } }), [false, false, true]),
        ] {
            let target = Plan::deserialize(json!({ "target": target })).unwrap().target;
            assert_eq!(
                [target.is_job(), target.is_system_wide(), target.can_be_absent()],
                expected
            );
        }
    }
}
