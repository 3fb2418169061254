//! What events cost a program that makes many threads, each of which inherits them.
//! Run it as root with `cargo bench --bench thread_cost`.

#[allow(dead_code, reason = "the system tests use the rest")]
#[path = "../system/support/mod.rs"]
mod support;

use support::cgroup::Cgroup;
use support::sandbox::Sandbox;

const RUNS: usize = 9;
const CHURN: &str = "./threads churn 10000";

fn main() {
    let sandbox = Sandbox::new();
    sandbox.build("threads", &[]);
    let record = "fleetprof record -q --discard-raw";
    let mut ways = vec![
        ("unprofiled", CHURN.to_owned()),
        ("launched, paused", format!("{record} --start-paused -- {CHURN}")),
        ("launched, sampled", format!("{record} -- {CHURN}")),
    ];
    let cgroup = Cgroup::new();
    ways.extend(cgroup.iter().map(|cgroup| {
        let start = format!(
            "id=$({record} --detach --cgroup {}); fleetprof resume $id > /dev/null",
            cgroup.name
        );
        (
            "in a sampled cgroup",
            format!("{start}; {} {CHURN}; fleetprof stop $id > /dev/null", cgroup.enter()),
        )
    }));
    // Taking turns spreads the machine's noise over all the ways alike.
    let mut times = vec![Vec::new(); ways.len()];
    for _ in 0..RUNS {
        for ((_, script), times) in ways.iter().zip(&mut times) {
            times.push(sandbox.script(script).stdout.trim().parse::<f64>().unwrap());
        }
    }
    for ((way, _), mut times) in ways.iter().zip(times) {
        times.sort_by(f64::total_cmp);
        println!(
            "{way}: {:.1} µs to make and join a thread ({:.1} to {:.1})",
            times[RUNS / 2],
            times[0],
            times[RUNS - 1]
        );
    }
}
