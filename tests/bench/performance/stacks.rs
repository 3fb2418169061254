//! How long `stacks` takes on a hung job, beside a debugger and py-spy, and on a large fleet.

use std::sync::Arc;
use std::time::Duration;

use support::fleet::{TICKET, serve};
use support::measure::{Targets, assert_valid, measure_times, sized};
use support::needs;
use support::paths::{project, tools};
use support::process::Running;
use support::sandbox::Sandbox;
use support::wait_until;

use crate::stand_in::{self, Tape};
use crate::usage::timed;
use crate::{RUNS, work};

/// The rows of a terminal that counts as one screen.
const SCREEN_LINES: f64 = 40.0;

/// Rank 1 is blocked reading, and the others spin in a collective.
struct HungJob {
    sandbox: Sandbox,
    launcher: Running,
    ranks: usize,
}

impl HungJob {
    fn start(is_python: bool) -> Self {
        needs::tool("Open MPI and gdb", "command -v mpicc.openmpi && command -v gdb");
        let (sandbox, ranks) = (work::sandbox(), sized(64, 3));
        let program = match is_python {
            true => {
                "/usr/bin/python3 -c 'import ctypes; from ctypes import c_char_p; \
                     ctypes.CDLL(\"./hangs\", ctypes.RTLD_GLOBAL).main(3, (c_char_p * 4)(b\"\", b\"read\", b\"1\"))'"
            }
            false => "./hangs read 1",
        };
        let kind = if is_python { "-shared -fPIC" } else { "" };
        let source = project().join("tests/programs/hangs.c");
        sandbox.script(&format!(
            "mpicc.openmpi -O2 -g -pthread {kind} {} -o hangs -lm",
            source.display()
        ));
        let options = "--allow-run-as-root --oversubscribe --mca mpi_yield_when_idle 1";
        let launcher =
            sandbox.shell(&format!("exec mpirun.openmpi {options} -n {ranks} {program}"));
        wait_until("the hang", || sandbox.has("mesh.h5"));
        // The other ranks have yet to finish their step.
        std::thread::sleep(Duration::from_secs(sized(5, 0)));
        Self { sandbox, launcher, ranks }
    }

    fn stacks(&self, options: &str) -> (f64, String) {
        timed(self.sandbox.fleetprof(&format!("stacks --pid {} {options}", self.launcher.pid())))
    }

    /// The seconds that a command takes over all ranks, for one at a time on each CPU.
    fn for_each_rank(&self, command: &str, expected: &str) -> f64 {
        let mut shell = self.sandbox.command("sh");
        shell.args([
            "-c",
            &format!("pgrep -P {} | xargs -P $(nproc) -n 1 {command}", self.launcher.pid()),
        ]);
        let (seconds, output) = timed(shell);
        assert_valid(output.matches(expected).count() == self.ranks, output);
        seconds
    }

    /// The launcher ends its ranks, which are not in its process group.
    fn end(&mut self) {
        if !self.launcher.has_exited() {
            self.launcher.signal(rustix::process::Signal::TERM);
            self.launcher.finish();
        }
    }
}

impl Drop for HungJob {
    fn drop(&mut self) {
        self.end();
    }
}

fn beside_peer(title: &str, job: &HungJob, (command, expected): (&str, &str)) -> [f64; 3] {
    measure_times(RUNS, title, ["s for stacks", "lines of output", "s for the peer"], || {
        let (seconds, text) = job.stacks("");
        assert_valid(
            text.starts_with("Stuck. Ranks 0,2") && text.contains("Rank 1 does not"),
            &text,
        );
        [seconds, text.lines().count() as f64, job.for_each_rank(command, expected)]
    })
}

pub fn run() -> Targets {
    let mut job = HungJob::start(false);
    let gdb = ("gdb -batch -ex 'thread apply all bt' -p", " in main (");
    let [native_s, lines, _] = beside_peer("64 ranks in C, beside gdb -batch", &job, gdb);
    job.stacks("-o out");
    let (source, ranks) = (Tape::read(&job.sandbox, "out", Duration::ZERO), job.ranks);
    job.end();

    let py_spy = format!("{}/venv/bin/py-spy dump --native --pid", tools().display());
    let [python_s, ..] = beside_peer(
        "64 ranks under Python, beside py-spy dump",
        &HungJob::start(true),
        (&py_spy, "<module>"),
    );

    let nodes = sized(1000, 3);
    let tapes =
        Vec::from_iter((0..nodes).map(|node| Arc::new(source.as_node_of_job(node, nodes, ranks))));
    let [fleet_s, fleet_lines] = measure_times(
        RUNS,
        "1,000 stand-ins of 64 ranks",
        ["s for stacks", "lines of output"],
        || {
            let sandbox = work::sandbox();
            let _server = serve(&sandbox, "127.0.0.1:0");
            let _agents = stand_in::join_all(&sandbox, tapes.clone());
            let (seconds, text) =
                timed(sandbox.fleetprof(&format!("stacks {TICKET} --process hangs")));
            let expected = format!("Stuck. Ranks 0,2-{} wait in MPI_Allreduce", nodes * ranks - 1);
            assert_valid(text.starts_with(&expected) && text.contains("Rank 1 does not"), &text);
            [seconds, text.lines().count() as f64]
        },
    );
    vec![
        ("the stacks of 64 ranks in 3 s", native_s.max(python_s) <= 3.0),
        ("of 1,000 nodes in 5 s", fleet_s <= 5.0),
        ("in one screen", lines.max(fleet_lines) <= SCREEN_LINES),
    ]
}
