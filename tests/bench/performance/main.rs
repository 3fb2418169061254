//! fleetprof beside perf on the same work, and fleets of up to 10,000 nodes. docs/internals/performance.md has
//! the methods. Run `tests/setup bench`, and then as root `cargo bench --bench performance [-- PART...]`.

mod agent;
mod compiling;
mod defaults;
mod fleets;
mod latency;
mod report;
mod simulated;
#[allow(dead_code, reason = "the simulation's tests use the rest")]
#[path = "../../simulation/fleet/mod.rs"]
mod simulation;
mod slowdown;
mod stacks;
mod stand_in;
mod usage;
mod work;

use std::process::ExitCode;

use support::measure::{Targets, judge};
use support::needs;

const RUNS: usize = 3;

type Part = (&'static str, fn() -> Targets);

const PARTS: [Part; 13] = [
    ("slowdown", slowdown::run),
    ("defaults", defaults::run),
    ("agent", agent::recording),
    ("idle", agent::idle),
    ("rings", agent::replaying),
    ("report", report::run),
    ("latency", latency::run),
    ("stacks", stacks::run),
    ("intake", fleets::intake),
    ("processes", fleets::processes),
    ("thousand", fleets::thousand),
    ("simulated", simulated::run),
    ("build", compiling::run),
];

fn main() -> ExitCode {
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let names = PARTS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("there is no part {unknown:?}; choose from {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    needs::tool("perf and GNU time", "perf --version && /usr/bin/time true");
    needs::root();
    needs::usual_paranoid_level();
    let is_wanted = |(name, _): &&Part| wanted.is_empty() || wanted.iter().any(|word| word == name);
    judge(&PARTS.iter().filter(is_wanted).flat_map(|(_, run)| run()).collect())
}
