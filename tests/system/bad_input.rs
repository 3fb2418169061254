//! Each mistake gets one message with its cause and its fix, and nothing is launched or left.

use std::fs;

use support::fleet::{TICKET, fleet, start_agent};
use support::paths::fleetprof_binary;
use support::process::{Finished, Running};
use support::sandbox::Sandbox;

#[track_caller]
fn assert_refused(sandbox: &Sandbox, run: Finished, status: i32, cause: &str, fix: &str) {
    let run = run.exits(status).says(cause).says(fix);
    assert!(
        run.stderr.starts_with("error: ")
            && run.stderr.matches("error:").count() == 1
            && run.stdout.is_empty(),
        "{run:?}"
    );
    assert!(
        !sandbox.has("launched") && !sandbox.has("out") && !sandbox.has("fleetprof-001"),
        "{run:?}"
    );
}

#[test]
fn mistakes_in_the_options() {
    let sandbox = Sandbox::new();
    let cases = [
        ("--start-at tomorrow", "'tomorrow'", "14:30"),
        ("--start-at 2020-01-01T00:00:00Z", "in the past", "--start-in"),
        ("--duration 5x", "'5x'", "1h30m"),
        ("--duration 0", "'0'", "more than zero"),
        ("--resume-after 5000", "milliseconds", "5000s or 5000ms"),
        ("--window 20s..10s", "must end after it begins", "10s..20s"),
        ("--window 1s..9s --duration 5s", "past the end", "drop --duration"),
        ("--stack-size 32", "'32'", "32KiB"),
        ("--all", "needs a fleet", "--ticket"),
        ("--local-nodes 2 --nodes locl-1", "unknown node locl-1", "did you mean local-1"),
        ("--local-nodes 2 --nodes 'local-[1-'", "--nodes", "closing ']'"),
        ("--ticket nowhere --all", "cannot read the ticket nowhere", "operator.ticket"),
    ];
    for (options, cause, fix) in cases {
        assert_refused(
            &sandbox,
            sandbox.run(&format!("record -o out/deep {options} -- touch launched")),
            2,
            cause,
            fix,
        );
    }
    assert_refused(&sandbox, sandbox.run("record"), 2, "nothing to profile", "record -- ./app");
    assert_refused(&sandbox, sandbox.run("report"), 2, "no fleetprof-NNN", "name a result");
    assert_refused(
        &sandbox,
        sandbox.run("report run"),
        2,
        "not a result folder",
        "fleetprof record",
    );
    assert_refused(
        &sandbox,
        sandbox.run("stop nothing"),
        2,
        "neither a result folder nor",
        "fleetprof list",
    );
    assert_eq!(sandbox.json("list"), serde_json::json!([]));
}

#[test]
fn a_command_that_cannot_run() {
    let sandbox = Sandbox::new();
    sandbox.touch("data");
    let run = sandbox.run("record --local-nodes 4 --start-in 1h -- no-such-command");
    assert_eq!(run.stderr.lines().count(), 1, "{run:?}");
    assert_refused(&sandbox, run, 127, "\"no-such-command\": command not found", "full path");
    sandbox.shell(r"printf '#!/bin/sh\r\n' > script; chmod +x script").finish().exits(0);
    assert_refused(
        &sandbox,
        sandbox.run("record -- ./script"),
        127,
        "its interpreter",
        "Unix line endings",
    );
    assert_refused(&sandbox, sandbox.run("record -- ./data"), 126, "permission denied", "chmod +x");
}

