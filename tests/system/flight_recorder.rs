//! `--keep-last` and `snapshot`.

use support::fleet::{TICKET, detach, fleet, id_of, spool_of};
use support::flight_recorder::{check_last_two_seconds, wait_for_turnover};
use support::process::column;
use support::programs::WAITING;
use support::sandbox::Sandbox;
use support::wait_until;

#[test]
fn two_snapshots_long_after_eviction_have_whole_named_stacks_and_recording_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.build("waiter", &[]);
    sandbox.script("$CC -shared -fPIC $SRC/plugin.c -o plugin.so");
    let _fleet = fleet(&sandbox, 2);
    let recording = detach(&sandbox, "--keep-last 2s -- ./waiter ./plugin.so");
    let turn_over = || wait_for_turnover(&spool_of(&sandbox, "n?"));
    turn_over();
    // Only what the agents hold can name its functions now.
    sandbox.script("rm waiter");
    let raw = format!("du -sb state/recordings/{}/raw | cut -f1", id_of(&recording));
    let shipped = sandbox.script(&raw).stdout;
    turn_over();
    assert_eq!(sandbox.script(&raw).stdout, shipped);

    sandbox.run(&format!("snapshot {recording} -o first")).exits(0);
    let first = sandbox.tables("first");
    check_last_two_seconds(&first);
    assert_eq!(first.ranks_in(&WAITING), ["- n1", "- n2"]);

    sandbox.touch("load");
    wait_until("the plugin", || sandbox.has("loaded-n1") && sandbox.has("loaded-n2"));
    turn_over();
    sandbox.run(&format!("snapshot {recording} -o second")).exits(0);
    let second = sandbox.tables("second");
    check_last_two_seconds(&second);
    assert_eq!(second.ranks_in(&["spin_in_plugin", "main"]), ["- n1", "- n2"]);
    assert!(second.within("spin_waiting").is_empty());
    assert!(second.recording.start_ns > first.recording.end_ns);

    let parents = column(&sandbox.json(&format!("list {TICKET}")), "snapshot_of");
    assert_eq!(parents.iter().filter(|it| *it == id_of(&recording)).count(), 2);
    sandbox.wait_for_state(&recording, "running");
    sandbox.script(&format!("fleetprof stop {recording}; fleetprof fetch {recording} -o last"));
    check_last_two_seconds(&sandbox.tables("last"));
    sandbox.run(&format!("snapshot {recording} -o late")).exits(2).says("has ended");
    assert!(!sandbox.has("late"));
}

#[test]
fn a_node_that_is_away_is_missing_from_a_snapshot_and_the_others_are_whole() {
    let sandbox = Sandbox::new();
    sandbox.build("waiter", &[]);
    let (_server, mut agents) = fleet(&sandbox, 2);
    let recording = detach(&sandbox, "--keep-last 2s -- ./waiter");
    wait_for_turnover(&spool_of(&sandbox, "n1"));
    drop(agents.pop());
    sandbox.run(&format!("snapshot {recording} -o out")).exits(0).says("n2");
    let tables = sandbox.tables("out");
    assert_eq!(tables.node_statuses(), ["complete", "missing"]);
    assert_eq!(tables.ranks_in(&WAITING), ["- n1"]);
}

#[test]
fn a_snapshot_needs_a_ring() {
    let sandbox = Sandbox::new();
    sandbox.build("waiter", &[]);
    sandbox.run("snapshot").exits(2);
    let _record = sandbox.start("record -o out -- ./waiter");
    sandbox.wait_for_state("out", "running");
    sandbox.run("snapshot -o copy").exits(2).says("--keep-last 30s");
    assert!(!sandbox.has("copy"));
}
