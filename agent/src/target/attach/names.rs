//! `--process`: whether a process goes by a name.

use std::fs;
use std::os::unix::ffi::OsStrExt;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::plan::OsText;

use super::processes::Criterion;

/// The kernel cuts a process's own name to this length.
const COMM_BYTES: usize = 15;

/// Under `#!/usr/bin/env`, or run as `python3 train.py`, a script has only its interpreter's name.
/// Other programs' arguments are not looked at, or `vim train.py` would match.
const INTERPRETERS: [&str; 12] =
    ["bash", "dash", "julia", "lua", "node", "perl", "php", "python", "ruby", "sh", "tclsh", "zsh"];

pub struct Names(pub Vec<OsText>);

impl Criterion for Names {
    fn matches(&self, pid: Pid) -> bool {
        has_any(pid, &self.0)
    }

    fn absence(&self) -> String {
        let names: Vec<_> = self.0.iter().map(|name| format!("{:?}", name.0)).collect();
        format!("no process named {} has been found", names.join(" or "))
    }
}

/// The whole name must match: that of its executable, of the link it was run by, or of its script.
fn has_any(pid: Pid, names: &[OsText]) -> bool {
    let path = |file: &str| format!("/proc/{}/{file}", pid.0);
    let Ok(comm) = fs::read(path("comm")) else { return false };
    let executable = fs::read_link(path("exe")).unwrap_or_default();
    let command_line = || fs::read(path("cmdline")).unwrap_or_default();
    let (comm, executable) = (comm.trim_ascii_end(), executable.as_os_str().as_bytes());
    names.iter().any(|name| matches(name.0.as_bytes(), executable, comm, command_line))
}

fn matches(
    name: &[u8],
    executable: &[u8],
    comm: &[u8],
    command_line: impl Fn() -> Vec<u8>,
) -> bool {
    let is_it = |path: &[u8]| path.rsplit(|byte| *byte == b'/').next() == Some(name);
    if is_it(executable.strip_suffix(b" (deleted)").unwrap_or(executable)) {
        return true;
    }
    let unversioned = &comm[..comm.iter().take_while(|byte| byte.is_ascii_alphabetic()).count()];
    if INTERPRETERS.iter().any(|known| known.as_bytes() == unversioned) {
        let line = command_line();
        let words = line.split(|byte| *byte == 0).skip(1);
        // What follows `-c` or `-e` is code, and `-X` has a value that is no script.
        let mut before_code = words.take_while(|word| !matches!(*word, b"-c" | b"-e"));
        while let Some(word) = before_code.next() {
            match word {
                b"-X" | b"-W" => _ = before_code.next(),
                [b'-', ..] => {}
                script => return comm == name || is_it(script),
            }
        }
    }
    match comm.len() {
        ..COMM_BYTES => comm == name,
        // A script's name comes after its interpreter, which may have one option.
        _ => name.starts_with(comm) && command_line().split(|byte| *byte == 0).take(3).any(is_it),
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
