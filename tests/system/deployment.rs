//! What is in `deploy/`, on the real systemd, Docker and Kubernetes.

mod capabilities;
mod compose;
mod kubernetes;
mod systemd;

use serde_json::Value;

use crate::support::process::{Finished, Running};
use crate::support::sandbox::{Sandbox, project};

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
fn lacks(checks: &Value) -> Vec<&'static str> {
    let works = |name: &str| {
        checks.as_array().unwrap().iter().any(|row| row["check"] == name && row["works"] == true)
    };
    let wanted = ["hotspots", "sample buffers", "kernel time", "kernel names", "wait stacks"];
    wanted.into_iter().filter(|name| !works(name)).collect()
}
