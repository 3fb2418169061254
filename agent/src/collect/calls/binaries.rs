//! The files in which to look for functions, before the target has run any further.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::sync::Arc;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::elf::Elf;

use crate::stacks::{mapped_files, open_as_seen_by, open_regular_file};
use crate::target::{LaunchUser, find_program};

/// A wrapper names its program early on. Past this many words there is only data.
const MOST_WORDS: usize = 64;

pub enum Binaries<'a> {
    OfCommand { command: &'a [OsString], folder: &'a Path, user: Option<&'a LaunchUser> },
    OfProcesses(Vec<Pid>),
}

pub struct Candidate {
    pub path: PathBuf,
    pub elf: Elf,
    /// In whose view of the file system its debug file is.
    pub process: Option<Pid>,
}

impl Candidate {
    fn of(path: PathBuf, file: File, process: Option<Pid>) -> Option<Self> {
        Some(Self { path, elf: Elf::read(Arc::new(file)).ok()?, process })
    }

    /// As samples have it, which is after any links.
    pub fn module(&self) -> String {
        self.path.file_name().unwrap_or_default().to_string_lossy().into_owned()
    }

    pub fn identity(&self) -> Option<(u64, u64)> {
        self.elf.file.metadata().ok().map(|found| (found.dev(), found.ino()))
    }

    /// Its own loader knows them. One that is not the system's is never run. Even so, a program
    /// can have it run code, so it runs as the command would.
    fn libraries(&self, folder: &Path, user: Option<&LaunchUser>) -> Option<Vec<PathBuf>> {
        let loader = self.elf.bytes_of(".interp").ok()??;
        let loader = Path::new(OsStr::from_bytes(loader.strip_suffix(b"\0")?));
        let is_loader = loader.is_absolute() && loader.file_name()?.as_bytes().starts_with(b"ld-");
        loader.metadata().ok().filter(|found| is_loader && found.uid() == 0)?;
        let mut loader = Command::new(loader);
        if let Some(user) = user {
            loader.uid(user.uid).gid(user.gid).env_clear().envs(user.environment());
        }
        let listed =
            loader.arg("--list").arg(&self.path).current_dir(folder).stdin(Stdio::null()).output();
        let path =
            |line: &str| Some(line.rsplit(" => ").next()?.rsplit_once(" (0x")?.0.trim().into());
        Some(String::from_utf8_lossy(&listed.ok()?.stdout).lines().filter_map(path).collect())
    }
}

impl Binaries<'_> {
    pub fn at(&self, path: &Path) -> Option<Candidate> {
        let path = match self {
            Self::OfCommand { folder, .. } => folder.join(path),
            // The path is the target's, which in a container is not the agent's.
            Self::OfProcesses(pids) => {
                let inside = |pid: &Pid| {
                    Candidate::of(path.to_owned(), open_as_seen_by(*pid, path)?, Some(*pid))
                };
                match pids.iter().filter(|_| path.is_absolute()).find_map(inside) {
                    Some(found) => return Some(found),
                    None => path.to_owned(),
                }
            }
        };
        let path = path.canonicalize().ok()?;
        Candidate::of(path.clone(), open_regular_file(&path)?, None)
    }

    /// For a command: every program that it names, as `taskset 1 ./app` names two, and their
    /// libraries.
    pub fn all(&self) -> Vec<Candidate> {
        let mut all = Vec::new();
        match self {
            Self::OfCommand { command, folder, user } => {
                let in_script = command
                    .iter()
                    .flat_map(|word| word.as_bytes().split(|byte| b" \t\n;&|()'\"".contains(byte)));
                let words =
                    command.iter().map(OsString::as_os_str).chain(in_script.map(OsStr::from_bytes));
                for word in words.filter(|word| !word.is_empty()).take(MOST_WORDS) {
                    add_new(
                        &mut all,
                        find_program(word, folder).ok().and_then(|path| self.at(&path)),
                    );
                }
                let libraries: Vec<_> = all
                    .iter()
                    .filter_map(|program| program.libraries(folder, *user))
                    .flatten()
                    .collect();
                libraries.iter().for_each(|path| add_new(&mut all, self.at(path)));
            }
            Self::OfProcesses(pids) => {
                for (pid, (path, file)) in
                    pids.iter().flat_map(|pid| mapped_files(*pid).map(|it| (*pid, it)))
                {
                    add_new(&mut all, Candidate::of(path, file, Some(pid)));
                }
            }
        }
        all
    }
}

fn add_new(all: &mut Vec<Candidate>, candidate: Option<Candidate>) {
    let is_new = |new: &Candidate| all.iter().all(|known| known.identity() != new.identity());
    all.extend(candidate.filter(is_new));
}
