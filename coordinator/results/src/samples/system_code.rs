//! Tells a program's own code from that of the kernel, libc and a language's runtime.

use crate::tables::{FrameRow, KERNEL_MODULE};

const SYSTEM_MODULES: [&str; 9] = [
    KERNEL_MODULE,
    "[vdso]",
    "libc.",
    "libc-",
    "libpthread",
    "ld-",
    "libstdc++",
    "libc++",
    "libgomp",
];
const SYSTEM_PREFIXES: [&str; 6] = ["std::", "<std::", "core::", "parking_lot", "__", "pthread_"];

/// A static program has libc's functions as its own.
const BLOCKING_CALLS: &str = "accept accept4 clock_nanosleep connect epoll_pwait epoll_wait fcntl fdatasync \
    fgets flock fread fsync futex_wait fwrite nanosleep open pause poll ppoll pread pselect pwrite read readv recv \
    recvfrom recvmsg select sem_timedwait sem_wait send sendmsg sendto sigsuspend sigtimedwait sigwait sleep \
    syscall usleep wait wait4 waitid waitpid write writev";

/// Every program runs such code, so it says little until its caller is known.
pub fn is_system(frame: &FrameRow) -> bool {
    // gfortran names the procedures of a module `__module_MOD_name`.
    SYSTEM_MODULES.iter().any(|start| frame.module.starts_with(start))
        || SYSTEM_PREFIXES
            .iter()
            .any(|start| frame.function.starts_with(start) && !frame.function.contains("_MOD_"))
        || BLOCKING_CALLS.split(' ').any(|call| call == &*frame.function)
}
