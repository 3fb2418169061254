//! `compare`, on real jobs with a known straggler, and on made-up fleets for what this machine lacks.

use fleetprof_results::tables::CounterRow;
use serde_json::{Value, json};

use crate::jobs::OPEN_MPI;
use crate::support::assert_near;
use crate::support::cluster::Cluster;
use crate::support::machine_has;
use crate::support::process::{Finished, assert_line, column};
use crate::support::sandbox::Sandbox;
use crate::support::synthetic::{Fleet, START_NS, node_name};

/// `straggler.c` works for 20 ms in each.
const STEPS: u32 = 100;

const PROGRAM: [(&str, f64); 3] =
    [("main;solve;sweep", 0.5), ("main;solve;pivot", 0.3), ("main;save", 0.2)];

/// Records four ranks as an ordinary user.
fn record_job(options: &str, arguments: &str) -> Option<(Cluster, Finished)> {
    record_job_with(options, "", arguments)
}

fn record_job_with(options: &str, mpi: &str, arguments: &str) -> Option<(Cluster, Finished)> {
    let cluster =
        Cluster::new(0).filter(|_| machine_has("Open MPI", "command -v mpicc.openmpi"))?;
    cluster.compile("mpicc.openmpi", "straggler.c", &["-O2"]);
    let job = format!("{OPEN_MPI} {mpi} -n 4 fleetprof exec ./straggler {arguments}");
    let record =
        cluster.start(&format!("record --job {options} -o out -- {job}")).finish_slowly().exits(0);
    Some((cluster, record))
}

/// Each as `MEMBER KIND FUNCTION`.
fn findings(comparison: &Value) -> Vec<String> {
    let [members, kinds, functions] =
        ["member", "kind", "function"].map(|it| column(&comparison["outliers"], it));
    members.iter().zip(kinds).zip(functions).map(|((a, b), c)| format!("{a} {b} {c}")).collect()
}

fn seconds(value: &Value) -> f64 {
    value.as_f64().unwrap() / 1e9
}

#[test]
fn a_rank_with_an_extra_function_is_named_and_those_that_spin_for_it_are_not() {
    let Some((cluster, record)) = record_job("", &format!("extra {STEPS}")) else { return };
    let comparison = cluster.json("compare out");
    assert_eq!(findings(&comparison), ["2 extra verify_grid"], "{comparison:#}");
    let outlier = &comparison["outliers"][0];
    assert_near(seconds(&outlier["excess_ns"]), 1.2, 0.25);
    assert_eq!((&outlier["callers"][0], &outlier["throughout"]), (&json!("main"), &json!(true)));
    let waiting = Vec::from_iter((0..4).map(|it| seconds(&comparison["members"][it]["wait_ns"])));
    assert!(
        waiting[0] > 0.0 && comparison["members"][0]["wait_ns_by_runtime"]["MPI"].is_i64(),
        "{waiting:?}"
    );

    let verdict = comparison["verdict"].as_str().unwrap();
    assert!(
        verdict.starts_with("Rank 2 (on ") && verdict.contains(") runs verify_grid"),
        "{verdict}"
    );
    assert_eq!(record.stderr.lines().last(), Some(verdict));
    cluster.run("compare out --check").exits(1);
    cluster.run("compare out --check --rank 0,1,3").exits(0);
    cluster.run("compare out --rank 9").exits(2).says("those from 0 to 3");
    assert_line(
        &cluster.run("compare out").lines_within(80),
        r"function verify_grid \(straggler\)",
    );
}

#[test]
fn a_rank_that_does_more_in_one_function_is_named_with_the_time() {
    let Some((cluster, _)) = record_job("", "more 200 120 199") else { return };
    let comparison = cluster.json("compare out");
    assert_eq!(findings(&comparison), ["2 more residual"], "{comparison:#}");
    let outlier = &comparison["outliers"][0];
    assert_near(seconds(&outlier["excess_ns"]), 0.96, 0.3);
    assert_eq!(outlier["throughout"], false, "{outlier:#}");
    let start = seconds(&outlier["start_ns"]) - seconds(&comparison["start_ns"]);
    assert!(start > 2.0, "the first 120 steps alone take 2.4 s: {outlier:#}");
}

