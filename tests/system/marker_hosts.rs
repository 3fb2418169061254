//! The ITT library does its host no harm, and the host cannot harm the agent.

use rustix::process::Signal;

use crate::support::arm::ArmGuest;
use crate::support::fleet::{detach, fleet};
use crate::support::itt::{flags_for, marked};
use crate::support::process::is_alive;
use crate::support::sandbox::Sandbox;
use crate::support::{is_root, machine_has, wait_until};

const GATED: &str = "a=0.05 resume frame b=0.1 /frame pause c=0.05";

#[test]
fn what_came_before_a_crash_is_kept() {
    let sandbox = marked();
    let steps = "resume frame /frame frame a=0.1 pause b=0.05 crash";
    sandbox.run(&format!("record --start-paused -o out -- ./marked {steps}")).exits(137);
    let tables = sandbox.tables("out");
    assert_eq!((&*tables.spinners(), tables.region_count("test")), ("a", 1));
    let [_, unended] = &tables.regions[..] else { panic!("{:?}", tables.regions) };
    assert_eq!(unended.counted, Some(false));
    assert!(tables.within("spin_a").iter().all(|it| it.frame_region_id == unended.region_id));
}

#[test]
fn a_host_may_close_every_descriptor_and_be_in_other_namespaces() {
    let sandbox = marked();
    let mut commands = vec![format!("./marked pause close {GATED}")];
    if is_root() {
        let wrappers = ["--time --monotonic 86400", "--time --monotonic -5", "--pid --mount-proc"];
        commands.extend(wrappers.map(|it| format!("unshare --fork {it} ./marked {GATED}")));
        commands.push(format!("unshare --fork --pid ./marked pause fork {GATED} exit"));
    }
    for command in commands {
        sandbox.script(&format!("rm -rf out; fleetprof record --start-paused -o out -- {command}"));
        let tables = sandbox.tables("out");
        assert_eq!((&*tables.spinners(), tables.region_count("test")), ("b", 1), "{command}");
        let (frame, samples) = (&tables.regions[0], tables.within("spin_b"));
        assert!(samples.iter().all(|it| it.frame_region_id == frame.region_id), "{command}");
        assert_eq!(frame.pid, Some(samples[0].pid));
    }
}

#[test]
fn the_agent_may_be_in_a_time_namespace_or_have_no_privilege() {
    let sandbox = marked();
    let record = |result| format!("record --start-paused -o {result} -- ./marked {GATED}");
    if let Some(run) = sandbox.run_unprivileged(&record("user")) {
        run.exits(0);
        sandbox
            .script(&format!("unshare --fork --time --monotonic 999 fleetprof {}", record("time")));
        assert_eq!(["user", "time"].map(|result| sandbox.tables(result).spinners()), ["b"; 2]);
    }
}

#[test]
fn a_musl_program_loads_the_same_library() {
    if machine_has("musl-gcc", "command -v musl-gcc") {
        let sandbox = Sandbox::new();
        sandbox.script(&format!("musl-gcc -O2 $SRC/marked.c -o marked {}", flags_for("musl-gcc")));
        sandbox.run(&format!("record --start-paused -o out -- ./marked {GATED}")).exits(0);
        assert_eq!(sandbox.tables("out").spinners(), "b");
    }
}

#[test]
fn with_no_agent_it_takes_no_memory_and_under_tight_limits_it_gives_way() {
    let sandbox = marked();
    let steps = "./marked flood=3000000 frames=1000 fork pause exit odd";
    let run = sandbox
        .script(&format!("fleetprof exec /usr/bin/time -f 'peak %M' -o /dev/stdout {steps}"));
    assert!(run.printed("peak") < 10_000.0 && run.stderr.is_empty(), "{run:?}");
    for limit in ["-f 1", "-v 30000", "-n 4"] {
        sandbox
            .script(&format!("fleetprof exec sh -c 'ulimit {limit}; exec ./marked {GATED} odd'"));
    }
    let limited = format!("sh -c 'ulimit -f 1; exec ./marked {GATED} await=done'");
    let mut record = sandbox.start(&format!("record -o out --duration 3s --kill -- {limited}"));
    record.finish().says("it could not make its shared memory");
}

