//! What ends up in the tables.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::process::{Running, column};
use crate::support::sandbox::{FLEETPROF, Sandbox};
use crate::support::{is_at_usual_level, machine_has, tools};

fn has_duckdb() -> bool {
    machine_has("DuckDB for Python", "$TOOLS/venv/bin/python3 -c 'import duckdb'")
}

/// The rows of a query, by DuckDB alone.
fn duckdb(sandbox: &Sandbox, query: &str) -> Vec<Vec<Value>> {
    let script = "import duckdb, json, sys; print(json.dumps(duckdb.sql(sys.argv[1]).fetchall()))";
    let mut python = Command::new(tools().join("venv/bin/python3"));
    python.args(["-c", script, query]).current_dir(sandbox.path(""));
    serde_json::from_value(Running::start(&mut python).finish().json()).unwrap()
}

#[test]
fn duckdb_sees_the_60_30_10_split_on_each_of_four_nodes_with_stacks_to_main() {
    if !has_duckdb() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.build("split", &[]);
    sandbox.run("record --local-nodes 4 -o out -- ./split 1.5").exits(0);

    let rows = duckdb(
        &sandbox,
        "select node, function, sum(weight) / 1e9 as seconds
         from 'out/samples/*.parquet' where event = 'cpu-clock' group by all order by seconds desc",
    );
    for node in ["local-0", "local-1", "local-2", "local-3"] {
        let of_node = || rows.iter().filter(|row| row[0] == node);
        let total: f64 = of_node().map(|row| row[2].as_f64().unwrap()).sum();
        assert!((1.2..3.0).contains(&total), "{node} used 1.5 s, but shows {total}");
        for (function, percent) in [("spin_60", 60.0), ("spin_30", 30.0), ("spin_10", 10.0)] {
            let share = 100.0
                * of_node().find(|row| row[1] == function).unwrap()[2].as_f64().unwrap()
                / total;
            assert!((share - percent).abs() <= 3.0, "{node} has {share}% in {function}");
        }
    }
    let paths = duckdb(
        &sandbox,
        "select distinct status, functions[:list_position(functions, 'main')] as path
         from 'out/samples/*.parquet' join 'out/stacks/*.parquet' using (recording, stack_id)
         where function like 'spin_%' order by path",
    );
    let expected = json!([
        ["complete", ["spin_10", "inner", "outer", "main"]],
        ["complete", ["spin_30", "outer", "main"]],
        ["complete", ["spin_60", "main"]],
    ]);
    assert_eq!(json!(paths), expected);
}

#[test]
fn duckdb_finds_every_promised_column_even_in_an_empty_result() {
    if !has_duckdb() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.run("record --start-paused -o out -- true").exits(0).says("No samples");
    // Each column is BIGINT unless marked: s for text, b for boolean, or its type in full.
    let promised = [
        ("recordings", "schedule:s start_ns end_ns state:s covered_node_ns"),
        (
            "samples",
            "node:s time_ns pid tid cpu process:s thread:s rank container:s pod:s event:s weight stack_id function:s module:s",
        ),
        ("stacks", "stack_id functions:VARCHAR[] frame_ids:BIGINT[] status:s"),
        ("frames", "frame_id function:s module:s build_id:s file_offset file:s line inlined:b"),
        (
            "nodes",
            "node:s status:s reason:s host:s labels:MAP(VARCHAR,VARCHAR) cpu_model:s kernel:s clock_offset_ns clock_error_ns",
        ),
        ("nodes", "samples lost_samples wire_bytes agent_cpu_ns exit_code"),
        ("windows", "node:s rank start_ns end_ns gated:b"),
        ("counters", "node:s rank event:s start_ns end_ns value enabled_ns running_ns"),
        ("calls", "node:s rank function:s module:s start_ns end_ns calls"),
        ("regions", "node:s pid tid kind:s name:s start_ns end_ns"),
    ];
    for (table, columns) in promised {
        assert_eq!(fs::read_dir(sandbox.path("out").join(table)).unwrap().count(), 1);
        let query = format!(
            "select column_name, replace(column_type, ' ', '') from (describe from 'out/{table}/*.parquet')"
        );
        let found = duckdb(&sandbox, &query);
        for column in columns.split(' ').chain(["recording:s"]) {
            let (name, kind) = match column.split_once(':') {
                None => (column, "BIGINT"),
                Some((name, "s")) => (name, "VARCHAR"),
                Some((name, "b")) => (name, "BOOLEAN"),
                Some(in_full) => in_full,
            };
            assert!(
                found.contains(&vec![json!(name), json!(kind)]),
                "{table} lacks {name} {kind}: {found:?}"
            );
        }
    }
}