#[test]
fn a_rank_that_is_slower_in_everything_gets_one_finding() {
    let Some((cluster, _)) = record_job("", &format!("slower {STEPS}")) else { return };
    let comparison = cluster.json("compare out");
    let outliers = &comparison["outliers"];
    assert_eq!(
        [column(outliers, "member"), column(outliers, "kind")],
        [["2"], ["slower"]],
        "{comparison:#}"
    );
    assert_near(seconds(&outliers[0]["excess_ns"]), 1.4, 0.25);
}

#[test]
fn a_rank_that_sleeps_is_blocked_with_or_without_waits() {
    let waits = "--collect hotspots,waits";
    for (options, yields) in [("", 0), (waits, 0), (waits, 1)] {
        let mpi = format!("--mca mpi_yield_when_idle {yields}");
        let Some((cluster, _)) = record_job_with(options, &mpi, "asleep 50") else { return };
        let comparison = cluster.json("compare out");
        assert!(
            matches!(&findings(&comparison)[..], [it] if it.starts_with("2 blocked ")),
            "{comparison:#}"
        );
        let outlier = &comparison["outliers"][0];
        assert_eq!(outlier["event"].is_null(), options.is_empty());
        if !options.is_empty() {
            assert_near(seconds(&outlier["excess_ns"]), 5.0, 0.3);
        }
    }
}

#[test]
fn equal_ranks_and_equal_nodes_are_balanced() {
    let sandbox = Sandbox::new();
    sandbox.build("split", &[]);
    for nodes in [2, 4, 4] {
        sandbox.script("rm -rf out");
        let record = sandbox
            .start(&format!("record --local-nodes {nodes} -o out -- ./split 1"))
            .finish_slowly();
        record.exits(0).says(&format!("The {nodes} nodes are balanced"));
    }
    let Some((cluster, _)) = record_job("", &format!("none {STEPS}")) else { return };
    let comparison = cluster.json("compare out --check");
    assert_eq!(comparison["status"], "balanced", "{comparison:#}");
}

#[test]
fn the_peer_of_a_node_that_failed_is_not_slow() {
    let sandbox = Sandbox::new();
    sandbox.build("split", &[]);
    let command = "./split 0.5; [ $FLEETPROF_NODE_INDEX = 0 ] || exit 7; sleep 1; ./split 2";
    sandbox.start(&format!("record --local-nodes 2 -o out -- sh -c '{command}'")).finish().exits(7);
    let comparison = sandbox.json("compare out");
    let verdict = comparison["verdict"].as_str().unwrap();
    assert!(verdict.ends_with(". The command failed on local-1 (exit 7)."), "{verdict}");
    assert!(seconds(&comparison["members"][0]["work_ns"]) < 1.0, "{comparison:#}");
}

#[test]
fn a_node_is_compared_only_over_the_time_that_it_covered() {
    // Every node saves more at the end, which the one that left never saw.
    let extras = (0..6).map(|node| (node, 6..10, "main;save".into(), 0.8)).collect();
    let mut fleet =
        Fleet { extras, partial: [(4, 0..5), (5, 0..0)].into(), ..Fleet::running(6, 10, &PROGRAM) };
    let lines = fleet.in_sandbox().run("compare out --check").lines_within(80);
    assert_line(&lines, "The 5 nodes are balanced.*");
    assert_line(&lines, "note: cn0005: not compared, having covered no time");
    assert_line(&lines, "note: cn0004: covered only part of the 10.00s.*");

    fleet.extras.push((4, 1..3, "main;solve;retry".into(), 0.5));
    let comparison = fleet.in_sandbox().json("compare out");
    assert_eq!(findings(&comparison), ["cn0004 extra retry"]);
    let [start, end] =
        ["start_ns", "end_ns"].map(|it| comparison["outliers"][0][it].as_i64().unwrap() - START_NS);
    assert_near(start as f64, 1e9, 0.1);
    assert_near(end as f64, 3e9, 0.1);
}

