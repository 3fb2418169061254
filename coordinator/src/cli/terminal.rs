//! The terminal on stderr, if there is one: a line that is redrawn, and job control.

use std::io::{Write, stderr};
use std::os::fd::AsFd;

use procfs::process::{Process, Stat};
use rustix::termios::{LocalModes, tcgetattr, tcgetwinsize};
use signal_hook::consts::{SIGINT, SIGTSTP};
use signal_hook::low_level::emulate_default_handler;
use tokio::signal::unix::{Signal, SignalKind, signal};

const SAVE_CURSOR: &str = "\x1b7";
const RESTORE_CURSOR: &str = "\x1b8";
const CLEAR_LINE: &str = "\r\x1b[2K";

pub fn width(stream: impl AsFd) -> Option<usize> {
    tcgetwinsize(stream).ok().map(|size| size.ws_col.into()).filter(|columns| *columns > 1)
}

/// Asks `/proc`, because the ID of a session or group can be 0, which rustix's calls cannot return.
/// That is so under a bare init, and when the leader is in an outer pid namespace.
fn own_job(holds: impl FnOnce(Stat) -> bool) -> bool {
    Process::myself().and_then(|me| me.stat()).is_ok_and(holds)
}

/// A job in the background must not draw over the shell's prompt.
pub fn can_redraw() -> bool {
    tcgetattr(stderr()).is_ok()
        && own_job(|job| job.tty_nr == 0 || job.tpgid == job.pgrp)
        && std::env::var_os("TERM").is_none_or(|term| term != "dumb")
}

/// A shell goes on with its loop or script after Ctrl-C, unless the child really died of it.
pub fn die_of_interrupt_under_a_shell() {
    if own_job(|job| job.session != job.pid && job.tpgid == job.pgrp) {
        let _ = emulate_default_handler(SIGINT);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Drawn {
    InPlace,
    /// On this, the terminal's last row, which is kept out of the scrolling so that the line and
    /// the command's own output cannot overwrite each other.
    Pinned(u16),
}

pub struct LiveLine {
    command_shares_terminal: bool,
    drawn: Option<Drawn>,
    /// Ctrl-Z and resizing, which must not find the last row fenced off.
    upsets: Option<(Signal, Signal)>,
}

impl LiveLine {
    pub fn new(command_shares_terminal: bool) -> Self {
        Self { command_shares_terminal, drawn: None, upsets: None }
    }

    pub fn draw(&mut self, line: &str) {
        // An editor or a shell is being profiled, and has the screen to itself.
        if !tcgetattr(stderr()).is_ok_and(|modes| modes.local_modes.contains(LocalModes::ICANON)) {
            return self.clear();
        }
        let line: String = line.chars().take(width(stderr()).unwrap_or(80) - 1).collect();
        let rows = tcgetwinsize(stderr()).map_or(0, |size| size.ws_row);
        let place = if self.command_shares_terminal && rows > 2 {
            Drawn::Pinned(rows)
        } else {
            Drawn::InPlace
        };
        if self.drawn != Some(place) {
            self.clear();
            if let Drawn::Pinned(row) = place {
                let listen = || {
                    signal(SignalKind::from_raw(SIGTSTP))
                        .ok()
                        .zip(signal(SignalKind::window_change()).ok())
                };
                self.upsets = self.upsets.take().or_else(listen);
                // Scroll by one if the cursor is on the last row, then fence that row off.
                write(&format!("\x1bD\x1b[A{SAVE_CURSOR}\x1b[1;{}r{RESTORE_CURSOR}", row - 1));
            }
        }
        self.drawn = Some(place);
        write(&match place {
            Drawn::InPlace => format!("{CLEAR_LINE}{line}"),
            Drawn::Pinned(row) => {
                format!("{SAVE_CURSOR}\x1b[{row};1H{CLEAR_LINE}{line}{RESTORE_CURSOR}")
            }
        });
    }

    pub fn clear(&mut self) {
        match self.drawn.take() {
            Some(Drawn::InPlace) => write(CLEAR_LINE),
            // Erasing below the cursor finds the line even where a resize has moved it.
            Some(Drawn::Pinned(_)) => write(&format!("{SAVE_CURSOR}\x1b[r{RESTORE_CURSOR}\x1b[J")),
            None => {}
        }
    }

    /// Never returns. Keep it polled while the command shares the terminal. Cancel-safe.
    pub async fn tend(&mut self) {
        while let Some((suspend, resize)) = &mut self.upsets {
            let is_suspend = tokio::select! {
                _ = suspend.recv() => true,
                _ = resize.recv() => false,
            };
            self.clear();
            // With no shell to resume us, the kernel too would ignore Ctrl-Z.
            if is_suspend && own_job(|job| job.session != job.pgrp) {
                let _ = emulate_default_handler(SIGTSTP);
            }
        }
        std::future::pending().await
    }
}

impl Drop for LiveLine {
    fn drop(&mut self) {
        self.clear();
    }
}

fn write(text: &str) {
    let _ = stderr().write_all(text.as_bytes());
}
