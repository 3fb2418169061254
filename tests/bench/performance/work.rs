//! The programs that are profiled, and what the two profilers made of them.

use fleetprof_results::ResultFolder;
use fleetprof_results::tables::NodeRow;

use crate::support::process::Running;
use crate::support::real_programs::PYTHON;
use crate::support::sandbox::{AS_NOBODY, NOBODY, Sandbox};

/// With our default rate and size of stack copy.
pub const PERF_RECORD: &str =
    "perf record -q -N -o perf.data -e cpu-clock -F 999 --call-graph dwarf,16384";

pub const BRANCHES: (&str, &str) = ("4,096 stacks", "./branches");

/// Each has a name, and a command that keeps one CPU busy for a while.
pub const PROGRAMS: [(&str, &str); 2] = [BRANCHES, (PYTHON.name, PYTHON.command)];

pub fn sandbox() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.build("branches", &[]);
    sandbox.build("cpu_time", &[]);
    sandbox
}

/// Runs the command again and again, as an ordinary user.
pub fn keep_running(sandbox: &Sandbox, command: &str) -> Running {
    std::os::unix::fs::chown(sandbox.path(""), Some(NOBODY), Some(NOBODY)).unwrap();
    let again = format!("until [ -e done ]; do {command}; done");
    sandbox.shell(&format!("exec {AS_NOBODY} sh -c {}", shlex::try_quote(&again).unwrap()))
}

/// With its children, which neither profiler would find by itself as quickly.
pub fn pids(sandbox: &Sandbox, running: &[Running]) -> String {
    let parents = Vec::from_iter(running.iter().map(|it| it.pid().to_string())).join(",");
    sandbox
        .script(&format!("sleep 0.2; echo {parents},$(pgrep -d, -P {parents})"))
        .stdout
        .trim()
        .into()
}

/// No figure counts that was reached by doing without samples.
pub fn whole_nodes(sandbox: &Sandbox, result: &str) -> Vec<NodeRow> {
    let nodes = ResultFolder::open(&sandbox.path(result)).unwrap().rows::<NodeRow>().unwrap();
    for node in &nodes {
        assert!(&*node.status == "complete" && node.thinned_samples == 0, "{node:?}");
    }
    nodes
}

pub fn total(nodes: &[NodeRow], field: fn(&NodeRow) -> i64) -> f64 {
    nodes.iter().map(field).sum::<i64>() as f64
}
