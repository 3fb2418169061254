//! Starting and becoming programs without leaving a trace of fleetprof on them.

#![expect(unsafe_code)]

use std::io;
use std::mem::zeroed;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::thread::{CpuSet, sched_setaffinity};

use crate::proc::numbers_in;

static WAS_SIGPIPE_IGNORED: AtomicBool = AtomicBool::new(false);

/// Runs before Rust's own start-up, which ignores SIGPIPE and keeps no note of how it was.
#[used]
#[unsafe(link_section = ".init_array")]
static NOTE_SIGPIPE: extern "C" fn() = {
    extern "C" fn note() {
        // SAFETY: with no new action the call only fills in `found`, which is plain data.
        let found = unsafe {
            let mut found: libc::sigaction = zeroed();
            libc::sigaction(libc::SIGPIPE, null(), &mut found);
            found
        };
        WAS_SIGPIPE_IGNORED.store(found.sa_sigaction == libc::SIG_IGN, Ordering::Relaxed);
    }
    note
};

/// Returns only if that fails.
pub fn become_program(command: &mut Command) -> io::Error {
    if WAS_SIGPIPE_IGNORED.load(Ordering::Relaxed) {
        // SAFETY: ignoring a signal installs no handler.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGPIPE, libc::SIG_IGN);
                Ok(())
            })
        };
    }
    command.exec()
}

/// Makes the child start through `fork`. glibc's `posix_spawn` would leave its own two signals
/// ignored there, and in every program that the child runs.
pub fn keep_signal_dispositions(command: &mut Command) -> &mut Command {
    // SAFETY: the closure does nothing.
    unsafe { command.pre_exec(|| Ok(())) }
}

/// Batch systems send these to all of a job's steps or processes, to warn of its time limit.
pub fn ignore_job_warnings() {
    for signal in [libc::SIGHUP, libc::SIGQUIT, libc::SIGUSR1, libc::SIGUSR2] {
        // SAFETY: ignoring a signal installs no handler.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

/// Starts a process that is not our child, in a session of its own and free to use any CPU.
pub fn spawn_detached(command: &mut Command) -> io::Result<()> {
    let mut every_cpu = CpuSet::new();
    (0..CpuSet::MAX_CPU).for_each(|cpu| every_cpu.set(cpu));
    // SAFETY: each call is async-signal-safe, and the signal set is plain data.
    unsafe {
        command.pre_exec(move || {
            libc::setsid();
            // The kernel keeps it to the CPUs of its cpuset.
            let _ = sched_setaffinity(None, &every_cpu);
            ignore_job_warnings();
            libc::sigprocmask(libc::SIG_SETMASK, &zeroed(), null_mut());
            match libc::fork() {
                0 => Ok(()),
                ..0 => Err(io::Error::last_os_error()),
                _ => libc::_exit(0),
            }
        })
    };
    // With SIGCHLD ignored there is nothing to wait for.
    command.spawn().map(|mut parent| drop(parent.wait()))
}

/// A launcher waits for the pipes and sockets that it gave its rank. Call this before any is opened.
pub fn close_inherited_descriptors() {
    for descriptor in Vec::from_iter(numbers_in("/proc/self/fd").filter(|it| *it > 2)) {
        // SAFETY: nothing in this process owns a descriptor yet.
        unsafe { libc::close(descriptor) };
    }
}
