//! Forks a command and holds it just before `exec`, so that events can be opened on it first.
//!
//! `std::process::Command` cannot do this: `spawn` returns only after the `exec`, and a child held
//! in `pre_exec` would keep our locks, sockets and other recordings' pipes open for hours.

#![expect(unsafe_code)]

use std::ffi::{CString, OsStr, OsString, c_char};
use std::fs::File;
use std::io;
use std::mem::{MaybeUninit, zeroed};
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::ptr::{null, null_mut};

use anyhow::{Context, Result};
use fleetprof_shared::batch::Pid;
use fleetprof_shared::problem::Problem;
use rustix::fs::{Mode, OFlags, RawDir};
use rustix::io::{Errno, retry_on_intr};
use rustix::pipe::{PipeFlags, pipe_with};
use rustix::process::{Resource, Rlimit, WaitOptions, waitpid};

use super::LaunchUser;

pub struct Launch {
    pub command: Vec<OsString>,
    pub folder: PathBuf,
    pub environment: Vec<(OsString, OsString)>,
    /// stdin, stdout and stderr, in a session of its own. With `None` it shares ours.
    pub streams: Option<[File; 3]>,
    pub file_limit: Rlimit,
    pub user: Option<LaunchUser>,
}

/// Dropping it makes the child exit without running anything.
pub struct HeldCommand {
    pid: Pid,
    go: Option<OwnedFd>,
}

/// Everything that the child needs, built beforehand because it must not allocate.
struct Prepared<'a> {
    launch: &'a Launch,
    program: CString,
    folder: CString,
    arguments: Vec<*const c_char>,
    environment: Vec<*const c_char>,
    complaint: String,
    go: OwnedFd,
}

fn c_string(text: impl AsRef<OsStr>) -> Result<CString> {
    CString::new(text.as_ref().as_bytes()).context("the command contains a NUL byte")
}

fn pointers(strings: &[CString]) -> Vec<*const c_char> {
    strings.iter().map(|string| string.as_ptr()).chain([null()]).collect()
}

impl Launch {
    pub fn fork(self) -> Result<HeldCommand> {
        let name = self.command.first().ok_or_else(|| Problem::usage("the command is empty"))?;
        let program = super::find_program(name, &self.folder)?;
        let arguments = self.command.iter().map(c_string).collect::<Result<Vec<_>>>()?;
        let variable =
            |(name, value): &(OsString, OsString)| c_string([&**name, value].join(OsStr::new("=")));
        let environment = self.environment.iter().map(variable).collect::<Result<Vec<_>>>()?;
        // So that the command can open `/dev/stdout`.
        if let Some((user, streams)) = self.user.as_ref().zip(self.streams.as_ref()) {
            let hand_over = |file| std::os::unix::fs::fchown(file, Some(user.uid), Some(user.gid));
            streams[1..].iter().try_for_each(hand_over).context("--launch-as needs CAP_CHOWN")?;
        }
        let (go_reader, go_writer) = pipe_with(PipeFlags::CLOEXEC)?;
        let prepared = Prepared {
            launch: &self,
            program: c_string(&program)?,
            folder: c_string(&self.folder)?,
            arguments: pointers(&arguments),
            environment: pointers(&environment),
            complaint: format!("error: cannot run {name:?}: "),
            go: go_reader,
        };

        // SAFETY: the signal sets are plain data. The child runs only `become_command`, which keeps
        // to async-signal-safe calls and never returns. Signals are blocked across the fork so
        // that none of our handlers runs in the child.
        let (pid, error) = unsafe {
            let (mut all, mut before) = (zeroed(), zeroed());
            libc::sigfillset(&mut all);
            libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
            let pid = libc::fork();
            if pid == 0 {
                prepared.become_command(&before);
            }
            let error = io::Error::last_os_error();
            libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
            (pid, error)
        };
        if pid < 0 {
            return Err(error)
                .context("cannot fork the command; check `ulimit -u` and free memory");
        }
        Ok(HeldCommand { pid: Pid(pid), go: Some(go_writer) })
    }
}

