//! Finds a process's arena through `/proc`, so a program needs no way to reach its agent.

use std::fs;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fleetprof_markers::{ARENA_NAME, HANDSHAKE_LIMIT};
use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::time::NodeTime;
use rustc_hash::FxHashMap;

use super::source::{Refusal, Source};
use crate::proc;

/// The library is mapped a moment before it makes its arena.
pub const RETRY_EVERY: Duration = Duration::from_millis(1);

#[derive(Clone, Copy)]
pub struct Request {
    pub pid: Pid,
    /// `/proc/PID` shows no memory once the first thread has exited.
    pub through: Tid,
    /// Its calls count from here.
    pub since: NodeTime,
    /// When it was heard of, if it is known to be loading the library.
    pub loading_at: Option<NodeTime>,
}

pub struct Found {
    pub source: Arc<Source>,
    pub parent: Pid,
    pub own_pid: u32,
}

/// An error is a warning for the user.
pub type Answer = Result<Option<Found>, String>;

#[derive(Default)]
pub struct Search {
    pub ticket: u64,
    by_inode: FxHashMap<u64, Weak<Source>>,
}

impl Search {
    pub fn with_ticket(ticket: u64) -> Self {
        Self { ticket, ..Self::default() }
    }

    /// `None` if it should be asked again.
    pub fn answer(&mut self, request: Request) -> Option<Answer> {
        let (folder, is_loading) =
            (format!("/proc/{}", request.through.0), request.loading_at.is_some());
        let maps = fs::read(format!("{folder}/maps"));
        let found = match maps.as_deref().map(|maps| (arena_in(maps), maps.is_empty())) {
            Ok((Some((addresses, inode)), _)) => self.reach(&folder, &addresses, inode),
            _ if !is_loading => return Some(Ok(None)),
            Ok((None, false)) => Err(Refusal::NotReady),
            _ => Err(Refusal::Unreachable),
        };
        let is_early = request.loading_at.is_some_and(|at| node_now() < at + HANDSHAKE_LIMIT);
        let status = proc::status(request.pid);
        let cause = match (found, &status) {
            (Ok(source), Some(status)) => {
                let own_pid = proc::innermost(&status.nstgid).unwrap_or(request.pid.0 as u32);
                return Some(Ok(Some(Found { source, parent: Pid(status.ppid), own_pid })));
            }
            _ if proc::living(request.pid).is_none() => {
                "it exited before the agent could read them"
            }
            (Err(Refusal::NotReady), _) if is_early => return None,
            (Err(Refusal::NotReady), _) => {
                "it could not make its shared memory; check its `ulimit -f`, `-v` and `-n`"
            }
            (Err(Refusal::Alien), _) => {
                "it has the ITT library of another fleetprof; restart it with this one's"
            }
            (Err(Refusal::Taken), _) => "another recording was reading them",
            _ => {
                "the agent may not open its shared memory, or it has closed the descriptor; run the \
                 agent as root"
            }
        };
        let name = status.map_or("a process".into(), |status| status.name);
        Some(Err(format!("the ITT calls of {name} were ignored, because {cause}")))
    }

    fn reach(&mut self, folder: &str, addresses: &str, inode: u64) -> Result<Arc<Source>, Refusal> {
        if let Some(known) = self.by_inode.get(&inode).and_then(Weak::upgrade) {
            return Ok(known);
        }
        let is_arena = |link: &String| {
            fs::read_link(link).is_ok_and(|target| is_arena_name(&target.to_string_lossy()))
        };
        let descriptors = proc::numbers_in(&format!("{folder}/fd"));
        let links = descriptors.map(|number| format!("{folder}/fd/{number}")).filter(is_arena);
        // Only a privileged agent can follow this one, which is all that a daemon may have left.
        let mut links = links.chain([format!("{folder}/map_files/{addresses}")]);
        let file = links.find_map(|link| Source::open(&link, inode)).ok_or(Refusal::Unreachable)?;
        let source = Arc::new(Source::map(file, self.ticket)?);
        self.by_inode.retain(|_, source| source.strong_count() > 0);
        self.by_inode.insert(inode, Arc::downgrade(&source));
        Ok(source)
    }
}

fn is_arena_name(path: &str) -> bool {
    let name = path.strip_prefix("/memfd:").and_then(|rest| rest.split(' ').next());
    name == ARENA_NAME.to_str().ok()
}

/// Its addresses as `map_files` writes them, and its inode.
fn arena_in(maps: &[u8]) -> Option<(String, u64)> {
    String::from_utf8_lossy(maps).lines().filter(|line| line.contains("/memfd:")).find_map(|line| {
        let [addresses, _, _, _, inode, path, ..] = Vec::from_iter(line.split_whitespace())[..]
        else {
            return None;
        };
        let addresses = Vec::from_iter(addresses.split('-').map(|it| it.trim_start_matches('0')));
        is_arena_name(path).then_some((addresses.join("-"), inode.parse().ok()?))
    })
}
