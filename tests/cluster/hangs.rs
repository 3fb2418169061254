//! `stacks` on real jobs that hang, or are only slow, as an ordinary user. With `ALL_HANGS=1`, each
//! test runs all of its cases, and otherwise a few.

use itertools::{Itertools, iproduct};
use rustix::process::Signal;
use serde_json::Value;
use support::hangs::{expect_line, suspects, wait_for_status};
use support::paths::project;
use support::process::Running;
use support::{needs, wait_until};

use crate::hosts::Cluster;

const LAUNCHERS: [&str; 3] = ["openmpi", "mpich", "torchrun"];
const FAULTS: [&str; 8] = ["receive", "skip", "read", "loop", "stop", "loader", "mutex", "lost"];
const HEALTHY: [&str; 8] =
    ["steady", "straggler", "serial", "transfer", "messages", "nap", "poll", "reduction"];

const OPEN_MPI: &str = "mpirun.openmpi --oversubscribe --bind-to none --mca pml ob1 --mca btl vader,tcp,self --mca mpi_yield_when_idle 1";
const TORCHRUN: &str =
    "env OMP_NUM_THREADS=1 /run/tools/pytorch/bin/python /run/tools/pytorch/bin/torchrun";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Layout {
    OneHost,
    Ssh,
    Slurm,
}

/// Four ranks, which on two hosts are ranks 0 and 1 on n1, and 2 and 3 on n2.
struct Job {
    launcher: Running,
    /// The options that select it.
    selector: String,
    cluster: Cluster,
}

fn build(cluster: &Cluster, flavour: &str) {
    needs::tool(flavour, &format!("command -v mpicc.{flavour}"));
    cluster.compile(&format!("mpicc.{flavour}"), "hangs.c", &["-O2", "-g", "-pthread", "-lm"]);
}

fn launch_command(layout: Layout, launcher: &str, job: &str) -> String {
    let on_node = |index| {
        format!(
            "env GLOO_SOCKET_IFNAME=eth0 {TORCHRUN} --nnodes 2 --nproc-per-node 2 --master-addr n1 --node-rank {index} {job}"
        )
    };
    let ucx = "env UCX_TLS=tcp,sm,self";
    match (launcher, layout) {
        ("openmpi", Layout::Ssh) => format!("{OPEN_MPI} -n 4 --host n1:2,n2:2 {job}"),
        ("openmpi", _) => format!("{OPEN_MPI} -n 4 {job}"),
        ("mpich", Layout::OneHost) => format!("mpiexec.mpich -n 4 {job}"),
        ("mpich", Layout::Ssh) => format!("{ucx} mpiexec.mpich -n 4 -hosts n1:2,n2:2 {job}"),
        ("mpich", Layout::Slurm) => format!("{ucx} srun --mpi=pmi2 {job}"),
        (_, Layout::OneHost) => {
            format!("env GLOO_SOCKET_IFNAME=lo {TORCHRUN} --nproc-per-node 4 {job}")
        }
        (_, Layout::Ssh) => {
            format!("ssh n2 \"cd $PWD; {}\" & ssh n1 \"cd $PWD; {}\"", on_node("1"), on_node("0"))
        }
        (_, Layout::Slurm) => format!("srun -n 2 -c 2 sh -c '{}'", on_node("$SLURM_PROCID")),
    }
}

impl Job {
    fn start(layout: Layout, launcher: &str, case: &str, bad: usize) -> Self {
        let cluster = match layout {
            Layout::OneHost => Cluster::new(0),
            Layout::Ssh => Cluster::with_ssh(2),
            Layout::Slurm => Cluster::with_slurm(2),
        };
        let program = if launcher == "torchrun" {
            needs::tool("PyTorch", "test -x $TOOLS/pytorch/bin/torchrun");
            std::fs::copy(project().join("tests/programs/hangs.py"), cluster.path("hangs.py"))
                .unwrap();
            "hangs.py"
        } else {
            build(&cluster, launcher);
            "hangs"
        };
        let command = launch_command(layout, launcher, &format!("./{program} {case} {bad}"));
        std::fs::write(cluster.path("job"), format!("#!/bin/sh\n{command} >output\n")).unwrap();
        let mut launcher = cluster.shell(match layout {
            Layout::Slurm => "exec sbatch --wait -N 2 -n 4 job",
            _ => "exec sh job",
        });
        wait_until("the case to begin", || cluster.has("hung") || launcher.has_exited());
        assert!(!launcher.has_exited(), "{}", launcher.stderr());
        let selector = match layout {
            Layout::OneHost => format!("--pid {}", launcher.pid()),
            Layout::Ssh => format!("--ssh --nodes n1,n2 --process {program}"),
            Layout::Slurm => "--slurm-job 1".into(),
        };
        Self { launcher, selector, cluster }
    }

    fn stacks(&self) -> Value {
        self.cluster.json(&format!("stacks {}", self.selector))
    }
}

fn cases<T: PartialEq>(all: impl Iterator<Item = T>, few: &[T]) -> Vec<T> {
    all.filter(|case| std::env::var_os("ALL_HANGS").is_some() || few.contains(case)).collect()
}

