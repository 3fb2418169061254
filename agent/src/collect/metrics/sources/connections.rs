//! Each process's TCP connections to other hosts, summed for each pair of addresses.

use std::cmp::Reverse;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::path::{Path, PathBuf};

use fleetprof_core::batch::Pid;
use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};
use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

use super::network::{by_namespace, namespace, tcp_counter};
use crate::collect::metrics::readings::Readings;
use crate::collect::metrics::source::{Machine, Source};
use crate::host::tcp_sockets::{TcpSocket, established_sockets};

/// Listing sockets walks the kernel's whole table, which is not worth it for less traffic.
const MIN_SEGMENTS: u64 = 10;

const MAX_PEERS: usize = 8;
const MAX_DESCRIPTORS: usize = 4096;

#[derive(Default)]
pub struct Connections {
    /// The segments that each namespace had sent at the last reading.
    sent: FxHashMap<PathBuf, u64>,
}

impl Source for Connections {
    fn read(&mut self, machine: &Machine, out: &mut Readings) {
        let before = std::mem::take(&mut self.sent);
        for (namespace, processes) in by_namespace(machine) {
            let first = processes[0].pid;
            let Some(sent) = tcp_counter(machine, &first.0.to_string(), "OutSegs") else {
                continue;
            };
            let is_quiet =
                before.get(&namespace).is_some_and(|before| sent < before + MIN_SEGMENTS);
            self.sent.insert(namespace.clone(), sent);
            if is_quiet {
                continue;
            }
            let mut sockets = sockets_in(machine, &namespace, first);
            sockets.retain(|one| {
                one.local != one.peer && !one.peer.is_loopback() && one.sent_segments > 0
            });
            for process in processes.into_iter().take_while(|_| !sockets.is_empty()) {
                out.process = Some(process);
                let inodes = socket_inodes(process.pid);
                read_process(sockets.iter().filter(|socket| inodes.contains(&socket.inode)), out);
            }
        }
    }
}

/// The sockets of a network namespace, in which `pid` runs.
pub fn sockets_in(machine: &Machine, of: &Path, pid: Pid) -> Vec<TcpSocket> {
    let is_own = namespace(machine, "self").is_some_and(|own| own == of);
    if is_own { established_sockets().ok() } else { sockets_seen_by(pid) }.unwrap_or_default()
}

/// Entering another namespace needs CAP_SYS_ADMIN. A thread of its own need not come back.
fn sockets_seen_by(pid: Pid) -> Option<Vec<TcpSocket>> {
    let namespace = File::open(format!("/proc/{}/ns/net", pid.0)).ok()?;
    let list = move || {
        move_into_link_name_space(namespace.as_fd(), Some(LinkNameSpaceType::Network)).ok()?;
        established_sockets().ok()
    };
    std::thread::Builder::new().spawn(list).ok()?.join().ok()?
}

pub fn socket_inodes(pid: Pid) -> FxHashSet<u64> {
    let entries = fs::read_dir(format!("/proc/{}/fd", pid.0)).into_iter().flatten().flatten();
    let inode = |entry: fs::DirEntry| {
        let link = entry.path().read_link().ok()?;
        link.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    entries.take(MAX_DESCRIPTORS).filter_map(inode).collect()
}

fn read_process<'a>(sockets: impl Iterator<Item = &'a TcpSocket>, out: &mut Readings) {
    let by_peer = sockets.into_group_map_by(|socket| (socket.local, socket.peer));
    let busy_ns = |sockets: &[&TcpSocket]| sockets.iter().map(|socket| socket.busy_ns).max();
    let busiest = by_peer.into_iter().sorted_by_key(|(_, sockets)| Reverse(busy_ns(sockets)));
    for ((local, peer), sockets) in busiest.take(MAX_PEERS) {
        let name = &format!("{local} to {peer}");
        let sum =
            |count: fn(&TcpSocket) -> u64| Some(sockets.iter().map(|socket| count(socket)).sum());
        out.total("tcp.sent_bytes", name, sum(|socket| socket.acknowledged_bytes));
        out.total("tcp.sent_segments", name, sum(|socket| socket.sent_segments));
        out.total("tcp.retransmits", name, sum(|socket| socket.retransmits));
        out.total("tcp.busy_ns", name, busy_ns(&sockets));
        let most_used = sockets.iter().max_by_key(|socket| socket.acknowledged_bytes);
        let rate = most_used.map(|socket| socket.delivery_bytes_per_second);
        out.level("tcp.delivery_bytes_per_second", name, rate);
        out.level("tcp.backlog_bytes", name, sum(|socket| socket.backlog_bytes));
        out.level(
            "tcp.min_round_trip_ns",
            name,
            sockets.iter().map(|socket| socket.min_round_trip_ns).min(),
        );
    }
}
