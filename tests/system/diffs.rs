//! `diff`, between two results and between two selections of one.

use serde_json::Value;

use support::assert_near;
use support::process::assert_line;
use support::sandbox::Sandbox;
use support::synthetic::Fleet;

/// Each node runs exactly these shares.
fn steady(nodes: usize, seconds: i64, stacks: &[(&str, f64)]) -> Fleet {
    let extras = (0..nodes)
        .flat_map(|node| stacks.iter().map(move |it| (node, 0..seconds, it.0.into(), it.1)));
    Fleet { extras: extras.collect(), ..Fleet::running(nodes, seconds, &[]) }
}

/// Before and after, in seconds.
fn figures(diff: &Value, name: &str) -> [f64; 2] {
    let row = diff["rows"].as_array().unwrap().iter().find(|row| row["name"] == name).unwrap();
    ["before", "after"].map(|side| row[side].as_f64().unwrap() / 1e9)
}

#[test]
fn neither_length_nor_nodes_nor_a_programs_name_is_a_change() {
    let sandbox =
        steady(2, 3, &[("main;step;solve", 0.5), ("main;step;save", 0.3), ("main;log", 0.1)])
            .in_sandbox();
    let stacks = [
        ("v2:main;v2:step;v2:solve", 0.2),
        ("v2:main;v2:step;v2:save", 0.6),
        ("v2:main;v2:log", 0.1),
    ];
    Fleet { seed: 2, partial: [(4, 0..2)].into(), ..steady(5, 6, &stacks) }
        .write(&sandbox.path("new"));

    let diff = sandbox.json("diff out new");
    assert_eq!(
        ["solve", "save", "log"].map(|it| figures(&diff, it)),
        [[0.5, 0.2], [0.3, 0.6], [0.1, 0.1]]
    );
    assert_eq!(diff["after"]["covered_ns"], 26_000_000_000i64);
    let lines = sandbox.run("diff out new --width 80").lines_within(80);
    assert_line(&lines, r"solve app 50.0% 20.0% -30.0% -30.0% -30.0%");
    assert_line(&lines, r"log app 10.0% 10.0% ~\+0.0% .*");
    assert_line(&lines, "note: the sides differ in length.*");

    // The changes cancel out in their callers.
    let tree = sandbox.run("diff out new --top-down --width 80").lines_within(80);
    assert_line(&tree, r"[├└] save app 30.0% 60.0% \+30.0% .*");
    assert!(!tree.iter().any(|line| line.contains("log")), "{tree:#?}");

    assert_eq!(figures(&sandbox.json("diff out new --by node"), "cn0004"), [0.0, 0.9]);
    assert_eq!(
        figures(
            &sandbox.json("diff out new --totals --exclude cn0001 --after nodes=cn0000"),
            "solve"
        ),
        [1.5, 1.2]
    );
}

#[test]
fn two_selections_of_one_result_differ_by_time_or_by_node() {
    let mut fleet = steady(3, 6, &[("main;solve", 0.5)]);
    fleet.extras.push((2, 4..6, "main;verify".into(), 0.3));
    let sandbox = fleet.in_sandbox();
    let by_time = sandbox.json("diff out --before time=..4s --after time=4s..");
    assert_eq!([figures(&by_time, "verify"), figures(&by_time, "solve")], [[0.0, 0.1], [0.5, 0.5]]);
    assert_eq!(by_time["rows"][0]["nodes"]["cn0002"], 3e8);
    let by_node = sandbox.json("diff out --time 4s.. --before exclude=cn0002 --after nodes=cn0002");
    assert_eq!(figures(&by_node, "verify"), [0.0, 0.3]);

    sandbox.run("diff out").exits(2).says("there is only one side");
    sandbox.run("diff out --before 3s").exits(2).says("write FILTER=VALUE");
    sandbox.run("diff out --before help=1").exits(2).says("one of these: time, rank");
    sandbox.run("diff out --after rank=x").exits(2).says("write numbers and rising ranges");
    sandbox.run("diff out --after rank=1").exits(2).says("no rank of the side");
    sandbox.run("diff out --time ..1s --after time=2s..").exits(2).says("covered any time");
    sandbox.run("diff out absent").exits(2).says("absent");
}

#[test]
fn two_real_runs_differ_by_the_work_that_was_added() {
    let sandbox = Sandbox::new();
    sandbox.build("split", &[]);
    sandbox.script(
        "fleetprof record -q -o short -- ./split 1; fleetprof record -q -o long -- ./split 2",
    );
    let total = &sandbox.json("diff short long --totals")["total"];
    assert_near(total["after"].as_f64().unwrap() / total["before"].as_f64().unwrap(), 2.0, 0.2);
    assert!(total["change"].as_f64() > total["noise"].as_f64());
}
