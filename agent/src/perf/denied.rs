//! Turns a failed `perf_event_open` into its cause and its fix.

use std::io;

use fleetprof_shared::problem::Problem;

use crate::machine::kernel_setting;

pub fn is_denial(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EACCES | libc::EPERM))
}

pub fn explain(error: &io::Error, paranoid: Option<i64>) -> Problem {
    Problem::failure(match (error.raw_os_error(), paranoid) {
        // Debian and Ubuntu add levels above 2, at which CAP_PERFMON is not enough.
        (_, Some(level @ 3..)) if is_denial(error) => format!(
            "perf events are denied, because kernel.perf_event_paranoid is {level}; run \
             `sudo sysctl kernel.perf_event_paranoid=2`, or run as root (CAP_SYS_ADMIN)"
        ),
        (_, Some(level)) if is_denial(error) => format!(
            "perf events are denied although kernel.perf_event_paranoid is {level}, so a seccomp \
             filter or security module blocks perf_event_open; in a container add CAP_PERFMON \
             (`docker run --cap-add PERFMON`), and under systemd allow it in SystemCallFilter"
        ),
        (Some(libc::EMFILE | libc::ENFILE), _) => {
            "cannot open perf events for each CPU: too many open files; raise `ulimit -n`".into()
        }
        (Some(libc::ENOSYS), _) | (_, None) => format!(
            "perf events are not available ({error}); use a kernel built with CONFIG_PERF_EVENTS, \
             outside any sandbox that hides perf_event_open"
        ),
        _ => format!("cannot open a perf event: {error}; fleetprof needs Linux 4.18 or later"),
    })
}

/// For events on a cgroup or on all of a CPU, which need more privilege than those on a process.
pub fn explain_machine_wide(error: &io::Error, option: &str) -> Problem {
    match kernel_setting("perf_event_paranoid") {
        Some(level @ 1..) if is_denial(error) => Problem::failure(format!(
            "{option} is denied, because kernel.perf_event_paranoid is {level}; run as root or with \
             CAP_PERFMON, run `sudo sysctl kernel.perf_event_paranoid=0`, or use --pid or --process"
        )),
        _ if error.raw_os_error() == Some(libc::ENOENT) => Problem::failure(format!(
            "{option} needs the kernel's perf_event cgroup controller; use --pid or --process"
        )),
        level => explain(error, level),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fix_depends_on_the_level() {
        let message =
            |level| explain(&io::Error::from_raw_os_error(libc::EACCES), Some(level)).message;
        assert!(message(4).contains("is 4") && message(4).contains("perf_event_paranoid=2"));
        assert!(!message(3).contains("CAP_PERFMON"));
        assert!(message(2).contains("seccomp") && !message(2).contains("sysctl"));
    }
}
