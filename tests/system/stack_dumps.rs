//! `stacks` on single processes and on stand-in ranks. `tests/cluster/hangs.rs` has real jobs.

use fleetprof_results::ResultFolder;
use fleetprof_results::tables::ThreadRow;
use rustix::process::Signal;
use support::fleet::{TICKET, detach, fleet};
use support::hangs::{expect_line, suspects, wait_for_status};
use support::process::Running;
use support::sandbox::Sandbox;
use support::wait_until;

fn start(sandbox: &Sandbox, case: &str) -> Running {
    if !sandbox.has("stuck") {
        sandbox.build("stuck", &["-g", "-lm"]);
    }
    let target = sandbox.shell(&format!("exec ./stuck {case}"));
    wait_until("the target", || target.stdout().contains("ready"));
    target
}

fn threads_in(sandbox: &Sandbox, result: &str) -> Vec<ThreadRow> {
    ResultFolder::open(&sandbox.path(result)).unwrap().rows().unwrap()
}

#[test]
fn a_deadlock_names_each_thread_of_the_cycle_and_is_saved_as_an_ordinary_result() {
    let sandbox = Sandbox::new();
    let target = start(&sandbox, "cycle");
    let report = wait_for_status(&sandbox, target.pid(), "stuck");
    expect_line(&report["groups"][0], "stuck.c", "cycle");
    let text = sandbox.run(&format!("stacks --pid {} -o out", target.pid())).exits(0).stdout;
    let threads = threads_in(&sandbox, "out");
    let locked = threads.iter().filter(|row| row.system_call.as_deref() == Some("mutex"));
    let edges = Vec::from_iter(locked.map(|row| (row.tid, row.awaited_tid.unwrap())));
    assert_eq!((threads.len(), edges.len()), (5, 3));
    for (index, (tid, holder)) in edges.iter().enumerate() {
        assert_eq!(*holder, edges[(index + 1) % 3].0);
        let step = format!(
            "thread {tid} (worker) waits in take_two (stuck.c:31) for a mutex that thread {holder} (worker) holds"
        );
        assert!(text.starts_with("Stuck. ") && text.contains(&step), "{text}");
    }
    assert!(
        !text.contains("beat") && sandbox.run("stacks out --full").exits(0).stdout.contains("beat")
    );
    assert_eq!(sandbox.run("stacks out").exits(0).stdout, text);
    assert!(sandbox.tables("out").seconds("off-cpu", "take_two") > 2.0);
    assert!(sandbox.run("export out --to folded").exits(0).stdout.contains("take_two"));
    sandbox.run("view out -o page.html").exits(0);
    assert!(sandbox.run("report out").exits(0).stdout.contains("take_two"));
}

#[test]
fn a_wait_for_a_mutex_leads_to_what_its_holder_is_blocked_on() {
    let sandbox = Sandbox::new();
    let target = start(&sandbox, "holder");
    let group = &wait_for_status(&sandbox, target.pid(), "stuck")["groups"][0];
    expect_line(group, "stuck.c", "holder");
    assert_eq!(group["blocked_on"], sandbox.path("input").to_str().unwrap());
}

#[test]
fn workers_without_ranks_are_members_of_their_own() {
    let sandbox = Sandbox::new();
    let [hung, napping] = ["spawn", "spawn-nap"].map(|case| start(&sandbox, case));
    let report = wait_for_status(&sandbox, hung.pid(), "stuck");
    let [suspect, others] = [0, 1].map(|index| &report["groups"][index]);
    expect_line(suspect, "stuck.c", "worker");
    assert!(suspects(&report)[0].ends_with(&format!(":{}", suspect["pid"])), "{report}");
    assert!(
        others["call"] == "MPI_Barrier" && others["members"].as_array().unwrap().len() == 2,
        "{report}"
    );
    wait_for_status(&sandbox, napping.pid(), "inconclusive");
}

#[test]
fn a_tool_that_reads_the_programs_output_does_not_speak_for_it() {
    let sandbox = Sandbox::new();
    sandbox.build("stuck", &["-g", "-lm"]);
    let wrapper = sandbox.shell("./stuck pause | tee log");
    wait_until("the target", || wrapper.stdout().contains("ready"));
    expect_line(
        &wait_for_status(&sandbox, wrapper.pid(), "inconclusive")["groups"][0],
        "stuck.c",
        "pause",
    );
}

#[test]
fn uninterruptible_and_stopped_processes_are_stuck() {
    let sandbox = Sandbox::new();
    let [parent, stopped] = ["vfork", "counted"].map(|case| start(&sandbox, case));
    stopped.signal(Signal::STOP);
    for (target, state) in [(&parent, "uninterruptible"), (&stopped, "stopped")] {
        assert_eq!(wait_for_status(&sandbox, target.pid(), "stuck")["groups"][0]["state"], state);
    }
}

#[test]
fn waits_that_may_be_by_design_are_not_stuck_and_are_not_interrupted() {
    let sandbox = Sandbox::new();
    for case in ["server", "slow-child"] {
        let mut target = start(&sandbox, case);
        wait_for_status(&sandbox, target.pid(), "inconclusive");
        assert!(!target.has_exited());
    }
}

