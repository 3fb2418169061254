//! Whether the ranks exchange any data. A rank spins alike in a long transfer and in a deadlock.

use std::fs::{self, File};
use std::hash::BuildHasher;
use std::os::unix::fs::FileExt;

use fleetprof_core::batch::{MetricValue, Pid, SHARED_MEMORY_TRAFFIC, SOCKET_TRAFFIC, Tid};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::connections::{socket_inodes, sockets_in};
use super::network::by_namespace;
use crate::collect::metrics::readings::Readings;
use crate::collect::metrics::source::{Machine, Source};
use crate::host::memory::{TaskFile, open_task_file};
use crate::host::proc::{live_stat, shared_memory};

/// The headers of a segment's queues come first, and every message changes one.
const PAGES_PER_SEGMENT: usize = 32;
const MAX_SEARCHED_PAGES: u64 = 2048;
const MAX_PAGES: usize = 8192;

/// How many of the processes that map a segment are searched. Each has touched other pages.
const READERS_PER_SEGMENT: u32 = 8;

const IS_PRESENT: u64 = 1 << 63;

/// A process and an address.
type Page = (Pid, u64);

#[derive(Default)]
pub struct Traffic {
    /// The bytes that each socket had sent, by inode. `None` until they are first read.
    sent: Option<FxHashMap<u64, u64>>,
    pages: Option<FxHashMap<Page, u64>>,
    /// A page that has changed before, with its hash. While it goes on changing, nothing else is read.
    busy_page: Option<(Page, u64)>,
}

impl Source for Traffic {
    fn read(&mut self, machine: &Machine, out: &mut Readings) {
        let has_ranks = machine.busiest.iter().any(|process| process.rank.is_some());
        let processes =
            machine.busiest.iter().filter(|process| process.rank.is_some() == has_ranks);
        let pids = Vec::from_iter(
            processes.map(|process| process.pid).filter(|pid| live_stat(*pid).is_some()),
        );
        let is_changed = |(page, before): (Page, u64)| {
            let hash = hash_of(&open_task_file(page.0, Tid(page.0.0), TaskFile::Memory)?, page.1)?;
            (hash != before).then_some((page, hash))
        };
        self.busy_page = self.busy_page.and_then(is_changed);
        if self.busy_page.is_some() || pids.is_empty() {
            (self.sent, self.pages) = (None, None);
            return out.add(
                SHARED_MEMORY_TRAFFIC,
                "",
                self.busy_page.map(|_| MetricValue::Increase(1)),
            );
        }
        let sent = sent_bytes(machine, &pids);
        let increase = |before: FxHashMap<u64, u64>| {
            let more = sent
                .iter()
                .map(|(inode, now)| now.saturating_sub(*before.get(inode).unwrap_or(&0)));
            MetricValue::Increase(more.sum())
        };
        out.add(SOCKET_TRAFFIC, "", self.sent.take().map(increase));
        // Only a launcher's ranks send messages through shared memory.
        let pages = if has_ranks { shared_pages(&pids) } else { Some(FxHashMap::default()) };
        if let Some((before, now)) = self.pages.as_ref().zip(pages.as_ref()) {
            let changed =
                now.iter().filter(|(page, hash)| before.get(page).is_some_and(|old| old != *hash));
            self.busy_page = changed.map(|(page, hash)| (*page, *hash)).min();
            // No reading tells the analysis that silence here proves nothing.
            let is_known = self.busy_page.is_some()
                || !pids.first().is_some_and(|pid| uses_uncounted_fabric(*pid));
            out.add(
                SHARED_MEMORY_TRAFFIC,
                "",
                is_known.then(|| MetricValue::Increase(self.busy_page.is_some().into())),
            );
        }
        (self.sent, self.pages) = (Some(sent), pages);
    }

    fn rest(&mut self) {
        *self = Self::default();
    }

    /// A stall is found only once a whole reading lies within it.
    fn rest_per_cost(&self) -> u32 {
        1000
    }
}

/// Slingshot, Aries and EFA bypass the kernel, and have none of InfiniBand's port counters.
fn uses_uncounted_fabric(pid: Pid) -> bool {
    let files = fs::read_dir(format!("/proc/{}/fd", pid.0)).into_iter().flatten().flatten();
    let has_counters = || {
        fs::read_dir("/sys/class/infiniband")
            .into_iter()
            .flatten()
            .flatten()
            .any(|device| device.path().join("ports/1/counters/port_xmit_data").exists())
    };
    files.filter_map(|file| fs::read_link(file.path()).ok()).any(|path| {
        let path = path.to_string_lossy();
        path.starts_with("/dev/cxi")
            || path.starts_with("/dev/kgni")
            || (path.starts_with("/dev/infiniband/uverbs") && !has_counters())
    })
}

fn sent_bytes(machine: &Machine, pids: &[Pid]) -> FxHashMap<u64, u64> {
    let own = FxHashSet::from_iter(pids.iter().flat_map(|pid| socket_inodes(*pid)));
    let namespaces = by_namespace(machine).filter(|_| !own.is_empty());
    let sockets =
        namespaces.flat_map(|(namespace, all)| sockets_in(machine, &namespace, all[0].pid));
    let sockets = sockets.filter(|socket| own.contains(&socket.inode));
    sockets.map(|socket| (socket.inode, socket.acknowledged_bytes)).collect()
}

/// Hashes of the pages that are in memory, since reading any other would allocate it. `None` if a
/// process has shared memory that the agent may not read.
fn shared_pages(pids: &[Pid]) -> Option<FxHashMap<Page, u64>> {
    let (mut hashes, mut seen) = (FxHashMap::default(), FxHashSet::default());
    let (mut readers, page_bytes) = (FxHashMap::<_, u32>::default(), procfs::page_size());
    for &pid in pids {
        let maps = fs::read(format!("/proc/{}/maps", pid.0)).unwrap_or_default();
        let mut segments = Vec::from_iter(shared_memory(&maps));
        segments.retain(|segment| {
            let count = readers.entry(segment.file).or_default();
            *count += 1;
            *count <= READERS_PER_SEGMENT
        });
        if segments.is_empty() {
            continue;
        }
        let memory = open_task_file(pid, Tid(pid.0), TaskFile::Memory)?;
        let page_map = File::open(format!("/proc/{}/pagemap", pid.0)).ok()?;
        for segment in segments {
            let count = ((segment.end - segment.start) / page_bytes).min(MAX_SEARCHED_PAGES);
            let mut entries = vec![0; count as usize * 8];
            page_map.read_exact_at(&mut entries, segment.start / page_bytes * 8).ok()?;
            let entries = entries.as_chunks().0.iter().map(|entry| u64::from_ne_bytes(*entry));
            let present = entries.zip(0..).filter(|(entry, _)| entry & IS_PRESENT != 0);
            for offset in present.map(|(_, index)| index * page_bytes).take(PAGES_PER_SEGMENT) {
                if hashes.len() < MAX_PAGES
                    && seen.insert((segment.file, segment.offset.0 + offset))
                {
                    let address = segment.start + offset;
                    hashes.extend(hash_of(&memory, address).map(|hash| ((pid, address), hash)));
                }
            }
        }
    }
    Some(hashes)
}

fn hash_of(memory: &File, address: u64) -> Option<u64> {
    let mut bytes = vec![0; procfs::page_size() as usize];
    memory.read_exact_at(&mut bytes, address).ok().map(|()| FxBuildHasher.hash_one(&bytes))
}
