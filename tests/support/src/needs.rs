//! Prerequisites. A test that lacks one fails with the remedy, and is never skipped.

use std::process::Command;

use crate::paths::tools;

const TIERS: [&str; 4] = ["interop", "cluster", "guest", "release"];

/// Fails unless the shell command `probe` succeeds. It has `$TOOLS`.
#[track_caller]
pub fn condition(what: &str, probe: &str, remedy: &str) {
    let probed = Command::new("sh").args(["-c", probe]).env("TOOLS", tools()).output().unwrap();
    assert!(probed.status.success(), "this needs {what}, but `{probe}` failed; {remedy}");
}

/// Something that `tests/setup` installs.
#[track_caller]
pub fn tool(what: &str, probe: &str) {
    let program = std::env::current_exe().unwrap();
    let target = program.file_name().unwrap().to_str().unwrap();
    let tier = TIERS.into_iter().find(|tier| target.starts_with(tier)).unwrap_or("bench");
    condition(what, probe, &format!("install it with `tests/setup {tier}`"));
}

#[track_caller]
pub fn root() {
    condition(
        "root, with the right to mount",
        "test $(id -u) = 0 && unshare --mount true",
        "run it as root, and in a container with --privileged",
    );
}

/// The level at which an ordinary user may sample their own processes, in user mode only.
#[track_caller]
pub fn usual_paranoid_level() {
    condition(
        "kernel.perf_event_paranoid at 2",
        "grep -qx 2 /proc/sys/kernel/perf_event_paranoid",
        "run `sudo sysctl kernel.perf_event_paranoid=2`",
    );
}

#[track_caller]
pub fn two_cpus() {
    condition("CPUs 0 and 1", "taskset -c 0 true && taskset -c 1 true", "use a machine with both");
}

#[track_caller]
pub fn docker() {
    tool("Docker", "command -v docker");
    condition("a Docker daemon", "docker info", "start it, as with `sudo systemctl start docker`");
}
