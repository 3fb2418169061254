//! The [`Host`] of a live recording.

use std::cell::RefCell;
use std::fs::{self, File};
use std::io::BufReader;
use std::sync::{Arc, Mutex, Weak};

use anyhow::{Result, ensure};
use fleetprof_core::batch::{Pid, Tid};
use fleetprof_core::clock::node_now;
use fleetprof_core::sync::lock;
use fleetprof_core::time::NodeTime;
use fleetprof_stacks::{
    BinaryFile, ContainerInfo, Host, JitDumpFile, KernelSymbols, LauncherInfo, MemoryMap,
    MmapEvent, OpenedFile, PerfMapFile, Poller, ProcInfo, StackWatch, TargetOrigin,
};
use itertools::Itertools;

use super::containers::Containers;
use super::files::{MappedBinary, open_binary, open_embedded};
use super::jit_dump::open_jit_dump;
use super::memory::{TaskFile, open_task_file, refusal};
use super::node_options::is_node_name;
use super::perf_map::LivePerfMap;
use super::polling::Polling;
use super::proc::{
    affinity, program_name, read_memory_map, read_process, read_process_without_maps,
};
use super::rank::launcher_of;
use super::stack_watcher::StackWatcher;
use super::unresponsive::Unresponsive;

/// Reading kallsyms costs as much as 20,000 samples, so all recordings share the result for as
/// long as the same kernel modules are loaded.
static KERNEL_SYMBOLS: Mutex<Option<Arc<KernelSymbols>>> = Mutex::new(None);

pub struct LiveHost {
    containers: RefCell<Containers>,
    watcher: StackWatcher,
    pub polling: Polling,
    /// What is not to be read. Only a stack dump looks for such things.
    pub unresponsive: RefCell<Unresponsive>,
    is_job: bool,
}

impl LiveHost {
    pub fn new(origin: &TargetOrigin) -> Self {
        let fixed = |container| Containers::Fixed(ContainerInfo { container, pod: None });
        let containers = match origin {
            TargetOrigin::Launched(_) | TargetOrigin::Job => fixed(None),
            TargetOrigin::Cpus { container: Some(name) } => fixed(Some(name.as_str().into())),
            _ => Containers::ByProcess(Default::default()),
        };
        Self {
            containers: containers.into(),
            watcher: StackWatcher::default(),
            polling: Polling::default(),
            unresponsive: RefCell::default(),
            is_job: matches!(origin, TargetOrigin::Job),
        }
    }

    fn responsive(&self, pid: Pid) -> Option<Pid> {
        (!self.unresponsive.borrow().has_process(pid)).then_some(pid)
    }
}

impl Host for LiveHost {
    fn now(&self) -> NodeTime {
        node_now()
    }

    /// The width of an aarch64 address depends on how the kernel was built, but the kernel always
    /// puts a program's name near the top of its address space.
    fn address_mask(&self) -> u64 {
        let unused_bits = (rustix::param::linux_execfn().as_ptr().addr() as u64).leading_zeros();
        if cfg!(target_arch = "aarch64") { u64::MAX >> unused_bits } else { u64::MAX }
    }

    fn open_binary(&self, mmap: MmapEvent<'_>) -> Result<Option<OpenedFile>> {
        ensure!(
            !self.unresponsive.borrow().has_file(mmap.mapping),
            "its file system does not answer"
        );
        open_binary(mmap)
    }

    fn open_embedded(&self, mmap: MmapEvent<'_>, starts: &[u64]) -> Option<OpenedFile> {
        open_embedded(mmap, starts)
    }

    fn load_binary(&self, mmap: MmapEvent<'_>, opened: Result<OpenedFile>) -> Box<dyn BinaryFile> {
        Box::new(MappedBinary::new(mmap, opened))
    }

    fn kernel_symbols(&self) -> Arc<KernelSymbols> {
        let modules = fs::read_to_string("/proc/modules").unwrap_or_default();
        let mut cached = lock(&KERNEL_SYMBOLS);
        cached.take_if(|symbols| symbols.is_empty() || !symbols.has_modules(&modules));
        let parse = |file| KernelSymbols::parse(BufReader::with_capacity(1 << 16, file), &modules);
        let read = || Arc::new(File::open("/proc/kallsyms").map(parse).unwrap_or_default());
        cached.get_or_insert_with(read).clone()
    }

    fn perf_map(&self, pid: Pid) -> Option<Box<dyn PerfMapFile>> {
        let map = LivePerfMap::find(pid)?;
        let is_node = program_name(pid).is_some_and(|name| is_node_name(name.as_bytes()));
        Some(Box::new(if is_node { map.dated_by(&self.polling) } else { map }))
    }

    fn jit_dump(&self, mmap: MmapEvent<'_>) -> Result<Box<dyn JitDumpFile>> {
        open_jit_dump(mmap)
    }

    fn process(&self, pid: Pid) -> Option<ProcInfo> {
        if self.responsive(pid).is_some() {
            read_process(pid)
        } else {
            read_process_without_maps(pid)
        }
    }

    fn launcher(&self, pid: Pid) -> Option<LauncherInfo> {
        launcher_of(self.responsive(pid)?)
    }

    fn container(&self, pid: Pid) -> Option<ContainerInfo> {
        self.containers.borrow_mut().info_of(pid)
    }

    /// The cpuset need not be read, since a thread's affinity is always within it.
    fn allowed_cpus(&self, threads: &[Tid]) -> Option<u32> {
        let masks = threads.iter().copied().filter_map(affinity).dedup();
        Some(masks.flatten().unique().count() as u32).filter(|count| *count > 0)
    }

    fn memory_map(&self, pid: Pid, tid: Tid) -> Option<MemoryMap> {
        read_memory_map(self.responsive(pid)?, tid)
    }

    fn open_memory(&self, pid: Pid, tid: Tid) -> Option<File> {
        open_task_file(self.responsive(pid)?, tid, TaskFile::Memory)
    }

    fn memory_refusal(&self, pid: Pid) -> Option<String> {
        refusal(pid, self.is_job)
    }

    fn watch_stack(&self, memory: File, watch: &Arc<Mutex<StackWatch>>) {
        self.watcher.add(memory, watch);
    }

    fn start_polling(&self, poller: Weak<dyn Poller>) {
        self.polling.add(poller);
    }
}
