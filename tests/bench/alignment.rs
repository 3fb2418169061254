//! How closely four nodes with clocks hours apart agree, beside perf started from a shell loop.
//! Run it with `cargo bench --bench alignment`.

use std::process::ExitCode;
use std::time::Duration;

use support::alignment::{bias_ns, record_slots, skewed_fleet};
use support::measure::{judge, sized};
use support::needs;
use support::sandbox::Sandbox;

const RUNS: usize = 5;
const WINDOW: Duration = Duration::from_secs(5);

fn spread(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::MIN, f64::max)
        - values.iter().copied().fold(f64::MAX, f64::min)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values[values.len() / 2]
}

/// The spread of the first samples of four recorders that share one clock, in microseconds.
fn perf_start_spread(sandbox: &Sandbox) -> f64 {
    let script = "for n in 1 2 3 4; do
            perf record -q -N -k monotonic -e cpu-clock -F 999 -o perf$n.data -- ./split 0.3 &
        done; wait
        for n in 1 2 3 4; do perf script -F time -i perf$n.data | head -n 1; done";
    let times = sandbox.shell(script).finish().exits(0).stdout;
    let seconds =
        times.lines().map(|line| line.trim().trim_end_matches(':').parse::<f64>().unwrap());
    spread(&seconds.collect::<Vec<_>>()) * 1e6
}

fn main() -> ExitCode {
    let sandbox = Sandbox::new();
    let _fleet = skewed_fleet(&sandbox);
    let mut disagreements = Vec::new();
    for run in 0..sized(RUNS, 1) {
        let (tables, _) = record_slots(&sandbox, &format!("run{run}"), sized(WINDOW, WINDOW / 10));
        let biases: Vec<f64> =
            tables.nodes.iter().map(|node| bias_ns(&tables, &node.node).0 as f64 / 1e3).collect();
        let bounds: Vec<f64> =
            tables.nodes.iter().map(|node| node.clock_error_ns.unwrap() as f64 / 1e3).collect();
        println!("run {run}: biases {biases:.1?} µs, published bounds {bounds:.0?} µs");
        disagreements.push(spread(&biases));
    }
    let worst = disagreements.iter().copied().fold(0.0, f64::max);
    println!(
        "fleetprof: nodes disagree by {:.1} µs (median), {worst:.1} µs (worst)",
        median(disagreements)
    );
    needs::tool("perf, for the comparison", "perf --version");
    sandbox.build("split", &[]);
    let spreads = (0..sized(RUNS, 1)).map(|_| perf_start_spread(&sandbox)).collect();
    println!("perf from a shell loop: recorders start {:.0} µs apart (median)", median(spreads));
    judge(&vec![("nodes agree to 50 µs", worst <= 50.0)])
}
