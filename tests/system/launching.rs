//! The launched command: what it sees, how it ends, and what `record` then exits with.

use rustix::process::Signal;

use crate::support::process::is_alive;
use crate::support::sandbox::Sandbox;
use crate::support::wait_until;

#[test]
fn the_exit_status_is_the_commands_and_the_profile_is_kept() {
    let sandbox = Sandbox::new();
    sandbox.build("split", &["-Wl,--dynamic-linker=/no/such/loader"]);
    let cases = [
        ("true", 0),
        ("sh -c 'exit 7'", 7),
        ("sh -c 'kill -SEGV $$'", 139),
        ("./split", 127),
        ("sh -c 'exit 125'", 125),
    ];
    for (command, status) in cases {
        sandbox.run(&format!("record -o out{status} -- {command}")).exits(status);
        assert_eq!(sandbox.tables(&format!("out{status}")).nodes[0].exit_code, Some(status.into()));
    }
}

#[test]
fn no_status_is_lost_among_two_hundred_commands_that_exit_at_once() {
    let sandbox = Sandbox::new();
    for run in 0..20 {
        sandbox.run(&format!("record -q --local-nodes 10 -o out{run} -- /bin/true")).exits(0);
        let nodes = sandbox.tables(&format!("out{run}")).nodes;
        assert_eq!(Vec::from_iter(nodes.iter().map(|node| node.exit_code)), [Some(0); 10]);
    }
}

#[test]
fn the_first_failure_in_time_wins() {
    let sandbox = Sandbox::new();
    let script = "case $FLEETPROF_NODE in local-0) sleep 1; exit 3;; local-2) exit 5;; esac";
    sandbox.run(&format!("record --local-nodes 3 -o out -- sh -c '{script}'")).exits(5);
    let codes: Vec<_> = sandbox.tables("out").nodes.iter().map(|node| node.exit_code).collect();
    assert_eq!(codes, [Some(3), Some(0), Some(5)]);
}

#[test]
fn the_shortest_commands_and_recordings_still_run_once() {
    let sandbox = Sandbox::new();
    for options in ["", "--duration 1us"].repeat(8) {
        assert_eq!(
            sandbox.run(&format!("record -q {options} -- echo ran")).exits(0).stdout,
            "ran\n"
        );
    }
}

#[test]
fn the_command_gets_what_it_would_have_got_from_the_shell() {
    let sandbox = Sandbox::new();
    let script = r#"
        cat > probe <<'END'
printf '[%s]' "$@"; cat; cat <&7; ulimit -Sn; pwd; ls /proc/$$/fd; exec grep -E '^Sig(Blk|Ign)' /proc/self/status
END
        echo extra > seventh; ulimit -Sn 777; trap '' HUP
        set -- 'a b' '$(x)' '' "$(printf '\377')" --kill
        # Tests in the background inherit an ignored SIGINT, and `record` always listens for it.
        echo input | env --default-signal=INT sh probe "$@" 7< seventh > plain
        echo input | env --default-signal=INT fleetprof record -- sh probe "$@" 7< seventh > profiled
        diff -a plain profiled && grep -aq 777 profiled"#;
    sandbox.shell(script).finish().exits(0);

    let run = sandbox
        .run("record --local-nodes 3 -- sh -c 'echo $FLEETPROF_NODE_INDEX $FLEETPROF_NODE'")
        .exits(0);
    let mut lines: Vec<_> = run.stdout.lines().collect();
    lines.sort_unstable();
    assert_eq!(lines, ["0 local-0", "1 local-1", "2 local-2"]);
}

#[test]
fn a_command_that_outlives_the_recording_is_waited_for_and_its_status_is_stored() {
    let sandbox = Sandbox::new();
    sandbox.build("waiter", &[]);
    let mut record = sandbox.start("record --duration 300ms -o out -- sh -c './waiter; exit 9'");
    wait_until("the result", || record.stderr().contains("Waiting for the command"));
    let early = sandbox.tables("out");
    assert!(early.nodes[0].exit_code.is_none() && !record.has_exited());
    sandbox.touch("done");
    record.finish().exits(9);
    let late = sandbox.tables("out");
    assert_eq!((late.nodes[0].exit_code, late.samples), (Some(9), early.samples));
}

#[test]
fn kill_ends_a_stubborn_command_with_all_its_children() {
    let sandbox = Sandbox::new();
    let script =
        r#"trap "" TERM; (setsid sleep 100 & echo $! > orphan); sleep 100 & echo $! > child; wait"#;
    let mut record = sandbox.start(&format!("record --kill -o out -- sh -c '{script}'"));
    wait_until("the children", || sandbox.has("child"));
    sandbox.run("stop").exits(0);
    record.finish().exits(0);
    wait_until("the children to die", || {
        !is_alive(&sandbox.read("orphan")) && !is_alive(&sandbox.read("child"))
    });
    assert_eq!(sandbox.tables("out").nodes[0].exit_code, Some(0));
}

#[test]
fn ctrl_c_finishes_the_result() {
    let sandbox = Sandbox::new();
    sandbox.build("waiter", &[]);
    let mut record = sandbox.start("record --local-nodes 2 -o out -- ./waiter");
    sandbox.wait_for_samples("out");
    record.signal_group(Signal::INT);
    record.finish().exits(130).says("spin_waiting");
    assert_eq!(sandbox.tables("out").node_statuses(), ["complete", "complete"]);

    let mut scheduled = sandbox.start("record --start-in 1h -o never -- touch ran");
    sandbox.wait_for_state("never", "scheduled");
    scheduled.signal_group(Signal::INT);
    scheduled.finish().exits(130);
    assert!(!sandbox.has("ran") && !sandbox.has("never"));
}

#[test]
fn sigterm_finishes_the_result_and_only_a_second_one_ends_the_command() {
    let sandbox = Sandbox::new();
    let mut record = sandbox.start("record -o out -- sh -c 'echo $$ > command; exec sleep 100'");
    wait_until("the command", || sandbox.has("command"));
    sandbox.wait_for_state("out", "running");
    record.signal(Signal::TERM);
    wait_until("the result", || record.stderr().contains("Waiting for the command"));
    assert!(
        sandbox.tables("out").node_statuses() == ["complete"] && is_alive(&sandbox.read("command"))
    );
    record.signal(Signal::TERM);
    record.finish().exits(143);
    assert!(!is_alive(&sandbox.read("command")));
}

#[test]
fn kill_spares_a_stranger_that_has_the_pid_of_a_child_whose_exit_went_unseen() {
    if !crate::support::is_root() {
        return;
    }
    let sandbox = Sandbox::new();
    // The command's child is pid 5000, and then so is a `sleep` that it has nothing to do with.
    let take = "until echo 4999 > /proc/sys/kernel/ns_last_pid && sh -c '[ $$ = 5000 ] && echo $$ > $0 && exec $1'";
    let script = format!("{take} first true; do :; done; sleep 100");
    std::fs::write(sandbox.path("command"), script).unwrap();
    let script = format!(
        "fleetprof record --no-follow-children --kill -o out -- sh command & record=$!
        until [ -s first ] && [ ! -d /proc/5000 ]; do sleep 0.1; done; sleep 0.1
        ({take} second 'sleep 100'; do :; done) &
        until [ -s second ]; do sleep 0.1; done
        fleetprof stop out; wait $record; grep -qx sleep /proc/5000/comm"
    );
    std::fs::write(sandbox.path("inside"), script).unwrap();
    sandbox.script("unshare --pid --fork --mount-proc sh -e inside");
}