#[test]
fn it_waits_for_no_agent_that_is_gone_or_on_another_machine() {
    if !machine_has("strace", "command -v strace") {
        return;
    }
    let sandbox = marked();
    let traced = |file| format!("strace -o {file} -e fcntl,futex ./marked pause");
    sandbox.script(&format!(
        "fleetprof record -o out -- sh -c 'export -p >variables; {}
             FLEETPROF_MARKERS=${{FLEETPROF_MARKERS%/*}}/another-boot {}'
        . ./variables; {}",
        traced("here"),
        traced("elsewhere"),
        traced("gone")
    ));
    let [here, elsewhere, gone] = ["here", "elsewhere", "gone"].map(|file| sandbox.read(file));
    assert!(here.contains("F_RDLCK") && gone.contains("F_UNLCK"), "{here}{gone}");
    assert!(elsewhere.contains("F_ADD_SEALS") && !elsewhere.contains("F_OFD_GETLK"), "{elsewhere}");
    assert!(!(elsewhere + &gone).contains("FUTEX_WAIT"));
}

#[test]
fn a_program_outruns_an_agent_that_is_stopped_and_the_loss_is_counted() {
    let sandbox = marked();
    let (_server, agents) = fleet(&sandbox, 1);
    // The arena has room for two million pairs. Samples of `a` get through only once it is emptied.
    let steps = "pause touch=1 await=2 resume a=0.06 pause flood=3000000 b=0.2 resume pause touch=3 \
                 await=4 resume c=0.1";
    // Small samples, so that the kernel's ring holds them all however long the flood takes.
    let recording = detach(&sandbox, &format!("--start-paused --stacks none -- ./marked {steps}"));
    wait_until("the handshake", || sandbox.has("1"));
    agents[0].signal(Signal::STOP);
    sandbox.touch("2");
    wait_until("the program to go on without the agent", || sandbox.has("3"));
    agents[0].signal(Signal::CONT);
    sandbox.wait_for_nodes(&recording, "samples", |_, samples| samples != "0");
    sandbox.touch("4");
    sandbox.run(&format!("fetch {recording} -o out")).exits(0);

    let tables = sandbox.tables("out");
    let node = &tables.nodes[0];
    assert_eq!(tables.spinners(), "ac");
    assert!(node.lost_marker_calls > 1_000_000 && node.unsure_samples > 0, "{node:?}");
    assert_eq!(node.marker_calls + node.lost_marker_calls, 6_000_006);
    assert!(sandbox.run("report out").exits(0).stdout.contains("that may have been paused"));
}

#[test]
fn a_service_outlives_a_killed_agent_and_the_next_recording_sees_it() {
    let sandbox = marked();
    let steps = "resume touch=1 await=2 flood=3000000 touch=3 a=4 resume b=done";
    let service = sandbox.shell(&format!("exec fleetprof exec ./marked {steps}"));
    wait_until("the service", || sandbox.has("1"));
    let mut first = sandbox.start(&format!("record --pid {} -o first", service.pid()));
    sandbox.wait_for_state("first", "running");
    first.signal(Signal::KILL);
    first.finish();
    sandbox.touch("2");
    wait_until("the service to go on", || sandbox.has("3"));

    let mut second = sandbox.start(&format!("record --pid {} -o second", service.pid()));
    sandbox.wait_for_state("second", "running");
    sandbox.touch("4");
    sandbox.wait_for_samples("second");
    sandbox.run("stop second").exits(0);
    second.finish().exits(0);
    let tables = sandbox.tables("second");
    assert_eq!((&*tables.spinners(), tables.nodes[0].lost_marker_calls), ("b", 0));
    assert!(is_alive(&service.pid().to_string()));
}

#[test]
fn a_program_that_fills_the_shared_memory_with_garbage_harms_no_other() {
    let sandbox = marked();
    let script = format!(
        "for seed in 1 2 3; do ./marked resume scribble=$seed sleep=0.2 odd flood=100 pause || exit; done
         ./marked {GATED}"
    );
    sandbox.run(&format!("record --start-paused -o out -- sh -c '{script}'")).exits(0);
    let tables = sandbox.tables("out");
    assert_eq!((&*tables.spinners(), &*tables.nodes[0].status), ("b", "complete"));
    assert!(tables.nodes[0].lost_marker_calls > 0);
    sandbox.run("report out --by region").exits(0);
}

#[test]
fn the_library_works_on_arm_with_16k_pages() {
    if !machine_has("a compiler for Arm", "aarch64-linux-gnu-gcc --version") {
        return;
    }
    let build = format!("$CC $SRC/marked.c -o marked {}", flags_for("aarch64-linux-gnu-gcc"));
    let job =
        format!("fleetprof record --start-paused -o out/gated -- ./marked {GATED} odd resume odd");
    // The Cortex-A57 has no 16 KiB pages.
    let guest = ArmGuest { cpu: "max,pauth-impdef=on", pages: "16k", ..ArmGuest::COUNTING };
    let Some(sandbox) = guest.run(&build, &job) else { return };
    let tables = sandbox.tables("job/out/gated");
    assert_eq!((&*tables.spinners(), tables.warnings()), ("b", vec![]));
    assert_eq!(["test", "second", "flush"].map(|name| tables.region_count(name)), [2, 1, 1]);
}
