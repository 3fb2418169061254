//! Running the programs of `tests/programs`.

use crate::process::column;
use crate::results::Tables;
use crate::sandbox::Sandbox;

pub fn hottest_function(compiler: &str, source: &str, flags: &[&str]) -> String {
    let sandbox = Sandbox::new();
    sandbox.compile(compiler, source, flags);
    sandbox.run("record -- ./mangled").exits(0);
    column(&sandbox.json("report")["functions"], "function").remove(0)
}

/// Builds `stacks.c`, and returns the result and the summary.
pub fn record_stacks(compiler: &str, options: &str, cases: &str) -> (Tables, String) {
    let sandbox = Sandbox::new();
    let script = format!(
        "{compiler} $SRC/stacks.c -o stacks; fleetprof record -o out {options} -- ./stacks {cases}"
    );
    let summary = sandbox.script(&script).stderr;
    (sandbox.tables("out"), summary)
}

#[track_caller]
pub fn expect_interrupted(tables: &Tables, status: &str, callers: &[&str]) {
    for sample in tables.expect(&["spin_handler", "handler"], status) {
        let calls = tables.calls(sample);
        assert!(calls[3..].starts_with(callers), "{calls:?}");
    }
}

pub const SHORT_LIVES: &str = "sh -c 'for turn in $(seq 1500); do /bin/true; done'";

pub const WAITING: [&str; 2] = ["spin_waiting", "main"];
