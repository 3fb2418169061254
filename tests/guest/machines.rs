//! The emulated Arm machines. Each boots once, and runs the jobs of all the tests that use it.

use std::fs;
use std::sync::OnceLock;

use support::needs;
use support::paths::target;
use support::process::Finished;
use support::sandbox::Sandbox;

use crate::{arm_markers, arm_pmu, arm_stacks};

/// One test's work in a guest. A guest's jobs share a folder, and each leaves its results in `out`.
pub struct Job {
    pub name: &'static str,
    /// A script for this machine, with a `$CC` that builds for Arm without frame pointers.
    pub build: fn() -> String,
    /// A script for the guest.
    pub run: fn() -> String,
}

pub struct ArmGuest {
    name: &'static str,
    /// For `tests/guest/run`.
    options: &'static str,
    jobs: &'static [Job],
    console: OnceLock<Finished>,
}

// `max` signs return addresses, here by an algorithm that is quick to emulate. With `--icount` the
// counts of instructions and cycles are exact; to sample instructions, use `pacer.c`.
pub static COUNTING_4K: ArmGuest = ArmGuest::new(
    "counting-4k",
    "--arm 4k --cpu max,pauth-impdef=on --cpus 1 --icount",
    &[arm_stacks::JOB, arm_pmu::COUNTING_JOB],
);
pub static COUNTING_16K: ArmGuest = ArmGuest::new(
    "counting-16k",
    "--arm 16k --cpu max,pauth-impdef=on --cpus 1 --icount",
    &[arm_stacks::JOB, arm_markers::JOB],
);
pub static TWO_CPUS: ArmGuest =
    ArmGuest::new("two-cpus", "--arm 4k --cpu cortex-a57 --cpus 2", &[arm_pmu::TWO_CPU_JOB]);

impl ArmGuest {
    const fn new(name: &'static str, options: &'static str, jobs: &'static [Job]) -> Self {
        Self { name, options, jobs, console: OnceLock::new() }
    }

    /// A sandbox with the guest's `out` as `job/out`. The job must have succeeded.
    #[track_caller]
    pub fn outcome_of(&self, job: &Job) -> Sandbox {
        needs::tool(
            "QEMU, kernels and compilers for Arm",
            "test -e $TOOLS/arm/kernel-16k && $TOOLS/arm/rust/bin/cargo --version && \
             aarch64-linux-gnu-gcc --version && cpio --version",
        );
        let kept = target().join("tmp/guests").join(self.name);
        let kept = shlex::try_quote(kept.to_str().unwrap()).unwrap();
        let console = self.console.get_or_init(|| self.boot(&kept));
        assert_eq!(console.status, 0, "{}", console.stderr);
        let sandbox = Sandbox::new();
        sandbox.script(&format!("mkdir job; cp -r {kept} job/out"));
        let status = sandbox.read(&format!("job/out/{}.status", job.name));
        assert_eq!(status, "0\n", "{}", console.stderr);
        sandbox
    }

    /// Leaves the guest's `out` as the folder `kept`.
    fn boot(&self, kept: &str) -> Finished {
        let sandbox = Sandbox::new();
        fs::create_dir(sandbox.path("job")).unwrap();
        let (mut builds, mut runs) = (String::new(), String::new());
        for Job { name, build, run } in self.jobs {
            fs::write(sandbox.path(&format!("job/{name}.job")), run()).unwrap();
            builds += &format!("{}\n", build());
            runs += &format!("sh -ex {name}.job && :; echo $? >out/{name}.status\n");
        }
        fs::write(sandbox.path("job/job"), runs).unwrap();
        let options = self.options;
        let mut guest = sandbox.shell(&format!(
            "set -e; rm -rf {kept}; mkdir -p {kept}; cd job
            export {}
            built=$($SRC/../guest/build-arm); cp \"$built\" .
            CC='aarch64-linux-gnu-gcc -O2 -fomit-frame-pointer -pthread'
            {builds}
            $SRC/../guest/run {options} .
            cp -r out/. {kept}",
            real_home()
        ));
        // A first build takes minutes, and the guest has a time limit of its own.
        guest.finish_without_limit()
    }
}

/// A shell's assignment. Cargo and rustup have their files there, and not in a sandbox's home.
pub fn real_home() -> String {
    format!("HOME={}", shlex::try_quote(&std::env::var("HOME").unwrap()).unwrap())
}