fn check_faults(layout: Layout, few: &[(&str, &str)]) {
    needs::quiet_machine();
    for ((launcher, fault), bad) in
        cases(iproduct!(LAUNCHERS, FAULTS), few).into_iter().zip((0..4).cycle())
    {
        let job = Job::start(layout, launcher, if fault == "lost" { "steady" } else { fault }, bad);
        if fault == "lost" {
            job.cluster.as_root("n2", "ip link set eth0 down");
        }
        // The first dump may begin before every rank has got to where it stays.
        let reports = std::iter::repeat_with(|| job.stacks()).take(2);
        let report =
            reports.into_iter().find_or_last(|report| report["status"] == "stuck").unwrap();
        let source = if launcher == "torchrun" { "hangs.py" } else { "hangs.c" };
        println!("{layout:?}, {launcher}, {fault}: {}", report["verdict"]);
        if fault == "lost" {
            assert_eq!(suspects(&report), ["2", "3"], "{report}");
            assert!(
                report["groups"][0]["state"] == "unreachable"
                    && report["groups"][0]["nodes"][0] == "n2",
                "{report}"
            );
        } else {
            assert_eq!(suspects(&report), [bad.to_string()], "{report}");
            expect_line(&report["groups"][0], source, fault);
            expect_line(&report["groups"][1], source, "others");
        }
        // Only a native loop can be proven not to end.
        let status =
            if (launcher, fault) == ("torchrun", "loop") { "inconclusive" } else { "stuck" };
        assert_eq!(report["status"], status, "{report}");
    }
}

#[test]
fn through_ssh_the_suspect_and_its_line_are_named() {
    check_faults(Layout::Ssh, &[("openmpi", "receive"), ("mpich", "loop"), ("torchrun", "loader")]);
}

#[test]
fn under_slurm_the_suspect_and_its_line_are_named() {
    check_faults(Layout::Slurm, &[("openmpi", "mutex"), ("mpich", "lost")]);
}

#[test]
fn no_healthy_job_is_called_stuck_and_each_gets_its_result() {
    needs::quiet_machine();
    let all = iproduct!([Layout::OneHost, Layout::Ssh, Layout::Slurm], LAUNCHERS, HEALTHY);
    let few = [
        (Layout::OneHost, "openmpi", "serial"),
        (Layout::OneHost, "mpich", "transfer"),
        (Layout::Ssh, "openmpi", "messages"),
    ];
    let all = all.filter(|(_, launcher, case)| (*launcher, *case) != ("torchrun", "reduction"));
    for ((layout, launcher, case), bad) in cases(all, &few).into_iter().zip((0..3).cycle()) {
        let mut job = Job::start(layout, launcher, case, bad);
        let report = job.stacks();
        println!("{layout:?}, {launcher}, {case}: {}", report["verdict"]);
        match case {
            "serial" | "nap" | "poll" | "reduction" => {
                assert_ne!(report["status"], "stuck", "{report}")
            }
            _ => assert_eq!(report["status"], "progressing", "{report}"),
        }
        job.cluster.touch("done");
        wait_until("the result", || {
            job.cluster.read("output").contains("total") || job.launcher.has_exited()
        });
        assert_eq!(job.cluster.read("output"), "total 48\n", "{}", job.launcher.stderr());
    }
}

#[test]
fn a_recorded_job_is_dumped_on_request_and_on_a_stall_and_ends_with_the_verdict() {
    let cluster = Cluster::with_ssh(2);
    build(&cluster, "openmpi");
    let job = format!("{OPEN_MPI} --host n1,n2:2 fleetprof exec ./hangs read 1");
    let mut record = cluster.start(&format!("record --job --kill --on-stall 3s -o out -- {job}"));
    wait_until("the stall", || {
        record.stderr().contains("Stacks: out/stall-1") || record.has_exited()
    });
    let live = cluster.json("stacks out");
    cluster.run("stop out").exits(0);
    let summary = record.finish().stderr;
    assert_eq!(summary.matches("Rank 1 does not: it is blocked reading /").count(), 2, "{summary}");
    for report in [live, cluster.json("stacks out/stall-1"), cluster.json("stacks out")] {
        assert!(report["status"] == "stuck" && suspects(&report) == ["1"], "{report}");
        expect_line(&report["groups"][0], "hangs.c", "read");
    }
    let comparison = cluster.run("compare out --check --format json").exits(1).stdout;
    assert_eq!(serde_json::from_str::<Value>(&comparison).unwrap()["status"], "stuck");
    cluster.wait_until_clean();
}

#[test]
fn a_process_whose_file_system_hangs_is_named_without_hanging_the_dump() {
    let cluster = Cluster::new(0);
    cluster.build("stuck", &["-g", "-lm"]);
    cluster.script("mkdir lower upper work mounted; cp stuck lower; echo data >lower/mesh");
    let server = "exec fuse-overlayfs -f -o lowerdir=lower,upperdir=upper,workdir=work,timeout=0,allow_other mounted";
    let server = cluster.start_on("head", "root", server);
    wait_until("the mount", || cluster.shell("test -e mounted/mesh").finish().status == 0);
    let target = cluster.shell("exec mounted/stuck open mounted/mesh");
    wait_until("the target", || target.stdout().contains("ready"));
    server.signal(Signal::STOP);
    cluster.touch("go");
    let report = wait_for_status(&cluster, target.pid(), "stuck");
    assert!(
        report["groups"][0]["blocked_on"].as_str().unwrap().ends_with("/mounted/mesh"),
        "{report}"
    );
    assert!(report["notes"].to_string().contains("its file system does not answer"), "{report}");
}