#[test]
fn threads_orphans_and_execs_are_followed_and_named() {
    let sandbox = Sandbox::new();
    // Both load at the same address, so stale mappings would give wrong names.
    sandbox.build("family", &["-no-pie"]);
    sandbox.build("split", &["-no-pie"]);
    sandbox.run("record -o out -- ./family ./split 0.4").exits(0);
    let tables = sandbox.tables("out");
    let owners = [
        ("spin_thread", "family", "worker \u{fffd}"),
        ("spin_orphan", "family", "family"),
        ("spin_60", "split", "split"),
    ];
    let [thread, orphan, after_exec] = owners.map(|(function, process, thread)| {
        let samples = tables.under(function);
        assert!(samples.len() > 120, "{function} has {} samples", samples.len());
        for sample in &samples {
            assert_eq!(
                (sample.process.as_deref(), sample.thread.as_deref()),
                (Some(process), Some(thread))
            );
        }
        assert!(
            samples
                .iter()
                .filter(|sample| &*sample.function == function)
                .all(|sample| tables.status(sample) == "complete")
        );
        (samples[0].pid, samples[0].tid)
    });
    assert!(thread.0 == after_exec.0 && thread.1 != thread.0 && orphan.0 != thread.0);
    assert!(
        tables.frames.values().all(|frame| &*frame.module != "fleetprof"),
        "the agent's own code was sampled"
    );
}

#[test]
fn deep_vdso_kernel_and_stripped_code_is_kept_and_labelled() {
    let sandbox = Sandbox::new();
    sandbox.build("awkward", &[]);
    sandbox.build("plugin", &["-shared", "-fPIC", "-s"]);
    sandbox
        .run("record -o out -- ./awkward ./plugin")
        .exits(0)
        .says("deeper than the part copied")
        .says("without symbols, shown as MODULE+0xOFFSET, in plugin (");
    let tables = sandbox.tables("out");

    let deep: Vec<_> =
        tables.samples.iter().filter(|sample| &*sample.function == "spin_deep").collect();
    assert!(deep.len() > 120 && tables.nodes[0].truncated_samples >= deep.len() as i64);
    for sample in deep {
        assert_eq!(
            (tables.callers(sample), tables.status(sample)),
            (vec!["spin_deep", "hold_big_frame"], "truncated")
        );
    }
    let whole_in = |caller, module| {
        let is_wanted =
            |sample: &&_| tables.status(sample) == "complete" && &*sample.module == module;
        tables.under(caller).into_iter().filter(is_wanted).collect::<Vec<_>>()
    };
    assert!(whole_in("read_clock", "[vdso]").len() > 20);
    assert_eq!(
        whole_in("read_random", "[kernel]").len() > 120,
        tables.nodes[0].kernel_visible.unwrap()
    );

    let hidden = whole_in("call_hidden", "plugin");
    assert!(
        hidden.len() > 120 && hidden[0].function.starts_with("plugin+0x"),
        "{:?}",
        hidden.first()
    );
    assert!(
        hidden.iter().filter(|sample| sample.function == hidden[0].function).count()
            > hidden.len() * 9 / 10
    );
    assert!(tables.under("spin_in_plugin").is_empty(), "a neighbour's name was borrowed");
}

#[test]
fn cpp_names_are_demangled() {
    if machine_has("a C++ compiler", "c++ --version") {
        assert_eq!(hottest_function("c++", "mangled.cpp", &["-O2"]), "solver::Grid<double>::relax");
    }
}

#[test]
fn rust_names_are_demangled() {
    for flags in [&["-O"][..], &["-O", "-Csymbol-mangling-version=v0"]] {
        assert_eq!(hottest_function("rustc", "mangled.rs", flags), "mangled::solver::relax");
    }
}

