//! Classifies stacks as work or waiting. A rank that waits for a slow one spins, and so looks busy.

use fleetprof_results::tables::FrameRow;
use serde::Serialize;

use crate::model::samples::{NamePattern, Stacks, is_system};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum ParallelRuntime {
    #[serde(rename = "MPI")]
    Mpi,
    #[serde(rename = "OpenMP")]
    OpenMp,
    #[serde(rename = "NCCL")]
    Nccl,
    Gloo,
    /// The thread that called a collective of PyTorch, which its backend runs on other threads.
    #[serde(rename = "torch.distributed")]
    Torch,
    /// A host that waits for its GPU, which includes waiting for NCCL's kernels.
    #[serde(rename = "GPU")]
    Gpu,
    /// The functions of `--waiting`.
    #[serde(rename = "named")]
    Named,
}

/// Each runtime with the prefixes of its modules, and of its functions for when it is linked statically.
const SIGNATURES: [(ParallelRuntime, &str, &str); 6] = [
    (
        ParallelRuntime::Mpi,
        "libmpi. libmpi_ libmpich libmpifort libmpicxx libopen-pal libopen-rte libmca_ mca_ libpmi \
         libucp. libuct libucs. libucc. libfabric libpsm libhcoll",
        "MPI_ PMPI_ MPIR_ MPID ompi_ opal_ pmpi_ mpi_wait mpi_barrier_ mpi_allreduce_ mpi_recv_ \
         c10d::ProcessGroupMPI",
    ),
    (
        ParallelRuntime::OpenMp,
        "libgomp libomp. libomp- libiomp libnvomp",
        "GOMP_ gomp_ __kmp kmp_flag",
    ),
    (ParallelRuntime::Nccl, "libnccl librccl", "nccl pnccl c10d::ProcessGroupNCCL"),
    (ParallelRuntime::Gloo, "libgloo", "gloo:: c10d::ProcessGroupGloo"),
    (
        ParallelRuntime::Torch,
        "",
        "c10d::Work::wait c10d::Reducer::finalize_backward c10d::TCPStore",
    ),
    (
        ParallelRuntime::Gpu,
        "",
        "cuStreamSynchronize cuCtxSynchronize cuEventSynchronize cudaStreamSynchronize \
         cudaDeviceSynchronize cudaEventSynchronize hipStreamSynchronize hipDeviceSynchronize \
         hipEventSynchronize",
    ),
];

/// The file of `all_reduce`, `barrier`, `init_process_group` and the like.
const TORCH_COLLECTIVES: &str = "torch/distributed/distributed_c10d.py";

impl ParallelRuntime {
    pub fn name(self) -> &'static str {
        [
            "MPI",
            "OpenMP",
            "NCCL",
            "Gloo",
            "torch.distributed",
            "GPU synchronization",
            "the --waiting functions",
        ][self as usize]
    }

    /// Whether a wait in this runtime may be for another member, rather than for the member's own
    /// threads.
    pub fn spans_members(self) -> bool {
        self != Self::OpenMp
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Program,
    System,
    Runtime(ParallelRuntime),
}

fn role(frame: &FrameRow, named: &[NamePattern]) -> Role {
    if named.iter().any(|pattern| pattern.matches_frame(frame)) {
        return Role::Runtime(ParallelRuntime::Named);
    }
    let begins =
        |name: &str, starts: &str| starts.split_whitespace().any(|start| name.starts_with(start));
    // An unsymbolized frame is named after its module, which may be a program such as `nccl_bench`.
    let function = frame.symbol.as_ref().unwrap_or(&frame.function);
    let function = function.strip_prefix("void ").unwrap_or(function);
    let function = if function.contains("+0x") { "" } else { function };
    let signature = SIGNATURES.iter().find(|(_, modules, functions)| {
        begins(&frame.module, modules) || begins(function, functions)
    });
    match signature.filter(|_| frame.runtime.is_none()) {
        Some((runtime, ..)) => Role::Runtime(*runtime),
        None if &*frame.module == TORCH_COLLECTIVES && function != "<module>" => {
            Role::Runtime(ParallelRuntime::Torch)
        }
        None if is_system(frame) => Role::System,
        None => Role::Program,
    }
}

pub fn runtime_of(frame: &FrameRow) -> Option<ParallelRuntime> {
    if let Role::Runtime(runtime) = role(frame, &[]) { Some(runtime) } else { None }
}

