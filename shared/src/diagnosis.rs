//! What a process says of itself and its machine, for a bug report.

use std::fs;

use serde::{Deserialize, Serialize};

use crate::messages::PROTOCOL;

const SYSCTLS: [&str; 8] = [
    "kernel.perf_event_paranoid",
    "kernel.perf_event_max_sample_rate",
    "kernel.perf_event_max_stack",
    "kernel.perf_event_mlock_kb",
    "kernel.perf_cpu_time_max_percent",
    "kernel.kptr_restrict",
    "kernel.yama.ptrace_scope",
    "net.core.rmem_max",
];

/// Files, and how the lines that matter in each begin.
const EXCERPTS: [(&str, &[&str]); 5] = [
    ("/etc/os-release", &["PRETTY_NAME"]),
    ("/sys/devices/system/clocksource/clocksource0/current_clocksource", &[""]),
    ("/sys/devices/system/cpu/online", &[""]),
    ("/proc/self/status", &["Uid", "CapEff", "Seccomp:", "NoNewPrivs", "VmRSS", "Threads"]),
    ("/proc/self/limits", &["Max open files", "Max locked memory", "Max processes"]),
];

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Diagnosis {
    pub facts: Vec<(String, String)>,
    pub log: Vec<String>,
}

impl Diagnosis {
    /// `settings` must hold no secret.
    pub fn of_this_process(settings: impl IntoIterator<Item = (&'static str, String)>) -> Self {
        let (system, version) = (rustix::system::uname(), env!("CARGO_PKG_VERSION"));
        let kernel = [system.release(), system.version(), system.machine()];
        let own = [
            ("version", format!("{version}, protocol {PROTOCOL}")),
            ("host", crate::names::host_name()),
            ("kernel", kernel.map(|part| part.to_string_lossy()).join(" ")),
        ];
        let sysctls = SYSCTLS.into_iter().filter_map(|name| {
            Some((name, fs::read_to_string(format!("/proc/sys/{}", name.replace('.', "/"))).ok()?))
        });
        let excerpts = EXCERPTS.into_iter().flat_map(|(path, starts)| {
            let text = fs::read_to_string(path).unwrap_or_default();
            let lines = text.lines().filter(|line| starts.iter().any(|it| line.starts_with(it)));
            Vec::from_iter(lines.map(|line| (path, line.to_owned())))
        });
        let tidy = |(name, value): (&str, String)| {
            (name.to_owned(), Vec::from_iter(value.split_whitespace()).join(" "))
        };
        let facts = own.into_iter().chain(settings).chain(sysctls).chain(excerpts);
        Self { facts: facts.map(tidy).collect(), log: crate::logging::latest_lines() }
    }
}
