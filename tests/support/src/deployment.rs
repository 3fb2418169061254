//! Running what is in `deploy/`, and what a deployed agent must be able to do.

use serde_json::Value;

use crate::paths::project;
use crate::process::{Finished, Running};
use crate::sandbox::Sandbox;

/// As [`Sandbox::shell`], with the folder as `$DEPLOY`, and ending at the first failure.
pub fn shell(sandbox: &Sandbox, script: &str) -> Running {
    let folder = project().join("deploy");
    let folder = shlex::try_quote(folder.to_str().unwrap()).unwrap();
    sandbox.shell(&format!("set -e; DEPLOY={folder}\n{script}"))
}

#[track_caller]
pub fn script(sandbox: &Sandbox, script: &str) -> Finished {
    shell(sandbox, script).finish().exits(0)
}

/// For what a busy machine can take minutes over.
#[track_caller]
pub fn long_script(sandbox: &Sandbox, script: &str) -> Finished {
    shell(sandbox, script).finish_slowly().exits(0)
}

/// The checks of a `doctor` that failed, among those that every deployed agent should pass.
pub fn lacks(checks: &Value) -> Vec<&'static str> {
    let works = |name: &str| {
        checks.as_array().unwrap().iter().any(|row| row["check"] == name && row["works"] == true)
    };
    let wanted = ["hotspots", "sample buffers", "kernel time", "kernel names", "wait stacks"];
    wanted.into_iter().filter(|name| !works(name)).collect()
}

/// Without their `CAP_`.
pub fn of_the_unit() -> Vec<String> {
    let unit = project().join("deploy/systemd/fleetprof-agent.service");
    let unit = std::fs::read_to_string(unit).unwrap();
    let setting = |key| unit.lines().find_map(|line| line.strip_prefix(key)).unwrap();
    assert_eq!(setting("AmbientCapabilities="), setting("CapabilityBoundingSet="));
    setting("AmbientCapabilities=").split(' ').map(|name| name.replace("CAP_", "")).collect()
}

/// A pod cannot raise its limit on locked memory, as the unit does.
pub fn of_a_container() -> Vec<String> {
    [of_the_unit(), vec!["IPC_LOCK".into()]].concat()
}
