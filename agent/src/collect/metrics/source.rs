//! What a source of metrics implements, and what it is given.

use std::cell::RefCell;
use std::fs;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use fleetprof_core::batch::Pid;
use procfs::FromRead;
use procfs::process::Stat;
use rustc_hash::FxHashMap;

use super::readings::Readings;
use super::target_process::TargetProcess;

pub trait Source: Send {
    fn read(&mut self, machine: &Machine, out: &mut Readings);

    /// Called when sampling ends or pauses.
    fn rest(&mut self) {}

    /// The source rests for this many times what it cost, which keeps all under 0.3% of a CPU.
    fn rest_per_cost(&self) -> u32 {
        8000
    }
}

impl<F: Fn(&Machine, &mut Readings) + Send> Source for F {
    fn read(&mut self, machine: &Machine, out: &mut Readings) {
        self(machine, out)
    }
}

/// The machine at one reading. Each file is read once, however many sources or ranks want it.
#[derive(Default)]
pub struct Machine {
    /// Stands for `/`, so that tests can give a tree of their own.
    pub root: PathBuf,
    pub targets: Vec<TargetProcess>,
    /// The processes that get metrics of their own: each rank's busiest, and a few others.
    pub busiest: Vec<TargetProcess>,
    /// The CPUs that those may use.
    pub cpus: Vec<u16>,
    pub files: RefCell<FxHashMap<PathBuf, Option<Rc<str>>>>,
}

impl Machine {
    pub fn path(&self, path: impl AsRef<Path>) -> PathBuf {
        let path = path.as_ref();
        self.root.join(path.strip_prefix("/").unwrap_or(path))
    }

    /// A file's text, without the space at its end.
    pub fn text(&self, path: impl AsRef<Path>) -> Option<Rc<str>> {
        let read =
            |path: &PathBuf| Some(String::from_utf8_lossy(&fs::read(path).ok()?).trim_end().into());
        self.files.borrow_mut().entry(self.path(path)).or_insert_with_key(read).clone()
    }

    pub fn number(&self, path: impl AsRef<Path>) -> Option<u64> {
        self.text(path)?.parse().ok()
    }

    /// The number after `key`, in a file of lines like `key 5` or `key: 5 kB`.
    pub fn field(&self, path: impl AsRef<Path>, key: &str) -> Option<u64> {
        self.text(path)?.lines().find_map(|line| {
            let rest = line.strip_prefix(key)?.strip_prefix([' ', ':'])?;
            rest.split_whitespace().next()?.parse().ok()
        })
    }

    /// The names in a folder, sorted.
    pub fn names_in(&self, path: impl AsRef<Path>) -> Vec<String> {
        let entries = fs::read_dir(self.path(path)).into_iter().flatten().flatten();
        let mut names =
            Vec::from_iter(entries.filter_map(|entry| entry.file_name().into_string().ok()));
        names.sort();
        names
    }

    /// The `stat` of a process, or of a thread if given its ID.
    pub fn stat(&self, pid: Pid) -> Option<Stat> {
        Stat::from_read(self.text(format!("/proc/{0}/task/{0}/stat", pid.0))?.as_bytes()).ok()
    }
}

/// The numbers in a line. Any other word gives `None`.
pub fn numbers(line: &str) -> Vec<Option<u64>> {
    line.split_whitespace().map(|word| word.parse().ok()).collect()
}