#[test]
fn threads_that_spin_for_each_other_are_noted_and_are_no_finding() {
    let extras = vec![(1, 0..3, "main;solve;libgomp.so.1:gomp_barrier_wait".into(), 0.5)];
    let sandbox = Fleet { extras, ..Fleet::running(4, 3, &PROGRAM) }.in_sandbox();
    let lines = sandbox.run("compare out --check").lines_within(80);
    assert_line(&lines, "note: cn0001: threads wait longer in OpenMP .*");
}

#[test]
fn nodes_are_compared_within_their_role() {
    let mut fleet = Fleet::running(8, 5, &PROGRAM);
    fleet.labels = |node| [("role".into(), if node < 2 { "head" } else { "worker" }.into())].into();
    fleet.extras = Vec::from_iter((0..2).map(|node| (node, 0..5, "main;dispatch".into(), 0.5)));
    let sandbox = fleet.in_sandbox();
    let comparison = sandbox.json("compare out");
    assert_eq!(
        (&comparison["status"], &comparison["grouped_by"]),
        (&json!("balanced"), &json!("role"))
    );
    let mut across = findings(&sandbox.json("compare out --no-groups"));
    across.sort();
    assert_eq!(across, ["cn0000 extra dispatch", "cn0001 extra dispatch"]);
    sandbox.run("compare out --group-by rack").exits(2).says("--group-by one of these: role");
    sandbox.run("compare out --by rank").exits(2).says("no sample has a rank");
}

#[test]
fn a_node_with_few_instructions_per_cycle_is_flagged_and_multiplexing_is_not() {
    let reading = |node, event: &str, value, running_ns| CounterRow {
        node: node_name(node).into(),
        event: event.into(),
        start_ns: START_NS,
        end_ns: START_NS + 4_000_000_000,
        value,
        enabled_ns: 100,
        running_ns,
        ..CounterRow::default()
    };
    let counters =
        [(200, 100), (203, 100), (90, 100), (198, 100), (100, 50)].into_iter().enumerate();
    let counters = counters.flat_map(|(node, (millions, running))| {
        [
            reading(node, "cycles", 100_000_000, 100),
            reading(node, "instructions", millions * 1_000_000, running),
        ]
    });
    let sandbox =
        Fleet { counters: counters.collect(), ..Fleet::running(5, 4, &PROGRAM) }.in_sandbox();
    let comparison = sandbox.json("compare out");
    assert_eq!(column(&comparison["counter_outliers"], "member"), ["cn0002"]);
    assert_eq!(
        comparison["verdict"],
        "cn0002 runs 0.90 instructions per cycle, against a median of 2.00."
    );
}

#[test]
fn a_functions_name_drives_neither_a_terminal_nor_a_spreadsheet() {
    let name = "=cmd()\x1b[2J";
    let extras = vec![(1, 0..3, format!("main;{name}"), 0.5)];
    let sandbox = Fleet { extras, ..Fleet::running(4, 3, &PROGRAM) }.in_sandbox();
    assert_eq!(sandbox.json("compare out")["outliers"][0]["function"], name);
    for command in ["compare out", "report out --top-down", "diff out --after nodes=cn0001"] {
        let table = sandbox.run(command).exits(0).stdout;
        assert!(table.contains(r"=cmd()\u{1b}[2J") && !table.contains('\x1b'), "{table}");
        assert!(sandbox.run(&format!("{command} --format csv")).stdout.contains("'=cmd()"));
        let on_terminal =
            sandbox.script(&format!("script -qec 'fleetprof {command} --format csv' /dev/null"));
        assert!(on_terminal.stdout.contains("=cmd()") && !on_terminal.stdout.contains('\x1b'));
    }
}
