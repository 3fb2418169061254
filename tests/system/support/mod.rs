//! What the system tests and the benchmark share.

pub mod alignment;
pub mod arm;
pub mod cgroup;
pub mod clues;
pub mod cluster;
pub mod fleet;
pub mod itt;
pub mod ledger;
pub mod process;
pub mod readers;
pub mod real_programs;
pub mod relay;
pub mod results;
pub mod sandbox;
pub mod synthetic;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

/// Far longer than anything takes, so that only a real hang gets here.
const PATIENCE: Duration = Duration::from_secs(90);

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(25));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

#[track_caller]
pub fn assert_near(found: f64, expected: f64, share: f64) {
    assert!(
        (found - expected).abs() <= expected.abs() * share,
        "{found} is not within {share} of {expected}"
    );
}

/// Where `tests/setup` puts what is not a Debian package. Scripts have it as `$TOOLS`.
pub fn tools() -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name("tools")
}

#[track_caller]
pub fn is_root() -> bool {
    machine_has("root, with the right to mount", "test $(id -u) = 0 && unshare --mount true")
}

/// Whether an ordinary user may sample just what is usual.
#[track_caller]
pub fn is_at_usual_level() -> bool {
    machine_has(
        "kernel.perf_event_paranoid at 2",
        "grep -qx 2 /proc/sys/kernel/perf_event_paranoid",
    )
}

/// Whether a shell command succeeds. If not, the test is skipped aloud, or in CI fails.
#[track_caller]
pub fn machine_has(what: &str, probe: &str) -> bool {
    let works = Command::new("sh")
        .args(["-c", probe])
        .env("TOOLS", tools())
        .output()
        .is_ok_and(|output| output.status.success());
    if !works {
        assert!(std::env::var_os("CI").is_none(), "CI must have {what}, but `{probe}` failed");
        // Not `eprintln`, which the test harness would swallow.
        let test = std::thread::current().name().unwrap_or_default().to_owned();
        std::io::stderr()
            .write_all(format!("SKIPPED {test}: it needs {what}; see tests/setup\n").as_bytes())
            .unwrap();
    }
    works
}
