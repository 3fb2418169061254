//! Turns a failed `perf_event_open` into its cause and its fix.

use std::io;

use fleetprof_shared::problem::Problem;

use crate::machine::kernel_setting;

pub fn is_denial(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EACCES | libc::EPERM))
}

/// What may be observed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Privilege {
    OwnProcesses,
    Kernel,
    WholeCpus,
}

impl Privilege {
    /// Why it is lacking, and the least change that grants it.
    pub fn lack(self) -> String {
        self.lack_at(paranoid_level())
    }

    fn lack_at(self, level: Option<i64>) -> String {
        let needed = match self {
            Self::OwnProcesses => 2,
            Self::Kernel => 1,
            Self::WholeCpus => 0,
        };
        let sysctl = format!("run `sudo sysctl kernel.perf_event_paranoid={needed}`");
        let is = |level| format!("kernel.perf_event_paranoid is {level}");
        match level {
            // Debian and Ubuntu add these levels, at which CAP_PERFMON is not enough.
            Some(level @ 3..) => {
                let whose = if level == 3 { "Debian" } else { "Ubuntu" };
                format!(
                    "{}, the level that {whose} adds to admit only root; {sysctl}, or run as root, \
                     since no capability short of CAP_SYS_ADMIN will do",
                    is(level)
                )
            }
            Some(level) if level > needed => {
                format!("{}; {sysctl}, or run as root or with CAP_PERFMON", is(level))
            }
            _ => "a seccomp filter or security module blocks perf_event_open; in a container add \
                  CAP_PERFMON (`docker run --cap-add PERFMON`, or SYS_ADMIN on Docker 20.10)"
                .into(),
        }
    }
}

fn paranoid_level() -> Option<i64> {
    kernel_setting("perf_event_paranoid")
}

pub fn explain(error: &io::Error) -> Problem {
    explain_at(error, paranoid_level())
}

fn explain_at(error: &io::Error, paranoid: Option<i64>) -> Problem {
    Problem::failure(match (error.raw_os_error(), paranoid) {
        (_, Some(3..)) if is_denial(error) => {
            format!("perf events are denied, because {}", Privilege::OwnProcesses.lack_at(paranoid))
        }
        (_, Some(level)) if is_denial(error) => format!(
            "perf events are denied although kernel.perf_event_paranoid is {level}, so a seccomp \
             filter or security module blocks perf_event_open; in a container add CAP_PERFMON \
             (`docker run --cap-add PERFMON`, or SYS_ADMIN on Docker 20.10), and under systemd \
             allow it in SystemCallFilter"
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
    match paranoid_level() {
        Some(1..) if is_denial(error) => Problem::failure(format!(
            "{option} is denied, because {}, or use --pid or --process",
            Privilege::WholeCpus.lack()
        )),
        // The kernel hands it down by itself, but not until some controller has been enabled.
        _ if error.raw_os_error() == Some(libc::ENOENT) => Problem::failure(format!(
            "{option} needs the kernel's perf_event controller, which is not active in that cgroup; \
             `echo +pids > /sys/fs/cgroup/cgroup.subtree_control` activates it, or use --pid or --process"
        )),
        level => explain_at(error, level),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_fix_depends_on_the_level() {
        let message =
            |level| explain_at(&io::Error::from_raw_os_error(libc::EACCES), Some(level)).message;
        assert!(message(4).contains("is 4") && message(4).contains("perf_event_paranoid=2"));
        assert!(message(4).contains("Ubuntu") && message(3).contains("Debian"));
        assert!(!message(3).contains("CAP_PERFMON"));
        let for_kernel = Privilege::Kernel.lack_at(Some(2));
        assert!(for_kernel.contains("paranoid=1") && for_kernel.contains("CAP_PERFMON"));
        assert!(message(2).contains("seccomp") && !message(2).contains("sysctl"));
    }
}
