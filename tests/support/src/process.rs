//! Child processes that die with their test.

use std::fs::File;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use rustix::process::{Pid, Signal, kill_process, kill_process_group};
use serde_json::Value;
use tempfile::NamedTempFile;

use crate::{clues, wait_for};

pub struct Running {
    pub child: Child,
    description: String,
    output: [NamedTempFile; 2],
}

#[derive(Debug)]
pub struct Finished {
    pub description: String,
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let output = [(); 2].map(|()| NamedTempFile::new().unwrap());
        let [stdout, stderr] =
            output.each_ref().map(|file| File::options().append(true).open(file).unwrap());
        let child = command.stdout(stdout).stderr(stderr).process_group(0).spawn().unwrap();
        Self { child, description: format!("{:?}", command.get_args().collect::<Vec<_>>()), output }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill_process(Pid::from_child(&self.child), signal).unwrap();
    }

    /// As a terminal does for Ctrl-C.
    pub fn signal_group(&self, signal: Signal) {
        kill_process_group(Pid::from_child(&self.child), signal).unwrap();
    }

    pub fn stdout(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.output[0]).unwrap()).into_owned()
    }

    pub fn stderr(&self) -> String {
        String::from_utf8_lossy(&std::fs::read(&self.output[1]).unwrap()).into_owned()
    }

    pub fn has_exited(&mut self) -> bool {
        self.child.try_wait().unwrap().is_some()
    }

    /// For what a busy machine can take minutes over.
    #[track_caller]
    pub fn finish_slowly(&mut self) -> Finished {
        let deadline = Instant::now() + Duration::from_secs(15 * 60);
        while !self.has_exited() && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(25));
        }
        self.finish()
    }

    /// For what has a time limit of its own.
    pub fn finish_without_limit(&mut self) -> Finished {
        self.child.wait().unwrap();
        self.finish()
    }

    #[track_caller]
    pub fn finish(&mut self) -> Finished {
        let status =
            wait_for(&format!("{} to exit", self.description), || self.child.try_wait().unwrap());
        let status = status.code().unwrap_or_else(|| -status.signal().unwrap());
        Finished {
            description: self.description.clone(),
            status,
            stdout: self.stdout(),
            stderr: self.stderr(),
        }
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- {}\n{}", self.description, self.stderr());
        } else if self.description.contains("record") {
            clues::keep(&self.description, &self.stderr());
        }
        // Once the child is reaped, its number may be someone else's.
        if !self.has_exited() {
            let _ = kill_process_group(Pid::from_child(&self.child), Signal::KILL);
            let _ = self.child.wait();
        }
    }
}

impl Finished {
    #[track_caller]
    pub fn exits(self, status: i32) -> Self {
        assert_eq!(self.status, status, "{}\n{}{}", self.description, self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn says(self, expected: &str) -> Self {
        assert!(
            self.stderr.contains(expected),
            "{} did not say {expected:?}:\n{}",
            self.description,
            self.stderr
        );
        self
    }

    /// The number after this word on a line of stdout.
    #[track_caller]
    pub fn printed(&self, word: &str) -> f64 {
        let found =
            self.stdout.lines().find_map(|line| line.strip_prefix(word)?.trim().parse().ok());
        found.unwrap_or_else(|| panic!("no {word} in {}", self.stdout))
    }

    /// Its stdout with single spaces, having checked that no line is wider than `width`.
    #[track_caller]
    pub fn lines_within(self, width: usize) -> Vec<String> {
        let stdout = self.exits(0).stdout;
        assert!(stdout.lines().all(|line| line.chars().count() <= width), "{stdout}");
        stdout.lines().map(|line| Vec::from_iter(line.split_whitespace()).join(" ")).collect()
    }

    #[track_caller]
    pub fn json(self) -> Value {
        serde_json::from_str(&self.exits(0).stdout).unwrap()
    }
}

/// One field of each object in a JSON listing, as text.
pub fn column(listing: &Value, field: &str) -> Vec<String> {
    let text =
        |row: &Value| row[field].as_str().map_or_else(|| row[field].to_string(), str::to_owned);
    listing.as_array().unwrap().iter().map(text).collect()
}

pub fn is_alive(pid: &str) -> bool {
    std::fs::read_to_string(format!("/proc/{}/stat", pid.trim()))
        .is_ok_and(|stat| !stat.contains(") Z "))
}

/// Some line must match the pattern as a whole.
#[track_caller]
pub fn assert_line(lines: &[String], pattern: &str) {
    let whole = regex_lite::Regex::new(&format!("^{pattern}$")).unwrap();
    assert!(lines.iter().any(|line| whole.is_match(line)), "no {pattern} in\n{}", lines.join("\n"));
}

/// Other tests run at the same time, and `--process` must match none of their programs.
pub fn unique_name(prefix: &str) -> String {
    format!("{prefix}-{:012x}", fastrand::u64(..1 << 48))
}