impl Prepared<'_> {
    /// # Safety
    /// Call only in a freshly forked child: it closes descriptors that other objects own.
    unsafe fn become_command(&self, signal_mask: &libc::sigset_t) -> ! {
        // SAFETY: every pointer is to a live, terminated string or array, and each call is
        // async-signal-safe (`execvpe` allocates nothing for a path with a slash).
        unsafe {
            for signal in 1..libc::SIGRTMIN() {
                // What our parent ignored stays ignored, but SIGPIPE was Rust's own doing.
                if libc::signal(signal, libc::SIG_DFL) == libc::SIG_IGN && signal != libc::SIGPIPE {
                    libc::signal(signal, libc::SIG_IGN);
                }
            }
            if let Some(streams) = &self.launch.streams {
                libc::setsid();
                for (number, stream) in (0..).zip(streams) {
                    libc::dup2(stream.as_raw_fd(), number);
                }
            }
            self.close_private_descriptors();
            // Signals stay blocked, so that only the closing of the pipe ends the wait.
            if retry_on_intr(|| rustix::io::read(&self.go, &mut [0u8])) != Ok(1) {
                libc::_exit(0);
            }
            libc::pthread_sigmask(libc::SIG_SETMASK, signal_mask, null_mut());
            let _ = rustix::process::setrlimit(Resource::Nofile, self.launch.file_limit);
            if self.launch.user.as_ref().is_some_and(|user| user.assume().is_err()) {
                self.give_up(
                    126,
                    "the agent may not change user; it needs CAP_SETUID and CAP_SETGID\n",
                );
            }
            if libc::chdir(self.folder.as_ptr()) == 0 {
                libc::execvpe(
                    self.program.as_ptr(),
                    self.arguments.as_ptr(),
                    self.environment.as_ptr(),
                );
            }
            let (status, cause) = match io::Error::last_os_error().raw_os_error() {
                Some(libc::ENOENT) => {
                    (127, "it, its loader or its folder is missing; check it with ldd\n")
                }
                Some(libc::EACCES) if self.launch.user.is_some() => {
                    (126, "the agent's --launch-as user may not run it\n")
                }
                _ => (126, "the kernel refused to execute it; try running it from a shell\n"),
            };
            self.give_up(status, cause)
        }
    }

    fn give_up(&self, status: i32, cause: &str) -> ! {
        for text in [self.complaint.as_str(), cause] {
            let _ = rustix::io::write(rustix::stdio::stderr(), text.as_bytes());
        }
        // SAFETY: it only ends this process.
        unsafe { libc::_exit(status) }
    }

    /// Closes now what `exec` would close. What the user's shell passed down stays open, but not for
    /// another user.
    ///
    /// # Safety
    /// As for [`Self::become_command`].
    unsafe fn close_private_descriptors(&self) {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let Ok(listing) = rustix::fs::open(c"/proc/self/fd", flags, Mode::empty()) else {
            return;
        };
        let mut buffer = [MaybeUninit::uninit(); 4096];
        let mut entries = RawDir::new(&listing, &mut buffer);
        while let Some(Ok(entry)) = entries.next() {
            let number = entry.file_name().to_str().ok().and_then(|name| name.parse().ok());
            if let Some(fd) =
                number.filter(|fd| ![listing.as_raw_fd(), self.go.as_raw_fd()].contains(fd))
            {
                // SAFETY: the owners of these descriptors never run again in this process.
                unsafe {
                    let is_roots = fd > 2 && self.launch.user.is_some();
                    if is_roots || libc::fcntl(fd, libc::F_GETFD) & libc::FD_CLOEXEC != 0 {
                        libc::close(fd);
                    }
                }
            }
        }
    }
}

impl HeldCommand {
    pub fn pid(&self) -> Pid {
        self.pid
    }

    /// Lets the command go, waits for it, and returns its status as a shell would give it.
    pub fn run(mut self) -> Option<i32> {
        // If the child was killed while held, the write fails and the status says why.
        let _ = self.go.take().map(|go| rustix::io::write(go, &[1]));
        self.reap().ok()
    }

    fn reap(&self) -> Result<i32, Errno> {
        let pid = rustix::process::Pid::from_raw(self.pid.0);
        let (_, status) =
            retry_on_intr(|| waitpid(pid, WaitOptions::empty()))?.ok_or(Errno::CHILD)?;
        status
            .exit_status()
            .or(status.terminating_signal().map(|signal| 128 + signal))
            .ok_or(Errno::CHILD)
    }
}

impl Drop for HeldCommand {
    fn drop(&mut self) {
        if self.go.take().is_some() {
            let _ = self.reap();
        }
    }
}
