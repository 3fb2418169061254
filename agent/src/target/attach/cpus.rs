//! Events that belong to a CPU and not to a thread, and `--system-wide`.

use std::io;
use std::sync::Mutex;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::clock::node_now;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use rustc_hash::FxHashMap;

use super::{Finder, Findings};
use crate::machine::{cpu_incarnation, online_cpus};
use crate::perf::{Sources, Subject, explain_machine_wide};
use crate::proc::numbers_in;

/// The kernel turns such an event off for good when its CPU goes offline, so it is opened again.
#[derive(Default)]
pub struct OnEachCpu {
    incarnations: FxHashMap<u16, Option<u64>>,
    set: u32,
}

impl OnEachCpu {
    /// For one of several subjects.
    pub fn numbered(set: u32) -> Self {
        Self { set, ..Self::default() }
    }

    pub fn close(&self, sources: &Mutex<Sources>) {
        self.incarnations.keys().for_each(|cpu| lock(sources).close_on(self.set, *cpu));
    }

    /// Returns whether it opened any, so that records before now may be missing.
    pub fn keep_open(
        &mut self,
        subject: Subject<'_>,
        sources: &Mutex<Sources>,
        findings: &mut Findings,
    ) -> io::Result<bool> {
        let (is_first, mut has_opened) = (self.incarnations.is_empty(), false);
        for cpu in online_cpus().map_err(io::Error::other)? {
            let incarnation = cpu_incarnation(cpu);
            if self.incarnations.get(&cpu) == Some(&incarnation) {
                continue;
            }
            let mut sources = lock(sources);
            sources.close_on(self.set, cpu);
            let outcome = sources.add_on(subject, self.set, cpu);
            // A CPU is listed as online a moment before it takes events, so it is tried again.
            if outcome.as_ref().is_err_and(|error| error.raw_os_error() == Some(libc::ENODEV)) {
                continue;
            }
            self.incarnations.insert(cpu, incarnation);
            outcome?;
            has_opened = true;
            if !is_first {
                findings.reopened_at = Some(node_now());
                findings.warnings.push(format!(
                    "CPU {cpu} came online during the recording, and its first 0.1 s or so went unsampled"
                ));
            }
        }
        Ok(has_opened)
    }
}

#[derive(Default)]
pub struct WholeMachine(OnEachCpu);

impl Finder for WholeMachine {
    fn look(&mut self, sources: &Mutex<Sources>, findings: &mut Findings) -> Result<(), Problem> {
        let opened = self.0.keep_open(Subject::Machine, sources, findings);
        if opened.map_err(|error| explain_machine_wide(&error, "--system-wide"))? {
            findings.found.extend(numbers_in("/proc").map(Pid));
        }
        findings.has_matched = true;
        Ok(())
    }

    fn counts_idle_time(&self) -> bool {
        true
    }

    fn absence(&self) -> String {
        "no CPU could be sampled".into()
    }
}