#[test]
#[cfg(target_arch = "x86_64")]
fn only_loops_that_cannot_end_are_proven_so_at_each_level_of_optimization() {
    let cases = [
        ("endless", Some("endless")),
        ("endless-calls", Some("endless")),
        ("endless-maths", Some("endless")),
        ("flag", Some("flag")),
        ("alarm", None),
        ("counted", None),
        ("counted-global", None),
        ("counted-in-callee", None),
        ("counted-real", None),
        ("through-pointer", None),
        ("endless-output", None),
        ("once", None),
        ("once-in-callee", None),
        ("copy", Some("sweep")),
    ];
    support::needs::quiet_machine();
    for level in ["-O0", "-O2"] {
        let sandbox = Sandbox::new();
        sandbox.build("stuck", &["-g", "-lm", level]);
        let targets = cases.map(|(case, _)| start(&sandbox, case));
        let pids = targets.each_ref().map(|target| target.pid().to_string()).join(",");
        sandbox.run(&format!("stacks --pid {pids} -o out")).exits(0);
        let threads = threads_in(&sandbox, "out");
        for ((case, expected), target) in cases.iter().zip(&targets) {
            let row = threads.iter().find(|row| row.pid == i64::from(target.pid())).unwrap();
            assert_eq!(row.loop_kind.as_deref(), *expected, "{case} at {level}");
        }
        let [endless, _, _, _, _, counted, ..] = { targets };
        expect_line(
            &wait_for_status(&sandbox, endless.pid(), "stuck")["groups"][0],
            "stuck.c",
            "endless",
        );
        wait_for_status(&sandbox, counted.pid(), "progressing");
    }
}

#[test]
fn a_rank_that_has_ended_is_told_from_one_that_was_not_selected() {
    let sandbox = Sandbox::new();
    sandbox.build("stuck", &["-g", "-lm"]);
    let rank = "OMPI_COMM_WORLD_RANK=$rank OMPI_COMM_WORLD_SIZE=3 OMPI_COMM_WORLD_LOCAL_SIZE=3 ./stuck server";
    let launcher =
        sandbox.shell(&format!("for rank in 0 1 2; do {rank} & echo $! >pid$rank; done; wait"));
    wait_until("the ranks", || {
        launcher.stdout().matches("ready").count() == 3 && sandbox.has("pid2")
    });
    let alone = sandbox.json(&format!("stacks --pid {}", sandbox.read("pid0").trim()));
    assert!(
        suspects(&alone).is_empty() && alone["notes"].to_string().contains("also has ranks 1-2"),
        "{alone}"
    );
    sandbox.script("kill $(cat pid1)");
    let report = sandbox.json(&format!("stacks --pid {}", launcher.pid()));
    assert!(suspects(&report) == ["1"] && report["groups"][0]["state"] == "ended", "{report}");
}

#[test]
fn a_standing_fleet_dumps_a_paused_recording_and_names_the_node_that_does_not_answer() {
    let sandbox = Sandbox::new();
    sandbox.build("stuck", &["-g", "-lm"]);
    let (_server, agents) = fleet(&sandbox, 3);
    sandbox
        .run(&format!("stacks {TICKET} --process absent-program"))
        .exits(125)
        .says("no process named");
    let recording = detach(&sandbox, "--start-paused --kill -- ./stuck cycle");
    sandbox.wait_for_state(&recording, "paused");
    agents[2].signal(Signal::STOP);
    let report = sandbox.json(&format!("stacks {recording}"));
    agents[2].signal(Signal::CONT);
    let groups = report["groups"].as_array().unwrap().iter();
    let groups =
        Vec::from_iter(groups.map(|group| format!("{} {}", group["members"], group["state"])));
    assert_eq!(groups, [r#"["n1","n2"] "deadlocked""#, r#"["n3"] "unreachable""#]);
    sandbox.run(&format!("stop {recording}")).exits(0);
}

#[test]
fn a_recording_says_so_if_it_ends_stuck_and_not_if_its_job_goes_on() {
    let sandbox = Sandbox::new();
    sandbox.build("stuck", &["-g", "-lm"]);
    let record = sandbox.run("record --local-nodes 2 --duration 5s --kill -o out -- ./stuck cycle");
    record.exits(0).says("Stuck. local-[0-1] are deadlocked");
    assert_eq!(sandbox.json("compare out")["status"], "stuck");
    let freed = "sh -c 'mkfifo late; (sleep 3; echo >late) & exec head -c 1 late'";
    let record = sandbox.run(&format!("record -o freed -- {freed}")).exits(0);
    assert!(!record.stderr.contains("Stuck"), "{}", record.stderr);
    let record =
        sandbox.run("record --on-stall 2s --duration 6s --kill -o busy -- ./stuck counted");
    assert!(!record.exits(0).stderr.contains("no progress") && !sandbox.has("busy/stall-1"));
}

#[test]
fn mistakes_say_what_to_give() {
    let sandbox = Sandbox::new();
    for (arguments, message) in [
        ("", "say which job to look at"),
        ("4242", "give --pid 4242 or --slurm-job 4242"),
        ("--pid 4194304", "there is no process 4194304"),
        ("--pid 1 --process sh", "--pid and --process are two targets"),
        ("--ssh --nodes n1", "say which processes"),
        ("--nodes n1 --process sh", "a selection needs a fleet"),
    ] {
        sandbox.run(&format!("stacks {arguments}")).exits(2).says(message);
    }
}