/// Whether a frame belongs to a runtime through which members wait for each other.
pub fn is_in_runtime(frame: &FrameRow) -> bool {
    runtime_of(frame).is_some_and(ParallelRuntime::spans_members)
}

/// For each stack, the runtime that it waits in, or `None` if it is work.
pub fn waiting_runtimes(stacks: &Stacks, named: &[NamePattern]) -> Vec<Option<ParallelRuntime>> {
    let roles = Vec::from_iter(stacks.frames.iter().map(|frame| role(frame, named)));
    let of_stack = |stack| {
        let mut is_under_program = false;
        for frame in stacks.indices(stack) {
            match roles[*frame as usize] {
                Role::System => {}
                Role::Program => is_under_program = true,
                // OpenMP calls back into the program, so it is waiting only with no program frame
                // inside.
                Role::Runtime(ParallelRuntime::OpenMp) if is_under_program => {}
                Role::Runtime(runtime) => return Some(runtime),
            }
        }
        None
    };
    (0..stacks.count()).map(of_stack).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Frames are `module:function`, innermost first.
    fn runtime_of(stack: &str) -> Option<ParallelRuntime> {
        let frame = |text: &str| {
            let (module, function) = text.split_once(':').unwrap();
            FrameRow { module: module.into(), function: function.into(), ..FrameRow::default() }
        };
        let frames = Vec::from_iter(stack.split(' ').map(frame));
        let indices = (0..frames.len() as u32).collect();
        waiting_runtimes(&Stacks::new(frames, [indices]), &["my_barrier*".into()])[0]
    }

    #[test]
    fn waiting_is_known_by_module_and_by_ancestor() {
        for (stack, runtime) in [
            ("mca_btl_vader.so:mca_btl_vader.so+0x4f10", ParallelRuntime::Mpi),
            (
                "[kernel]:schedule libc.so.6:sched_yield libopen-pal.so.40:opal_progress",
                ParallelRuntime::Mpi,
            ),
            ("app:poll_queue app:PMPI_Allreduce app:main", ParallelRuntime::Mpi),
            (
                "libmpich.so.12:libmpich.so.12+0x99 app:f._omp_fn.0 libgomp.so.1:GOMP_parallel",
                ParallelRuntime::Mpi,
            ),
            (
                "libc.so.6:syscall libgomp.so.1:libgomp.so.1+0x1f0 app:f._omp_fn.0",
                ParallelRuntime::OpenMp,
            ),
            ("app:__kmp_hardware_timestamp app:__kmp_fork_barrier", ParallelRuntime::OpenMp),
            (
                "libcuda.so.1:libcuda.so.1+0x20 libnccl.so.2:ncclProxyProgress",
                ParallelRuntime::Nccl,
            ),
            (
                "libtorch_cpu.so:memcpy libtorch_cpu.so:gloo::allreduce python3:main",
                ParallelRuntime::Gloo,
            ),
            (
                "libcuda.so.1:libcuda.so.1+0x20 libcudart.so.12:cudaStreamSynchronize",
                ParallelRuntime::Gpu,
            ),
            (
                "libc.so.6:pthread_cond_wait libtorch_cpu.so:c10d::Work::wait",
                ParallelRuntime::Torch,
            ),
            (
                "libc.so.6:poll torch/distributed/distributed_c10d.py:barrier",
                ParallelRuntime::Torch,
            ),
            ("app:pause_cpu app:my_barrier_wait app:main", ParallelRuntime::Named),
        ] {
            assert_eq!(runtime_of(stack), Some(runtime), "{stack}");
        }
    }

    #[test]
    fn what_a_runtime_calls_back_or_only_resembles_is_work() {
        for stack in [
            "libm.so.6:exp app:f._omp_fn.0 libgomp.so.1:GOMP_parallel app:main",
            "libc.so.6:memset app:f._omp_fn.0 libgomp.so.1:libgomp.so.1+0x1f0 libc.so.6:start_thread",
            "nccl_bench:nccl_bench+0x1200",
            "torch/distributed/distributed_c10d.py:<module>",
            "libmpfr.so.6:mpfr_mul mpi_app:mpi_setup_grid",
        ] {
            assert_eq!(runtime_of(stack), None, "{stack}");
        }
    }
}