#[test]
fn an_existing_result_is_never_touched() {
    let sandbox = Sandbox::new();
    fs::create_dir(sandbox.path("taken")).unwrap();
    sandbox.run("record -o taken -- true").exits(0);
    let before = sandbox.read("taken/manifest.json");
    assert_refused(
        &sandbox,
        sandbox.run("record -o taken -- touch launched"),
        2,
        "taken already exists",
        "another -o",
    );
    assert_refused(
        &sandbox,
        sandbox.run("record -o taken/manifest.json -- touch launched"),
        2,
        "already exists",
        "-o",
    );
    assert_eq!(sandbox.read("taken/manifest.json"), before);
    assert_eq!(sandbox.tables("taken").node_statuses(), ["complete"]);

    fs::write(
        sandbox.path("taken/manifest.json"),
        before.replace("\"format\": 1", "\"format\": 2"),
    )
    .unwrap();
    assert_refused(&sandbox, sandbox.run("report taken"), 2, "format 2", "upgrade");
}

#[test]
fn perf_events_are_denied() {
    let sandbox = Sandbox::new();
    sandbox.build("deny_perf", &[]);
    let run = Running::start(
        sandbox
            .command("./deny_perf")
            .arg(fleetprof_binary())
            .args(["record", "--", "touch", "launched"]),
    )
    .finish();
    assert_refused(&sandbox, run, 125, "perf events are denied", "CAP_");
}

#[test]
fn mistakes_on_a_standing_fleet() {
    let (sandbox, elsewhere) = (Sandbox::new(), Sandbox::new());
    let (_fleet, _other_fleet) = (fleet(&sandbox, 1), fleet(&elsewhere, 0));
    let read = |sandbox: &Sandbox, name| {
        serde_json::from_str::<serde_json::Value>(&sandbox.read(name)).unwrap()
    };
    let forge = |name, from, field: &str, value: &serde_json::Value| {
        let mut ticket = read(&sandbox, from);
        ticket[field] = value.clone();
        fs::write(sandbox.path(name), ticket.to_string()).unwrap();
    };
    let other = read(&elsewhere, "state/operator.ticket");
    forge("impostor", "state/operator.ticket", "addresses", &other["addresses"]);
    forge("guessed", "state/operator.ticket", "secret", &other["secret"]);
    forge("promoted", "state/agent.ticket", "role", &"operator".into());
    forge("demoted", "state/operator.ticket", "role", &"agent".into());

    let cases = [
        (format!("{TICKET} --nodes n1,n7"), "unknown node n7", "the nodes are n1"),
        (format!("{TICKET} --all --exclude n2"), "unknown node n2", "the nodes are n1"),
        (format!("{TICKET} --label rack=9"), "matches no node", "the nodes are n1"),
        (TICKET.to_owned(), "say where", "--all"),
        ("--all --ticket state/agent.ticket".to_owned(), "wrong ticket", "operator.ticket"),
        ("--all --ticket impostor".to_owned(), "different key", "copy the ticket again"),
        ("--all --ticket guessed".to_owned(), "secret is wrong", "copy operator.ticket again"),
        ("--all --ticket promoted".to_owned(), "secret is wrong", "copy operator.ticket again"),
    ];
    for (options, cause, fix) in cases {
        assert_refused(
            &sandbox,
            sandbox.run(&format!("record {options} -- touch launched")),
            2,
            cause,
            fix,
        );
    }
    let agent = |options| start_agent(&sandbox, "", options).finish();
    assert_refused(
        &sandbox,
        agent("--name n2 --ticket demoted"),
        2,
        "secret is wrong",
        "copy agent.ticket again",
    );
    assert_refused(&sandbox, agent("--name n1"), 2, "another agent is using", "--state");
    assert_refused(&sandbox, agent("--name ../n1"), 2, "not a node name", "letters");
    assert_refused(
        &sandbox,
        sandbox.run(&format!("fetch nothing {TICKET} -o out")),
        2,
        "no recording nothing",
        "fleetprof list",
    );
    assert_refused(
        &sandbox,
        sandbox.run("serve --state state --listen 127.0.0.1:0"),
        2,
        "another fleetprof",
        "--state",
    );
    assert_eq!(sandbox.json(&format!("list {TICKET}")), serde_json::json!([]));
}
