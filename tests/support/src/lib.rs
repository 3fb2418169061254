//! What the test tiers and the benchmarks share.

pub mod alignment;
pub mod cgroup;
pub mod clues;
pub mod comparisons;
pub mod debug_info;
pub mod deployment;
pub mod fleet;
pub mod flight_recorder;
pub mod generated_code;
pub mod help;
pub mod hostile;
pub mod itt;
pub mod ledger;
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
pub mod synthetic;
pub mod upgrades;

use std::time::{Duration, Instant};

/// Far longer than anything takes, so that only a real hang gets here.
const PATIENCE: Duration = Duration::from_secs(90);

const SHORTEST_REST: Duration = Duration::from_millis(5);
const LONGEST_REST: Duration = Duration::from_millis(250);

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        let looked = Instant::now();
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < PATIENCE, "gave up waiting for {what}");
        // A look often runs a command, which would take a whole CPU if it were repeated at once.
        let rest = (began.elapsed() / 20).max(looked.elapsed() * 4);
        std::thread::sleep(rest.clamp(SHORTEST_REST, LONGEST_REST));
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
