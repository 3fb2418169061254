//! Helpers that the test tiers and the benchmarks share.
//!
//! A typical test makes a [`sandbox::Sandbox`], runs `fleetprof` in it, and checks the
//! [`results::Tables`]. It declares its prerequisites with [`needs`], and waits with
//! [`wait_until`].

pub mod alignment;
pub mod cgroup;
pub mod comparisons;
pub mod debug_info;
pub mod deployment;
pub mod failure_log;
pub mod fleet;
pub mod flight_recorder;
pub mod functions;
pub mod generated_code;
pub mod go;
pub mod hangs;
pub mod help;
pub mod hostile;
pub mod itt;
pub mod lifetimes;
pub mod measure;
pub mod monitoring;
pub mod needs;
pub mod paths;
pub mod ports;
pub mod process;
pub mod programs;
pub mod readers;
pub mod real_programs;
pub mod recipes;
pub mod relay;
pub mod results;
pub mod sandbox;
pub mod sealed_batches;
pub mod synthetic;
pub mod upgrades;
pub mod versions;

use std::time::{Duration, Instant};

/// Far longer than any wait takes, so that only a real hang times out.
const TIMEOUT: Duration = Duration::from_secs(90);

const MIN_POLL_INTERVAL: Duration = Duration::from_millis(5);
const MAX_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// Polls until `poll` returns a value, and panics at the timeout. `what` goes in that message.
#[track_caller]
pub fn wait_for<T>(what: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        let polled_at = Instant::now();
        if let Some(found) = poll() {
            return found;
        }
        assert!(began.elapsed() < TIMEOUT, "gave up waiting for {what}");
        // A poll often runs a command, which would take a whole CPU if it were repeated at once.
        let interval = (began.elapsed() / 20).max(polled_at.elapsed() * 4);
        std::thread::sleep(interval.clamp(MIN_POLL_INTERVAL, MAX_POLL_INTERVAL));
    }
}

/// Like [`wait_for`], for a condition.
#[track_caller]
pub fn wait_until(what: &str, mut condition: impl FnMut() -> bool) {
    wait_for(what, || condition().then_some(()));
}

/// Checks that `found` is within a relative `tolerance` of `expected`: 0.1 allows 10%.
#[track_caller]
pub fn assert_near(found: f64, expected: f64, tolerance: f64) {
    assert!(
        (found - expected).abs() <= expected.abs() * tolerance,
        "{found} is not within {tolerance} of {expected}"
    );
}
