//! Tells work from waiting. A rank that waits for a slow one spins, and so looks just as busy.

use serde::Serialize;

use crate::samples::{Pattern, Stacks, is_system};
use crate::tables::FrameRow;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub enum Runtime {
    #[serde(rename = "MPI")]
    Mpi,
    #[serde(rename = "OpenMP")]
    OpenMp,
    #[serde(rename = "NCCL")]
    Nccl,
    Gloo,
    /// A host that waits for its GPU, which is where it waits for NCCL's kernels too.
    #[serde(rename = "GPU")]
    Gpu,
    /// The functions of `--waiting`.
    #[serde(rename = "named")]
    Named,
}

/// How its modules' names begin, and how its functions' names do where it is linked in statically.
const SIGNS: [(Runtime, &str, &str); 5] = [
    (
        Runtime::Mpi,
        "libmpi. libmpi_ libmpich libmpifort libmpicxx libopen-pal libopen-rte libmca_ mca_ libpmi \
         libucp. libuct libucs. libucc. libfabric libpsm libhcoll",
        "MPI_ PMPI_ MPIR_ MPID ompi_ opal_ pmpi_ mpi_wait mpi_barrier_ mpi_allreduce_ mpi_recv_ \
         c10d::ProcessGroupMPI",
    ),
    (Runtime::OpenMp, "libgomp libomp. libomp- libiomp libnvomp", "GOMP_ gomp_ __kmp kmp_flag"),
    (Runtime::Nccl, "libnccl librccl", "nccl pnccl c10d::ProcessGroupNCCL"),
    (Runtime::Gloo, "libgloo", "gloo:: c10d::ProcessGroupGloo"),
    (
        Runtime::Gpu,
        "",
        "cuStreamSynchronize cuCtxSynchronize cuEventSynchronize cudaStreamSynchronize \
         cudaDeviceSynchronize cudaEventSynchronize hipStreamSynchronize hipDeviceSynchronize \
         hipEventSynchronize",
    ),
];

impl Runtime {
    pub fn name(self) -> &'static str {
        ["MPI", "OpenMP", "NCCL", "Gloo", "GPU synchronization", "the --waiting functions"]
            [self as usize]
    }

    /// Whether a member may be waiting for another, and not for a thread of its own.
    pub fn spans_members(self) -> bool {
        self != Self::OpenMp
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Program,
    System,
    Runtime(Runtime),
}

fn role(frame: &FrameRow, named: &[Pattern]) -> Role {
    let begins =
        |name: &str, starts: &str| starts.split_whitespace().any(|it| name.starts_with(it));
    // An unnamed frame's name begins with its module's, which may be that of a program.
    let function = frame.function.strip_prefix("void ").unwrap_or(&frame.function);
    let function = if function.contains("+0x") { "" } else { function };
    let sign = SIGNS.iter().find(|it| begins(&frame.module, it.1) || begins(function, it.2));
    match sign {
        _ if named.iter().any(|pattern| pattern.matches(&frame.function)) => {
            Role::Runtime(Runtime::Named)
        }
        Some((runtime, ..)) => Role::Runtime(*runtime),
        None if is_system(frame) => Role::System,
        None => Role::Program,
    }
}

/// For each stack, the runtime that it waits in, or `None` if it is work.
pub fn runtimes(stacks: &Stacks, named: &[Pattern]) -> Vec<Option<Runtime>> {
    let roles = Vec::from_iter(stacks.frames.iter().map(|frame| role(frame, named)));
    let of_stack = |stack| {
        let mut is_under_program = false;
        for place in stacks.places(stack) {
            match roles[*place as usize] {
                Role::System => {}
                Role::Program => is_under_program = true,
                // OpenMP also calls the program's own work, so it counts only with none inside it.
                Role::Runtime(Runtime::OpenMp) if is_under_program => {}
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
    fn runtime_of(stack: &str) -> Option<Runtime> {
        let frame = |text: &str| {
            let (module, function) = text.split_once(':').unwrap();
            FrameRow { module: module.into(), function: function.into(), ..FrameRow::default() }
        };
        let frames = Vec::from_iter(stack.split(' ').map(frame));
        let places = (0..frames.len() as u32).collect();
        runtimes(&Stacks::new(frames, [places]), &["my_barrier*".into()])[0]
    }

    #[test]
    fn waiting_is_known_by_module_and_by_ancestor() {
        for (stack, runtime) in [
            ("mca_btl_vader.so:mca_btl_vader.so+0x4f10", Runtime::Mpi),
            (
                "[kernel]:schedule libc.so.6:sched_yield libopen-pal.so.40:opal_progress",
                Runtime::Mpi,
            ),
            ("app:poll_queue app:PMPI_Allreduce app:main", Runtime::Mpi),
            (
                "libmpich.so.12:libmpich.so.12+0x99 app:f._omp_fn.0 libgomp.so.1:GOMP_parallel",
                Runtime::Mpi,
            ),
            ("libc.so.6:syscall libgomp.so.1:libgomp.so.1+0x1f0 app:f._omp_fn.0", Runtime::OpenMp),
            ("app:__kmp_hardware_timestamp app:__kmp_fork_barrier", Runtime::OpenMp),
            ("libcuda.so.1:libcuda.so.1+0x20 libnccl.so.2:ncclProxyProgress", Runtime::Nccl),
            ("libtorch_cpu.so:memcpy libtorch_cpu.so:gloo::allreduce python3:main", Runtime::Gloo),
            ("libcuda.so.1:libcuda.so.1+0x20 libcudart.so.12:cudaStreamSynchronize", Runtime::Gpu),
            ("app:pause_cpu app:my_barrier_wait app:main", Runtime::Named),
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
            "libmpfr.so.6:mpfr_mul mpi_app:mpi_setup_grid",
        ] {
            assert_eq!(runtime_of(stack), None, "{stack}");
        }
    }
}
