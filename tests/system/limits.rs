//! The CPU time that the kernel counts, beside what sampling saw.

use support::programs::SHORT_LIVES;
use support::sandbox::Sandbox;

#[test]
fn short_lives_are_missed_aloud_by_events_on_threads() {
    let sandbox = Sandbox::new();
    sandbox.build("named", &[]);
    let said =
        sandbox.run(&format!("record -q --frequency 99 -o missed -- {SHORT_LIVES}")).exits(0);
    said.says("much of the counted CPU time went unsampled").says("use --cgroup");
    let node = &sandbox.tables("missed").nodes[0];
    assert!(
        node.sampled_cpu_ns < node.counted_cpu_ns.unwrap() / 2 && node.exited_threads > 1500,
        "{node:?}"
    );

    assert!(!sandbox.run("record -o long -- ./named 0.5").exits(0).stderr.contains("--cgroup"));
    let node = &sandbox.tables("long").nodes[0];
    assert!((490..700).contains(&(node.counted_cpu_ns.unwrap() / 1_000_000)), "{node:?}");
}

#[test]
fn counted_time_keeps_to_the_windows() {
    let sandbox = Sandbox::new();
    sandbox.build("named", &[]);
    sandbox
        .run("record --window 0.5s..1s --window 2s..2.5s --kill -o out -- ./named done")
        .exits(0);
    let node = &sandbox.tables("out").nodes[0];
    let counted = node.counted_cpu_ns.unwrap();
    assert!(
        counted <= 1_010_000_000
            && (0.6..1.5).contains(&(node.sampled_cpu_ns as f64 / counted as f64)),
        "{node:?}"
    );
}
