//! Reduces a stack to its site: the program's own frames, and the call that it has made from them.

use std::cell::RefCell;
use std::rc::Rc;

use fleetprof_results::libraries::is_python_interpreter;
use fleetprof_results::tables::FrameRow;
use rustc_hash::FxHashMap;

use crate::detect::stack_traits::{BlockReason, StackTraits};
use crate::detect::waiting::{ParallelRuntime, runtime_of, waiting_runtimes};
use crate::model::samples::{Owner, Stacks, owner};

/// The Python frames outside these functions are not the process's own: a forked worker has its
/// parent's, and a helper has the line that started it.
const WORKER_STARTS: [(&str, &str); 3] = [
    ("multiprocessing/process.py", "_bootstrap"),
    ("multiprocessing/resource_tracker.py", "main"),
    ("multiprocessing/forkserver.py", "main"),
];

/// Where the JVM waits to enter a `synchronized` block, on a condition variable.
const JAVA_MONITOR: &str = "ObjectMonitor::enter";

const TORCH_DECORATORS: &str = "torch/distributed/c10d_logger.py";
const DATA_LOADER: &str = "torch/utils/data/";
const DATA_FETCHER: &str = "torch/utils/data/_utils/fetch.py";

/// A host waits for its GPU in any call of these, such as a copy or a launch into a full queue.
const GPU_DRIVERS: [&str; 3] = ["libcuda.", "libcudart", "libamdhip64"];

/// Python's events, queues and joins all wait on a lock, from this file.
const PYTHON_CONDITIONS: &str = "threading.py";

/// Parts of the names of MPI's calls that return at once, and so are called in a loop.
const POLLING_CALLS: [&str; 4] =
    ["mpi_test", "mpi_iprobe", "mpi_improbe", "mpi_request_get_status"];

const COPYING_CALLS: [&str; 3] = ["memcpy", "memmove", "process_vm_"];

#[derive(Clone, Copy, PartialEq, Eq)]
enum Role {
    Own,
    Library,
    System,
    Runtime(ParallelRuntime),
}

fn role(frame: &FrameRow) -> Role {
    let has_source = frame.line.is_some()
        && frame.file.as_ref().is_some_and(|file| {
            !file.starts_with("/usr/include/") && !file.starts_with("/usr/lib/")
        });
    // CPython's own extension modules may have debug info, as conda's do.
    let is_builtin = frame.module.contains(".cpython-")
        && frame.file.as_ref().is_some_and(|file| file.contains("Modules/"));
    let is_startup =
        matches!(&*frame.function, "_start" | "call_stub") || frame.function.ends_with("@plt");
    match (runtime_of(frame).filter(|runtime| runtime.spans_members()), owner(frame)) {
        (Some(runtime), _) => Role::Runtime(runtime),
        _ if GPU_DRIVERS.iter().any(|name| frame.module.starts_with(name)) => {
            Role::Runtime(ParallelRuntime::Gpu)
        }
        (_, Owner::Program) if frame.runtime.is_some() && !is_startup => Role::Own,
        _ if is_startup || is_builtin || is_python_interpreter(&frame.module) => Role::System,
        _ if &*frame.module == TORCH_DECORATORS => Role::System,
        (_, Owner::Program) if frame.module.starts_with('[') => Role::System,
        (_, Owner::Program) if has_source || !frame.module.contains(".so") => Role::Own,
        (_, Owner::Program | Owner::Package) => Role::Library,
        _ => Role::System,
    }
}

pub struct Site<'a> {
    /// Equal for stacks that have the same `path` and `callee`.
    pub id: usize,
    /// Innermost first.
    pub frames: Vec<&'a FrameRow>,
    /// The frames of the program and its libraries outside `callee`, innermost first.
    pub path: Vec<&'a FrameRow>,
    /// The program's innermost own frame in `path`, or else the innermost.
    pub caller: Option<&'a FrameRow>,
    pub has_own_frame: bool,
    /// The call into a parallel runtime, or else into the system.
    pub callee: Option<&'a FrameRow>,
    /// Set if the thread is in that runtime, and not called back from it.
    pub runtime: Option<ParallelRuntime>,
    pub waits_for_own_threads: bool,
    pub reason: BlockReason,
    pub is_parallel_io: bool,
}

impl Site<'_> {
    pub fn is_polling_call(&self) -> bool {
        let name = self.callee.map(|callee| callee.function.to_lowercase()).unwrap_or_default();
        self.runtime.is_some() && POLLING_CALLS.iter().any(|call| name.contains(call))
    }

    pub fn is_copying(&self) -> bool {
        let leaf = self.frames.iter().find(|frame| !frame.is_in_kernel());
        leaf.is_some_and(|leaf| COPYING_CALLS.iter().any(|call| leaf.function.contains(call)))
    }

    pub fn awaits_data_loader(&self) -> bool {
        !self.is_fetching() && self.frames.iter().any(|frame| frame.module.starts_with(DATA_LOADER))
    }

    /// Whether it is a data loader's worker, in the middle of a batch.
    pub fn is_fetching(&self) -> bool {
        self.frames.iter().any(|frame| &*frame.module == DATA_FETCHER)
    }

    pub fn has_user_frames(&self) -> bool {
        self.frames.iter().any(|frame| frame.runtime.is_some() || !frame.module.starts_with('['))
    }
}

