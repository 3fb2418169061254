//! Checks on the JSON of `fleetprof stacks`.

use serde_json::Value;

use crate::paths::project;
use crate::sandbox::Sandbox;

/// A program needs a moment to get to where it stays.
const ATTEMPTS: usize = 3;

pub fn suspects(report: &Value) -> Vec<&str> {
    report["suspects"].as_array().unwrap().iter().map(|member| member.as_str().unwrap()).collect()
}

/// Checks that a group is at the line of a test program that ends with the comment `mark`.
#[track_caller]
pub fn expect_line(group: &Value, source: &str, mark: &str) {
    let text = std::fs::read_to_string(project().join("tests/programs").join(source)).unwrap();
    let is_marked = |line: &str| {
        [format!("// {mark}"), format!("# {mark}")].iter().any(|end| line.ends_with(end))
    };
    let line = text.lines().position(is_marked).unwrap() + 1;
    let file = group["file"].as_str().unwrap_or_default();
    assert!(file.ends_with(source) && group["line"] == line, "not at {source}:{line}: {group}");
}

#[track_caller]
pub fn wait_for_status(sandbox: &Sandbox, pid: u32, status: &str) -> Value {
    let mut report = Value::Null;
    for _ in 0..ATTEMPTS {
        report = sandbox.json(&format!("stacks --pid {pid}"));
        if report["status"] == status {
            return report;
        }
    }
    panic!("it is not {status}: {report}");
}