fn hottest_function(compiler: &str, source: &str, flags: &[&str]) -> String {
    let sandbox = Sandbox::new();
    sandbox.compile(compiler, source, flags);
    sandbox.run("record -- ./mangled").exits(0);
    column(&sandbox.json("report")["functions"], "function").remove(0)
}

#[test]
fn the_distributions_xz_has_whole_stacks_on_four_nodes() {
    if !machine_has("xz", "xz --version") {
        return;
    }
    let sandbox = Sandbox::new();
    let script = "seq 200000 > numbers && fleetprof record --local-nodes 4 -o out -- xz -T1 -c numbers > packed";
    sandbox.shell(script).finish().exits(0);
    let tables = sandbox.tables("out");
    for node in &tables.nodes {
        let in_library =
            tables.under("lzma_code").iter().filter(|sample| sample.node == node.node).count()
                as i64;
        let not_whole = node.truncated_samples + node.broken_samples;
        assert!(
            node.samples > 50
                && in_library > node.samples * 8 / 10
                && not_whole <= node.samples / 20,
            "{node:?}"
        );
    }
}

#[test]
fn it_works_without_root_or_locked_memory_and_says_that_kernel_time_is_hidden() {
    if !is_at_usual_level() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.build("split", &[]);
    fs::copy(FLEETPROF, sandbox.path("fleetprof")).unwrap();
    let mut command = sandbox.command("sh");
    if rustix::process::geteuid().is_root() {
        const NOBODY: u32 = 65_534;
        sandbox.hand_over(NOBODY);
        // Other tests cannot draw on this user's allowance of locked memory, so it alone must do.
        command.uid(NOBODY).gid(NOBODY).env("MEMLOCK", "0");
    }
    command.args(["-c", "ulimit -l ${MEMLOCK:-$(ulimit -l)}; ./fleetprof record --local-nodes 2 -o out -- ./split 0.5"]);
    Running::start(&mut command)
        .finish()
        .exits(0)
        .says("local-0, local-1: kernel time is not included");
    let tables = sandbox.tables("out");
    for node in &tables.nodes {
        assert_eq!((node.kernel_visible, &*node.status), (Some(false), "complete"));
        assert!(node.samples + node.lost_samples > 400, "{node:?}");
        assert!(
            tables
                .under("spin_60")
                .iter()
                .any(|sample| sample.node == node.node && tables.callers(sample).contains(&"main"))
        );
    }
}

#[test]
fn the_report_agrees_with_the_tables_in_every_format_and_keeps_names_as_text() {
    let sandbox = Sandbox::new();
    sandbox.build("split", &[]);
    let hostile = "a,\"b\x1b[2J";
    fs::rename(sandbox.path("split"), sandbox.path(hostile)).unwrap();
    sandbox.run("record -q -- true").exits(0);
    let mut record = sandbox.fleetprof("record -q --local-nodes 2 --frequency 499 --");
    assert_eq!(
        Running::start(record.args([&format!("./{hostile}"), "0.4"])).finish().exits(0).stderr,
        ""
    );

    let tables = sandbox.tables("fleetprof-002");
    let hot =
        tables.samples_of("local-1").filter(|sample| &*sample.function == "spin_60").count() as i64;
    let hot_ns = hot * (1_000_000_000 / 499);
    let top = &sandbox.json("report")["functions"][0];
    assert_eq!((&top["function"], &top["module"]), (&json!("spin_60"), &json!(hostile)));
    assert_eq!(
        (&top["nodes"]["local-1"]["samples"], &top["nodes"]["local-1"]["cpu_ns"]),
        (&json!(hot), &json!(hot_ns))
    );

    let csv = sandbox.run("report --format csv --top 1").exits(0).stdout;
    assert!(
        csv.lines()
            .nth(2)
            .unwrap()
            .starts_with(&format!("local-1,spin_60,\"a,\"\"b\x1b[2J\",{hot},{hot_ns},0.")),
        "{csv}"
    );
    let table = sandbox.run("report fleetprof-002").exits(0).stdout;
    let heading: Vec<_> = table.lines().nth(2).unwrap().split_whitespace().collect();
    assert_eq!(heading, ["function", "module", "fleet", "local-0", "local-1"]);
    assert!(
        table.contains(&format!("{:.2}s", hot_ns as f64 / 1e9)) && table.contains("clock bound"),
        "{table}"
    );
    assert!(!table.contains('\x1b'));
}