/// A function, with its line or else its offset.
type Position<'a> = (&'a str, &'a str, i64);

pub struct Sites<'a> {
    stacks: &'a Stacks,
    roles: Vec<Role>,
    traits: Vec<StackTraits>,
    waits: Vec<Option<ParallelRuntime>>,
    known: RefCell<FxHashMap<usize, Rc<Site<'a>>>>,
    ids: RefCell<FxHashMap<Vec<Position<'a>>, usize>>,
}

impl<'a> Sites<'a> {
    pub fn new(stacks: &'a Stacks) -> Self {
        Self {
            stacks,
            roles: stacks.frames.iter().map(role).collect(),
            traits: StackTraits::by_stack(stacks).collect(),
            waits: waiting_runtimes(stacks, &[]),
            known: RefCell::default(),
            ids: RefCell::default(),
        }
    }

    pub fn of(&self, stack: usize) -> Rc<Site<'a>> {
        self.known.borrow_mut().entry(stack).or_insert_with(|| Rc::new(self.find(stack))).clone()
    }

    fn find(&self, stack: usize) -> Site<'a> {
        let all = self.stacks.indices(stack).iter().map(|index| *index as usize);
        let all = all.map(|index| (&self.stacks.frames[index], self.roles[index]));
        let is_worker_start = |frame: &FrameRow| {
            WORKER_STARTS.iter().any(|(module, function)| {
                *frame.module == **module && frame.function.ends_with(function)
            })
        };
        let (frames, roles): (Vec<_>, Vec<_>) =
            all.take_while(|(frame, _)| !is_worker_start(frame)).unzip();
        let entry = runtime_entry(&frames, &roles);
        // Under an interpreter, native code says less than the line that called it.
        let is_interpreted = frames.iter().any(|frame| frame.runtime.is_some());
        let is_on_path = |depth: &usize| match roles[*depth] {
            Role::Own => true,
            Role::Library => !is_interpreted || frames[*depth].runtime.is_some(),
            _ => false,
        };
        let depths =
            Vec::from_iter((entry.map_or(0, |(depth, _)| depth)..frames.len()).filter(is_on_path));
        let own = depths.iter().find(|depth| roles[**depth] == Role::Own);
        let inside = depths.first().and_then(|depth| depth.checked_sub(1));
        let callee = entry.map(|(depth, _)| depth).or(inside).map(|depth| frames[depth]);
        // What an interpreter calls for a lock is no call of the program's.
        let is_internal = |frame: &FrameRow| {
            is_interpreted && frame.runtime.is_none() && frame.function.starts_with("__")
        };
        let callee = callee.filter(|frame| !frame.is_in_kernel() && !is_internal(frame));
        let path = Vec::from_iter(depths.iter().map(|depth| frames[*depth]));
        let positions = path.iter().map(|frame| {
            (&*frame.function, &*frame.module, frame.line.unwrap_or(frame.file_offset))
        });
        let key = positions.chain(callee.map(|frame| (&*frame.function, "", 0))).collect();
        let (mut ids, traits) = (self.ids.borrow_mut(), self.traits[stack]);
        let (next_id, inner) =
            (ids.len(), &frames[..depths.first().copied().unwrap_or(frames.len())]);
        let is_condition = traits.reason == BlockReason::Lock
            && inner.iter().any(|frame| &*frame.module == PYTHON_CONDITIONS);
        let is_on_gpu = roles.contains(&Role::Runtime(ParallelRuntime::Gpu));
        Site {
            id: *ids.entry(key).or_insert(next_id),
            caller: own.or(depths.first()).map(|depth| frames[*depth]),
            has_own_frame: own.is_some(),
            path,
            callee,
            runtime: entry
                .map(|(_, runtime)| if is_on_gpu { ParallelRuntime::Gpu } else { runtime }),
            waits_for_own_threads: self.waits[stack] == Some(ParallelRuntime::OpenMp),
            reason: match () {
                () if is_condition => BlockReason::Condition,
                () if inner.iter().any(|frame| frame.function.starts_with(JAVA_MONITOR)) => {
                    BlockReason::Lock
                }
                () => traits.reason,
            },
            is_parallel_io: traits.is_parallel_io,
            frames,
        }
    }
}

/// The depth of the call by which the program has entered the innermost parallel runtime.
fn runtime_entry(frames: &[&FrameRow], roles: &[Role]) -> Option<(usize, ParallelRuntime)> {
    let runtime_at = |depth: usize| {
        if let Role::Runtime(runtime) = roles[depth] { Some((depth, runtime)) } else { None }
    };
    let (innermost, _) = (0..roles.len()).find_map(runtime_at)?;
    let caller = (innermost..roles.len()).find(|depth| roles[*depth] == Role::Own);
    let entry = (innermost..caller.unwrap_or(roles.len())).rev().find_map(runtime_at)?;
    // A runtime that is linked statically has many functions that look like the program's.
    let module =
        caller.map(|depth| &frames[depth].module).filter(|own| **own != frames[entry.0].module);
    let is_called_back = (0..innermost)
        .any(|depth| roles[depth] == Role::Own && Some(&frames[depth].module) == module);
    (!is_called_back).then_some(entry)
}
