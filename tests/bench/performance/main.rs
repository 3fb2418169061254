//! fleetprof beside perf on the same work, and fleets of up to 10,000 nodes. docs/performance.md has
//! the methods. Run `tests/setup`, and then as root `cargo bench --bench performance [-- PART...]`.

mod agent;
mod compiling;
mod fleets;
mod latency;
#[path = "../measure.rs"]
mod measure;
mod report;
mod simulated;
#[allow(dead_code, reason = "the simulation's tests use the rest")]
#[path = "../../simulation/fleet/mod.rs"]
mod simulation;
mod slowdown;
mod stand_in;
#[allow(dead_code, reason = "the system tests use the rest")]
#[path = "../../system/support/mod.rs"]
mod support;
mod usage;
mod work;

use std::process::{Command, ExitCode};

use measure::{Targets, judge};
use support::sandbox::project;
use support::{is_at_usual_level, is_root, machine_has};

const RUNS: usize = 3;

type Part = (&'static str, fn() -> Targets);

const PARTS: [Part; 11] = [
    ("slowdown", slowdown::run),
    ("agent", agent::recording),
    ("idle", agent::idle),
    ("rings", agent::replaying),
    ("report", report::run),
    ("latency", latency::run),
    ("intake", fleets::intake),
    ("processes", fleets::processes),
    ("thousand", fleets::thousand),
    ("simulated", simulated::run),
    ("build", compiling::run),
];

/// Cargo builds only this package's binary for a benchmark.
fn build_agent() {
    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["build", "--release", "--bin", "fleetprof-agent"]).current_dir(project());
    // Build scripts watch these, and would rebuild what a shell has built.
    for (name, _) in std::env::vars()
        .filter(|(name, _)| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_"))
    {
        cargo.env_remove(name);
    }
    assert!(cargo.status().unwrap().success());
}

fn main() -> ExitCode {
    let wanted = Vec::from_iter(std::env::args().skip(1).filter(|word| word != "--bench"));
    let names = PARTS.map(|(name, _)| name);
    if let Some(unknown) = wanted.iter().find(|word| !names.contains(&word.as_str())) {
        eprintln!("there is no part {unknown:?}; choose from {}", names.join(", "));
        return ExitCode::FAILURE;
    }
    let has_tools = machine_has("perf and GNU time", "perf --version && /usr/bin/time true");
    if !(has_tools && is_root() && is_at_usual_level()) {
        return ExitCode::FAILURE;
    }
    if std::env::var_os("CARGO").is_some() {
        build_agent();
    }
    let is_wanted = |(name, _): &&Part| wanted.is_empty() || wanted.iter().any(|it| it == name);
    judge(&PARTS.iter().filter(is_wanted).flat_map(|(_, run)| run()).collect())
}
