//! What release 04bebb4 stored. `make` wrote it, with each result's totals as DuckDB read them.

use serde_json::json;
use support::comparisons::findings;
use support::fleet::{TICKET, fetch, join, serve, start_agent};
use support::process::column;
use support::results::Tables;
use support::sandbox::Sandbox;

use crate::{redirect, totals, with_fixtures};

const RELEASE: &str = "04bebb4";
const PINNED: [&str; 4] = ["spin_pinned", "outer", "begin", "_start"];

#[track_caller]
fn expect_totals(sandbox: &Sandbox, result: &str, totals: &str) -> Tables {
    let (tables, expected) = (sandbox.tables(result), sandbox.read(&format!("totals/{totals}")));
    assert_eq!(totals::lines(&tables), Vec::from_iter(expected.lines()), "{result}");
    tables
}

/// Checks its totals as stored and as finalized again, and that every command takes it.
#[track_caller]
fn open(name: &str) -> (Sandbox, Tables) {
    let (sandbox, result) = (with_fixtures(RELEASE), format!("results/{name}"));
    let tables = expect_totals(&sandbox, &result, name);
    let reported = column(&sandbox.json(&format!("report {result}"))["nodes"], "cpu_ns");
    let reported: f64 = reported.iter().map(|ns| ns.parse::<f64>().unwrap()).sum();
    support::assert_near(reported / 1e9, tables.seconds("cpu-clock", ""), 1e-9);
    sandbox.script(&format!(
        "fleetprof compare {result}; fleetprof diff {result} {result}; fleetprof view {result}
        for format in folded pprof firefox csv arrow duckdb; do
            fleetprof export {result} --to $format -o $format; test -s $format
        done
        cp -r {result} again; fleetprof finalize again"
    ));
    expect_totals(&sandbox, "again", name);
    (sandbox, tables)
}

#[test]
fn a_job_has_its_ranks_waits_counts_calls_and_mark() {
    let (sandbox, tables) = open("job");
    assert_eq!(tables.ranks_in(&PINNED), ["0 head", "1 head", "2 head", "3 head"]);
    // Each rank takes ten naps of 10 ms, and touches a hundred pages.
    assert_eq!(tables.calls_to("nap"), Some(40));
    assert!((0.4..0.8).contains(&tables.seconds("off-cpu", "nap")));
    assert!(tables.count("page-faults:u") >= 400 && !tables.concurrency.is_empty());
    assert_eq!((&*tables.regions[0].kind, &*tables.regions[0].name), ("mark", "launched"));
    assert_eq!(findings(&sandbox.json("compare results/job")), ["2 extra check_pinned"]);
}

#[test]
fn pods_and_containers_keep_their_names() {
    let (_, tables) = open("pods");
    for sample in tables.expect(&PINNED, "complete") {
        let names = [&sample.pod, &sample.container].map(Option::as_deref);
        assert_eq!(names, [Some("shop/web-1"), Some("app")]);
    }
}

#[test]
fn markers_keep_their_pauses_frames_and_tasks() {
    let (_, tables) = open("markers");
    assert_eq!(tables.spinners(), "bc");
    assert_eq!(["test", "load", "loaded"].map(|name| tables.region_count(name)), [4, 2, 2]);
}

#[test]
fn a_raw_log_that_was_never_finalized_gives_the_releases_tables() {
    let sandbox = with_fixtures(RELEASE);
    sandbox.run("report results/unfinalized").exits(2).says("fleetprof finalize");
    sandbox.run("finalize results/unfinalized").exits(0);
    let tables = expect_totals(&sandbox, "results/unfinalized", "unfinalized");
    assert_eq!(tables.ranks_in(&PINNED), ["- local-0", "- local-1"]);
}

#[test]
fn an_archive_unpacks_whole_and_has_the_binaries_to_symbolize_it_afresh() {
    let sandbox = with_fixtures(RELEASE);
    sandbox.script(
        "fleetprof finalize archived.tar.gz
        mkdir bare; tar -xzf archived.tar.gz -C bare; cd bare/archived
        rm -r raw/names frames; fleetprof finalize .",
    );
    for result in ["archived", "bare/archived"] {
        expect_totals(&sandbox, result, "unfinalized");
    }
}

#[test]
fn a_state_keeps_its_nodes_schedules_and_results() {
    let sandbox = with_fixtures(RELEASE);
    let _server = serve(&sandbox, "127.0.0.1:0");
    let nodes = sandbox.json(&format!("nodes {TICKET}"));
    assert_eq!(column(&nodes, "node"), ["n1"]);
    assert_eq!(nodes[0]["labels"], json!({"rack": "12"}));
    start_agent(&sandbox, "", "--name n2").finish().exits(2).says("revoked");
    start_agent(&sandbox, "", "--name n1 --state other").finish().exits(2).says("another key");

    let schedules = sandbox.json(&format!("schedule list {TICKET}"));
    assert_eq!(
        ["name", "time_zone", "fired"].map(|field| column(&schedules, field)),
        [["nightly", "yearly"], ["Europe/Berlin", "UTC"], ["0", "1"]]
    );
    let firing = &sandbox.json(&format!("schedule show yearly {TICKET}"))[0];
    fetch(&sandbox, &format!("{} {TICKET}", firing["recording"].as_str().unwrap()), "out");
    let tables = expect_totals(&sandbox, "out", "scheduled");
    assert_eq!(tables.recording.schedule.as_deref(), Some("yearly"));
}

#[test]
fn tickets_keep_their_roles_holders_and_ends() {
    let sandbox = with_fixtures(RELEASE);
    let _server = serve(&sandbox, "127.0.0.1:0");
    for name in ["operator", "expired", "n3", "rotated"] {
        redirect(&sandbox, &format!("tickets/{name}.ticket"));
    }
    let recordings = sandbox.json("list --ticket tickets/operator.ticket");
    assert_eq!(recordings.as_array().unwrap().len(), 2);
    sandbox.run("list --ticket tickets/expired.ticket").exits(2).says("which expired");
    let refusal = |ticket| {
        start_agent(&sandbox, "", &format!("--name n4 --ticket tickets/{ticket}")).finish().exits(2)
    };
    refusal("rotated.ticket").says("has been rotated");
    refusal("n3.ticket").says("is for the node n3");
    join(&sandbox, "", "n3", "--ticket tickets/n3.ticket");
}

#[test]
fn a_spool_is_delivered_to_its_unfinished_recording() {
    let sandbox = with_fixtures(RELEASE);
    let _server = serve(&sandbox, "127.0.0.1:0");
    let _agent = join(&sandbox, "", "n1", "--state n1");
    let tables = fetch(&sandbox, &format!("{} {TICKET}", sandbox.read("unfinished").trim()), "out");
    assert_eq!(tables.ranks_in(&PINNED), ["- n1"]);
    // The window's end comes from the clock as it is measured now, and moves by microseconds.
    let of_samples = |line: &&str| line.starts_with("samples") || line.starts_with("stacks");
    assert_eq!(
        Vec::from_iter(totals::lines(&tables).iter().map(String::as_str).filter(of_samples)),
        Vec::from_iter(sandbox.read("totals/carried-on").lines().filter(of_samples))
    );
    assert_eq!(
        (tables.node_statuses(), tables.nodes[0].covered_ns / 10_000_000),
        (vec!["partial"], 276)
    );
}
