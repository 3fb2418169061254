//! Facts and limits of this machine.

use std::fs;
use std::os::unix::fs::MetadataExt;

use anyhow::{Context, Result};
use fleetprof_shared::clock::boot_id;
use fleetprof_shared::messages::NodeFacts;
use fleetprof_shared::names::host_name;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::events::CpuInfo;
use crate::proc::numbers_in;

const CPU_FOLDER: &str = "/sys/devices/system/cpu";

/// For the spool, the connection, and the binaries that are held open.
const SPARE_DESCRIPTORS: usize = 200;

pub fn facts() -> NodeFacts {
    let cpu_model =
        fs::read_to_string("/proc/cpuinfo").ok().and_then(|text| CpuInfo(text).model_name());
    NodeFacts {
        host: host_name(),
        cpu_model: cpu_model.unwrap_or_default(),
        cpus: online_cpus().map_or(0, |cpus| cpus.len() as u32),
        kernel: rustix::system::uname().release().to_string_lossy().into_owned(),
        boot_id: boot_id(),
    }
}

/// Every CPU that a target could run on. Their numbers can have gaps, and our own affinity says
/// nothing about the target's.
pub fn online_cpus() -> Result<Vec<u16>> {
    cpu_list("online")
}

/// With those that are offline.
pub fn present_cpus() -> Result<Vec<u16>> {
    cpu_list("present")
}

/// Changes each time that the CPU comes online, since the kernel then makes this folder anew.
pub fn cpu_incarnation(cpu: u16) -> Option<u64> {
    Some(fs::metadata(format!("{CPU_FOLDER}/cpu{cpu}/topology")).ok()?.ino())
}

fn cpu_list(name: &str) -> Result<Vec<u16>> {
    let path = format!("{CPU_FOLDER}/{name}");
    let list =
        fs::read_to_string(&path).with_context(|| format!("cannot read {path}; mount /sys"))?;
    parse_cpu_list(&list)
        .with_context(|| format!("{path} holds {list:?}, which is no list of CPUs"))
}

pub fn parse_cpu_list(list: &str) -> Option<Vec<u16>> {
    let mut cpus = Vec::new();
    for range in list.trim().split(',') {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        cpus.extend(first.parse::<u16>().ok()?..=last.parse().ok()?);
    }
    Some(cpus)
}

/// The value of `kernel.NAME`.
pub fn kernel_setting(name: &str) -> Option<i64> {
    fs::read_to_string(format!("/proc/sys/kernel/{name}")).ok()?.trim().parse().ok()
}

/// We hold events for each CPU and thread, and every binary seen. Returns the limit that commands should get.
pub fn raise_file_limit() -> Rlimit {
    let original = getrlimit(Resource::Nofile);
    // If this fails, the open that runs out says so.
    let _ = setrlimit(Resource::Nofile, Rlimit { current: original.maximum, ..original });
    original
}

/// The number needed and the limit, if so many more would leave too few.
pub fn lacks_descriptors(more: usize) -> Option<(usize, u64)> {
    let needed = numbers_in("/proc/self/fd").count() + more + SPARE_DESCRIPTORS;
    let limit = getrlimit(Resource::Nofile).current?;
    (limit < needed as u64).then_some((needed, limit))
}

/// glibc otherwise keeps what a recording has freed, for as long as the agent runs.
#[allow(unsafe_code)]
pub fn give_back_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and may be called from any thread.
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The CPU time of the calling thread.
pub fn thread_cpu_ns() -> u64 {
    let spent = rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime);
    (spent.tv_sec * 1_000_000_000 + spent.tv_nsec) as u64
}

pub fn process_cpu() -> std::time::Duration {
    let spent = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime);
    spent.try_into().unwrap_or_default()
}

/// Gives the CPU time of the calling thread in instalments.
#[derive(Default)]
pub struct CpuMeter(u64);

impl CpuMeter {
    pub fn since_last_ns(&mut self) -> u64 {
        let now = thread_cpu_ns();
        now - std::mem::replace(&mut self.0, now)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cpu_numbers_may_have_gaps() {
        assert_eq!(parse_cpu_list("0,2-4,9\n"), Some(vec![0, 2, 3, 4, 9]));
        assert_eq!(parse_cpu_list(""), None);
    }
}
