//! What the coordinator needs for many samples, and for many nodes.

use std::sync::Arc;
use std::thread::sleep;
use std::time::Duration;

use support::fleet::{TICKET, serve, start_agent};
use support::measure::{Targets, assert_valid, measure_times, sized};
use support::process::Running;
use support::sandbox::Sandbox;
use support::wait_until;

use crate::RUNS;
use crate::stand_in::{self, Tape};
use crate::usage::{cpu_seconds, peak_mib, timed};
use crate::work::{self, BRANCHES, total};

fn length() -> Duration {
    Duration::from_millis(sized(12_000, 500))
}

/// Extra time to cover the arming and the stop.
fn spare() -> Duration {
    Duration::from_millis(sized(8_000, 1_500))
}

const NAMES: [&str; 7] = [
    "s to arm",
    "s from the stop to the result",
    "million samples",
    "million samples a CPU second of the coordinator's",
    "% of a core that the coordinator takes",
    "coordinator's peak MiB",
    "worst clock bound in µs",
];

/// Records every node of the standing fleet. Returns the figures, and a node's samples a second.
fn record(sandbox: &Sandbox, server: &Running, nodes: usize, target: &str) -> ([f64; 7], f64) {
    let before = cpu_seconds(sandbox, server);
    let (arming, id) =
        timed(sandbox.fleetprof(&format!("record {TICKET} --all --detach {target}")));
    sleep(length());
    let (stopping, _) = timed(sandbox.fleetprof(&format!("stop {TICKET} {id}")));
    let cpu_s = cpu_seconds(sandbox, server) - before;

    let rows = work::whole_nodes(sandbox, &format!("state/recordings/{}", id.trim()));
    assert_eq!(rows.len(), nodes);
    assert_valid(total(&rows, |row| row.lost_samples) == 0.0, "samples were lost");
    let samples = total(&rows, |row| row.samples);
    let figures = [
        arming,
        stopping,
        samples / 1e6,
        samples / 1e6 / cpu_s,
        100.0 * cpu_s / (arming + length().as_secs_f64() + stopping),
        peak_mib(server),
        rows.iter().filter_map(|row| row.clock_error_ns).max().unwrap() as f64 / 1e3,
    ];
    (figures, samples / total(&rows, |row| row.covered_ns) * 1e9)
}

/// Measures `nodes` stand-in agents, each replaying a recording of one busy CPU at `hertz`.
fn with_stand_ins(title: &str, nodes: usize, hertz: u32) -> [f64; 7] {
    let (nodes, hertz) = sized((nodes, hertz), (3, 999));
    let (source, length) = (work::sandbox(), length() + spare());
    source.script(&format!(
        "fleetprof record -q --no-finalize -o out -F {hertz} --cpu-budget 100% --duration {}s --kill -- {}",
        length.as_secs(),
        BRANCHES
    ));
    let tape = Arc::new(Tape::read(&source, "out", length));
    measure_times(RUNS, title, NAMES, || {
        let sandbox = work::sandbox();
        let server = serve(&sandbox, "127.0.0.1:0");
        let _agents = stand_in::join_all(&sandbox, vec![tape.clone(); nodes]);
        let (figures, rate) = record(&sandbox, &server, nodes, "--process branches");
        assert_valid((rate / tape.samples_a_second - 1.0).abs() <= 0.05, rate);
        figures
    })
}

pub fn intake() -> Targets {
    let [_, stopping, _, rate, ..] = with_stand_ins("32 stand-ins, at 32 kHz each", 32, 31_999);
    vec![
        ("2 million samples a CPU second through QUIC to Parquet", rate >= 2.0),
        ("a result within 1 s of the stop, after 12 million samples", stopping <= 1.0),
    ]
}

pub fn thousand() -> Targets {
    let [arming, .., peak, _] = with_stand_ins("1,000 stand-ins, at 999 Hz each", 1000, 999);
    vec![("1,000 agents armed in 2 s", arming <= 2.0), ("with under 1 GiB", peak < 1024.0)]
}

pub fn processes() -> Targets {
    let nodes = sized(200, 3);
    let [_, stopping, ..] = measure_times(RUNS, "200 agent processes", NAMES, || {
        let sandbox = work::sandbox();
        let server = serve(&sandbox, "127.0.0.1:0");
        let start = |node| start_agent(&sandbox, "", &format!("--name n{node} --allow-launch"));
        let agents = Vec::from_iter((0..nodes).map(start));
        wait_until("the agents", || agents.iter().all(|agent| agent.stderr().contains("joined")));
        // Warm up: each agent reads the kernel's symbols once, and all together would saturate this
        // machine.
        let (first_s, delay_s) = sized((3.0, 2.0), (0.1, 0.1));
        sandbox.run(&format!(
            "record {TICKET} --all --duration {first_s}s --kill -- {BRANCHES} lazily"
        ));
        // Sampling is delayed, since one machine cannot launch all the commands at the same
        // instant.
        record(
            &sandbox,
            &server,
            nodes,
            &format!("--resume-after {delay_s}s --kill -- ./branches lazily"),
        )
        .0
    });
    vec![("200 agents complete within 5 s of the stop", stopping <= 5.0)]
}
