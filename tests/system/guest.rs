//! What observes or changes a whole machine, in an emulated one.

use std::time::Duration;

use crate::support::machine_has;
use crate::support::sandbox::{FLEETPROF, Sandbox};

#[test]
fn system_wide_names_what_ran_before_it_and_survives_hotplug_on_debians_kernel() {
    if !machine_has(
        "QEMU and a guest kernel",
        "test -e $TOOLS/guest/kernel && busybox true && cpio --version",
    ) {
        return;
    }
    let sandbox = Sandbox::new();
    let script = format!(
        "set -e; mkdir job; cp $SRC/../guest/whole-machine job/job; strip -o job/fleetprof '{FLEETPROF}'
        for name in early late; do $CC -DNAME=spin_$name $SRC/named.c -o job/$name; done
        $SRC/../guest/run job"
    );
    let mut guest = sandbox.shell(&script);
    // The script has a time limit of its own.
    while !guest.has_exited() {
        std::thread::sleep(Duration::from_millis(100));
    }
    guest.finish().exits(0);

    let tables = sandbox.tables("job/out/wide");
    assert!(
        tables
            .expect(&["spin_early", "outer", "main"], "complete")
            .iter()
            .all(|sample| sample.cpu == 0)
    );
    assert!(
        tables
            .expect(&["spin_late", "outer", "main"], "complete")
            .iter()
            .all(|sample| sample.cpu == 1)
    );
    assert!(tables.samples.iter().all(|sample| sample.pid != 0), "the idle task was sampled");
    assert!(tables.samples.iter().any(|sample| sample.process.as_deref() == Some("fleetprof")));
    assert!(!tables.under("do_syscall_64").is_empty() && tables.nodes[0].counted_cpu_ns.is_none());
    assert!(sandbox.read("job/out/wide.txt").contains("CPU 1 came online during the recording"));

    assert!(sandbox.read("job/out/denied.txt").contains("kernel.perf_event_paranoid is 3"));
    let tables = sandbox.tables("job/out/hidden");
    assert!(
        tables.within("[kernel]").len() > tables.samples.len() / 2 && !tables.samples.is_empty()
    );
    assert!(tables.warnings().iter().any(|warning| warning.contains("kernel.kptr_restrict")));
}
