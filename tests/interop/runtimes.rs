//! Names from the perf maps of Node.js, the JVM and CPython.

use support::generated_code::{expect_hint, remove_maps, whole_through};
use support::needs;
use support::results::Tables;
use support::sandbox::Sandbox;

/// Runs `PROGRAM ARGUMENTS`, and then deletes the maps of all the processes sampled.
fn record(sandbox: &Sandbox, command: &str) -> Tables {
    sandbox.script(&format!("rm -rf out; fleetprof record -o out -- {command}"));
    let tables = sandbox.tables("out");
    remove_maps(&tables);
    tables
}

#[test]
fn node_has_its_javascript_functions_or_a_hint() {
    needs::tool("Node.js", "node --version");
    let script = "-e 'function spinInner(n) { let x = 0; for (let i = 0; i < n; i++) x = (x * 31 + i) | 0; return x }
        const startUp = process.cpuUsage(), enough = 5e5 + 7 * (startUp.user + startUp.system);
        function spinOuter() { while (process.cpuUsage().user < enough) spinInner(1e6) } spinOuter()'";
    let sandbox = Sandbox::new();
    let flags = "--perf-basic-prof --interpreted-frames-native-stack --no-turbo-inlining";
    let tables = record(&sandbox, &format!("node {flags} {script}"));
    assert!(whole_through(&tables, &["spinInner", "spinOuter", "node::Start"]) > 0.7);
    assert_eq!(tables.warnings(), [""; 0]);
    expect_hint(&record(&sandbox, &format!("node {script}")), "--perf-basic-prof");
}

#[test]
fn a_jvm_has_its_methods_from_the_map_that_it_writes_at_exit_or_a_hint() {
    needs::tool("a JDK of version 17 or later", "javac --release 17 --version");
    let sandbox = Sandbox::new();
    sandbox.script("javac -d . $SRC/Spin.java");
    let flags = "-XX:+PreserveFramePointer -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit";
    let tables = record(
        &sandbox,
        &format!("java {flags} -XX:CompileCommand=dontinline,Spin::inner -cp . Spin"),
    );
    assert!(whole_through(&tables, &["Spin.inner", "JavaCalls::call_helper"]) > 0.6);
    assert_eq!(tables.warnings(), [""; 0]);
    expect_hint(&record(&sandbox, "java -cp . Spin"), "-XX:+DumpPerfMapAtExit");
}

#[test]
fn python_functions_are_whole_through_their_trampolines_even_in_a_forked_child() {
    needs::tool("CPython 3.12", "$TOOLS/bin/python3.12 -X perf -V");
    let script = "-c 'import os, time
def spin_inner():
    while time.process_time() < 0.5: sum(range(10000))
def spin_outer():
    child = os.fork()
    spin_inner()
    if child: os.wait()
spin_outer()'";
    let tables = record(&Sandbox::new(), &format!("$TOOLS/bin/python3.12 -X perf {script}"));
    let calls = ["py::spin_inner:", "py::spin_outer:", "py::<module>:", "Py_RunMain"];
    assert!(whole_through(&tables, &calls) > 0.85 && whole_through(&tables, &[]) > 0.98);
    assert_eq!(tables.warnings(), [""; 0]);
}
