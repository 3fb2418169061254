//! What finalization costs: on long synthetic logs, and on ripgrep beside `perf report`.
//! Run `tests/setup`, and then `cargo bench --bench finalize`.

#[allow(dead_code, reason = "the system tests use the rest")]
#[path = "../../system/support/mod.rs"]
mod support;
mod synthetic;

use std::process::ExitCode;
use std::time::Duration;

use fleetprof_results::ResultFolder;
use fleetprof_results::tables::{NodeRow, StackRow};
use support::machine_has;
use support::real_programs::{PERL, PYTHON, RIPGREP, XZ, beside_perf};
use support::sandbox::Sandbox;

const RUNS: usize = 3;

/// Resident memory differs by this much between runs of the same work.
const MEMORY_NOISE: f64 = 1.05;

#[derive(Clone, Copy)]
struct Cost {
    cpu_s: f64,
    wall_s: f64,
    peak_mib: f64,
}

/// The median of each, with `before` run unmeasured ahead of each run. The CPU time is counted by
/// `perf stat`, since `time` misses the addr2line processes that `perf report` does not wait for.
fn measure(sandbox: &Sandbox, runs: usize, before: &str, command: &str) -> Cost {
    let script = format!(
        "{before}; /usr/bin/time -o cost -f '%e %M' perf stat -x, -o cpu -e task-clock sh -ec '{command}' > /dev/null \
         && awk -F, '/task-clock/ {{ print $1 }}' cpu >> cost"
    );
    let run = |_| {
        let mut running = sandbox.shell(&script);
        while !running.has_exited() {
            std::thread::sleep(Duration::from_millis(200));
        }
        running.finish().exits(0);
        let figures: Vec<f64> =
            sandbox.read("cost").split_whitespace().map(|word| word.parse().unwrap()).collect();
        [figures[2] / 1000.0, figures[0], figures[1] / 1024.0]
    };
    let runs: Vec<_> = (0..runs).map(run).collect();
    let [cpu_s, wall_s, peak_mib] = [0, 1, 2].map(|figure| {
        let mut values: Vec<_> = runs.iter().map(|run| run[figure]).collect();
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    });
    Cost { cpu_s, wall_s, peak_mib }
}

/// Without the names that an earlier run has left.
const AFRESH: &str = "rm -rf out/raw/names out/frames";

/// `strip` has the options for the binary that its frames are in.
fn synthetic_log(samples: usize, strip: &str) -> Cost {
    let sandbox = Sandbox::new();
    sandbox.script(&format!("objcopy {strip} $TOOLS/bin/rg rg"));
    synthetic::write(&sandbox.path("out"), &sandbox.path("rg"), samples);
    let cost = measure(&sandbox, RUNS, AFRESH, "fleetprof finalize -q out");
    let result = ResultFolder::open(&sandbox.path("out")).unwrap();
    assert_eq!(
        result.rows::<NodeRow>().unwrap().iter().map(|node| node.samples).sum::<i64>(),
        samples as i64
    );
    let stacks = result.some_columns::<StackRow>(&["stack_id"]).unwrap().len();
    assert!(stacks > synthetic::STACKS * 999 / 1000);
    let Cost { cpu_s, wall_s, peak_mib } = cost;
    println!(
        "{samples:>9} samples, {stacks} stacks: {cpu_s:.2} CPU s, {wall_s:.2} s, {peak_mib:.0} MiB, {:.2} million samples a CPU second",
        samples as f64 / cpu_s / 1e6
    );
    cost
}

fn whole_share(sandbox: &Sandbox) -> (i64, f64) {
    let node =
        ResultFolder::open(&sandbox.path("out")).unwrap().rows::<NodeRow>().unwrap().remove(0);
    (
        node.samples,
        100.0 - 100.0 * (node.truncated_samples + node.broken_samples) as f64 / node.samples as f64,
    )
}

/// Our CPU time from a raw log to a printed report, as a share of perf's.
fn share_of_perf() -> f64 {
    let sandbox = Sandbox::new();
    let work = format!("for turn in $(seq 45); do {} > /dev/null; done", RIPGREP.command);
    std::fs::write(sandbox.path("work"), work).unwrap();
    sandbox.script(&format!(
        "{}; fleetprof record -q --no-finalize -o out -- sh work",
        RIPGREP.prepare
    ));
    sandbox.script(
        "perf record -q -e cpu-clock -F 999 --call-graph dwarf,16384 -o perf.data -- sh work",
    );
    let ours = measure(&sandbox, RUNS, AFRESH, "fleetprof finalize -q out; fleetprof report out");
    let perf =
        measure(&sandbox, 1, "true", "perf report --stdio --inline --no-children 2> /dev/null");
    let samples =
        sandbox.script("perf report --stats | awk '/SAMPLE events/ { print $3; exit }'").stdout;
    println!(
        "ripgrep, finalize and report: {} samples, {:.2} CPU s, {:.0} MiB",
        whole_share(&sandbox).0,
        ours.cpu_s,
        ours.peak_mib
    );
    println!(
        "ripgrep, perf report: {} samples, {:.2} CPU s, {:.0} MiB",
        samples.trim(),
        perf.cpu_s,
        perf.peak_mib
    );
    ours.cpu_s / perf.cpu_s
}

fn main() -> ExitCode {
    if !machine_has(
        "ripgrep, perf and GNU time",
        "$TOOLS/bin/rg -V && perf --version && /usr/bin/time true",
    ) {
        return ExitCode::FAILURE;
    }
    for program in [XZ, PYTHON, PERL, RIPGREP] {
        let sandbox = Sandbox::new();
        std::fs::write(
            sandbox.path("work"),
            format!("for turn in 1 2 3 4 5; do {} > /dev/null; done", program.command),
        )
        .unwrap();
        sandbox.script(&format!("{}; fleetprof record -q -o out -- sh work", program.prepare));
        let (samples, whole) = whole_share(&sandbox);
        println!("{}: {whole:.2}% of {samples} stacks are whole", program.name);
        for (name, perf, ours) in beside_perf(&sandbox, "sh work") {
            println!("  {name}: {:.1}% by perf, {:.1}% by us", perf * 100.0, ours * 100.0);
        }
    }
    println!("With symbols:");
    let [short, long] =
        [10_000_000, 100_000_000].map(|samples| synthetic_log(samples, "--strip-debug"));
    println!("With inlined calls and lines:");
    synthetic_log(10_000_000, "");
    let share_of_perf = share_of_perf();
    let targets = [
        ("2 million samples a CPU second", short.cpu_s <= 5.0),
        ("under 500 MiB", short.peak_mib < 500.0),
        ("ten times the samples in eleven times the CPU", long.cpu_s <= 11.0 * short.cpu_s),
        ("and in no more memory", long.peak_mib <= short.peak_mib * MEMORY_NOISE),
        ("a twentieth of perf report's CPU", share_of_perf <= 0.05),
    ];
    targets.iter().for_each(|(target, is_met)| {
        println!("{}: {target}", if *is_met { "met" } else { "MISSED" })
    });
    if targets.iter().all(|(_, is_met)| *is_met) { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
