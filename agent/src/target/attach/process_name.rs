//! `--process`: matches processes by name.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;
use std::{fs, slice};

use fleetprof_core::batch::Pid;
use fleetprof_core::plan::OsText;
use itertools::Itertools;

use super::nearest::nearest;
use super::pids::{all_pids, is_agent};
use super::processes::ProcessFilter;
use crate::host::proc::read_from_memory;

/// The kernel truncates `comm` to this length.
const COMM_BYTES: usize = 15;

/// Under `#!/usr/bin/env`, or run as `python3 train.py`, a script's `comm` is its interpreter's.
/// Only these programs' arguments are searched, or `vim train.py` would match.
const INTERPRETERS: [&str; 12] =
    ["bash", "dash", "julia", "lua", "node", "perl", "php", "python", "ruby", "sh", "tclsh", "zsh"];

pub struct ProcessNames(pub Vec<OsText>);

impl ProcessFilter for ProcessNames {
    fn matches(&self, pid: Pid) -> bool {
        has_any(pid, &self.0)
    }

    fn explain_no_match(&self) -> String {
        let names = self.0.iter().map(|name| format!("{:?}", name.0)).join(" or ");
        let others = || all_pids().filter(|pid| !is_agent(*pid));
        if let Some(Pid(pid)) = others().find(|pid| self.matches(*pid)) {
            return format!(
                "no process named {names} has been sampled; process {pid} has the name, and needs \
                 an agent of its own user, or root"
            );
        }
        let running = BTreeSet::from_iter(others().flat_map(names_of));
        let near = |name: &OsText| nearest(&name.0.to_string_lossy(), running.iter().cloned());
        let near = self.0.iter().filter_map(near).map(|name| format!("{name:?}")).join(" or ");
        let hint = format!("; the nearest name that is running is {near}");
        let hint = if near.is_empty() { "" } else { &hint };
        format!("no process named {names} has been found{hint}")
    }

    fn explain_partial_match(&self) -> Option<String> {
        let is_absent = |name: &&OsText| !all_pids().any(|pid| has_any(pid, slice::from_ref(name)));
        let absent = Self(self.0.iter().filter(is_absent).cloned().collect());
        (!absent.0.is_empty()).then(|| format!("at the start, {}", absent.explain_no_match()))
    }
}

/// Lists the names that would match the process. A kernel thread has none.
fn names_of(pid: Pid) -> Vec<String> {
    let path = |file: &str| format!("/proc/{}/{file}", pid.0);
    let (comm, line) =
        (fs::read(path("comm")).unwrap_or_default(), read_from_memory(pid, "cmdline"));
    let executable = fs::read_link(path("exe")).unwrap_or_default();
    let (comm, executable) = (comm.trim_ascii_end(), executable.as_os_str().as_bytes());
    let paths = words(&line).take(8).chain([executable]);
    let names = paths.filter_map(|word| word.rsplit(|byte| *byte == b'/').next()).chain([comm]);
    let names =
        names.filter(|name| !line.is_empty() && matches(name, executable, comm, || line.clone()));
    names.map(|name| String::from_utf8_lossy(name).into_owned()).collect()
}

/// The whole name must match: that of its executable, of the link it was run by, or of its script.
fn has_any(pid: Pid, names: &[OsText]) -> bool {
    let path = |file: &str| format!("/proc/{}/{file}", pid.0);
    let Ok(comm) = fs::read(path("comm")) else { return false };
    let executable = fs::read_link(path("exe")).unwrap_or_default();
    let command_line = || read_from_memory(pid, "cmdline");
    let (comm, executable) = (comm.trim_ascii_end(), executable.as_os_str().as_bytes());
    names.iter().any(|name| matches(name.0.as_bytes(), executable, comm, command_line))
}

fn words(command_line: &[u8]) -> impl Iterator<Item = &[u8]> {
    command_line.split(|byte| *byte == 0)
}

fn matches(
    name: &[u8],
    executable: &[u8],
    comm: &[u8],
    command_line: impl Fn() -> Vec<u8>,
) -> bool {
    let has_name = |path: &[u8]| path.rsplit(|byte| *byte == b'/').next() == Some(name);
    if has_name(executable.strip_suffix(b" (deleted)").unwrap_or(executable)) {
        return true;
    }
    let unversioned = &comm[..comm.iter().take_while(|byte| byte.is_ascii_alphabetic()).count()];
    if INTERPRETERS.iter().any(|known| known.as_bytes() == unversioned) {
        let line = command_line();
        // `-c` and `-e` are followed by code, and `-X` and `-W` by a value that is not a script.
        let mut before_code =
            words(&line).skip(1).take_while(|word| !matches!(*word, b"-c" | b"-e"));
        while let Some(word) = before_code.next() {
            match word {
                b"-X" | b"-W" => _ = before_code.next(),
                [b'-', ..] => {}
                script => return comm == name || has_name(script),
            }
        }
    }
    match comm.len() {
        ..COMM_BYTES => comm == name,
        // `comm` may be truncated. A script's name follows its interpreter and up to one option.
        _ => name.starts_with(comm) && words(&command_line()).take(3).any(has_name),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_whole_name_matches() {
        let check = |name: &str, executable: &str, comm: &str, line: &str| {
            matches(name.as_bytes(), executable.as_bytes(), comm.as_bytes(), || line.into())
        };
        assert!(check("python3", "/bin/python3.11", "python3", ""));
        assert!(check("app", "/opt/app (deleted)", "renamed", ""));
        assert!(!check("app", "/opt/app2", "app2", ""));
        assert!(check("a.py", "/bin/python3.12", "python3", "python3\0-X\0perf\0./a.py\0b.py\0"));
        assert!(!check("b.py", "/bin/python3.12", "python3", "python3\0a.py\0b.py\0"));
        assert!(!check("a.py", "/bin/vim", "vim", "vim\0a.py\0"));
        let long = "fifteen_letters_more";
        assert!(check(long, "/bin/sh", "fifteen_letters", "sh\0./fifteen_letters_more\0"));
        assert!(!check("fifteen_letters", long, "fifteen_letters", long));
    }
}
