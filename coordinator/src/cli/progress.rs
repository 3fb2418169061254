//! What `record` and `fetch` show while they wait: a live line on a terminal, plain lines otherwise.

use std::io::{Write, stderr};
use std::time::{Duration, Instant};

use fleetprof_results::manifest::State;
use fleetprof_results::render::{counted, duration, grouped};
use fleetprof_shared::time::FleetTime;
use rustix::termios::{LocalModes, tcgetattr, tcgetpgrp, tcgetwinsize};

use super::output::{local_time, say};
use crate::api::{Created, Overview};

const PLAIN_LINE_EVERY: Duration = Duration::from_secs(10);

/// A start this near is not worth counting down to.
const AT_ONCE: Duration = Duration::from_millis(200);

const SAVE_CURSOR: &str = "\x1b7";
const RESTORE_CURSOR: &str = "\x1b8";
const CLEAR_LINE: &str = "\r\x1b[2K";

#[derive(Clone, Copy, PartialEq, Eq)]
enum Drawn {
    InPlace,
    /// On this, the terminal's last row, which is kept out of the scrolling so that the line and
    /// the command's own output cannot overwrite each other.
    Pinned(u16),
}

pub struct Progress {
    quiet: bool,
    command_shares_terminal: bool,
    drawn: Option<Drawn>,
    last_plain: Option<(State, Instant)>,
}

impl Progress {
    pub fn new(quiet: bool, command_shares_terminal: bool) -> Self {
        Self { quiet, command_shares_terminal, drawn: None, last_plain: None }
    }

    /// A line of its own, unless quiet.
    pub fn note(&mut self, line: impl AsRef<str>) {
        if !self.quiet {
            self.clear();
            say(line);
        }
    }

    pub fn show(&mut self, overview: &Overview) {
        if self.quiet || overview.state.is_over() {
            return self.clear();
        }
        if overview.state == State::Scheduled
            && overview.start.is_some_and(|start| start < overview.now + AT_ONCE)
        {
            return;
        }
        let line = describe(overview);
        let in_foreground =
            tcgetpgrp(stderr()).map_or(true, |group| group == rustix::process::getpgrp());
        match tcgetattr(stderr())
            .ok()
            .filter(|_| in_foreground && std::env::var_os("TERM").is_none_or(|term| term != "dumb"))
        {
            Some(modes) if modes.local_modes.contains(LocalModes::ICANON) => self.draw(&line),
            // An editor or a shell is being profiled, and has the screen to itself.
            Some(_) => self.clear(),
            None if self.last_plain.is_none_or(|(state, at)| {
                state != overview.state || at.elapsed() >= PLAIN_LINE_EVERY
            }) =>
            {
                self.last_plain = Some((overview.state, Instant::now()));
                self.note(line);
            }
            None => {}
        }
    }

    fn draw(&mut self, line: &str) {
        let (rows, columns) =
            tcgetwinsize(stderr()).map_or((0, 0), |size| (size.ws_row, size.ws_col));
        let line: String =
            line.chars().take(if columns > 1 { usize::from(columns) - 1 } else { 79 }).collect();
        let place = if self.command_shares_terminal && rows > 2 {
            Drawn::Pinned(rows)
        } else {
            Drawn::InPlace
        };
        if self.drawn != Some(place) {
            self.clear();
            if let Drawn::Pinned(row) = place {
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

    fn clear(&mut self) {
        match self.drawn.take() {
            Some(Drawn::InPlace) => write(CLEAR_LINE),
            Some(Drawn::Pinned(row)) => {
                write(&format!("{SAVE_CURSOR}\x1b[r\x1b[{row};1H{CLEAR_LINE}{RESTORE_CURSOR}"))
            }
            None => {}
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.clear();
    }
}

fn write(text: &str) {
    let _ = stderr().write_all(text.as_bytes());
}

fn between(from: FleetTime, to: FleetTime) -> String {
    match to.since(from) {
        short if short < Duration::from_secs(60) => format!("{:.1}s", short.as_secs_f64()),
        _ => duration(to.0 - from.0),
    }
}

fn describe(overview: &Overview) -> String {
    let Overview { state, now, start, end, nodes, nodes_present, samples, lost_samples, .. } =
        *overview;
    let time = match (state, start, end) {
        (State::Scheduled, Some(start), _) => format!(", starts in {}", between(now, start)),
        (State::Running | State::Paused, Some(start), Some(end)) => {
            format!(" {} of {}", between(start, now), between(start, end))
        }
        (State::Running | State::Paused, Some(start), None) => format!(" {}", between(start, now)),
        _ => String::new(),
    };
    let lost =
        if lost_samples > 0 { format!(", {} lost", grouped(lost_samples)) } else { String::new() };
    format!(
        "{state}{time}, {nodes_present}/{}, {}{lost}",
        counted(nodes as u64, "node"),
        counted(samples, "sample")
    )
}

/// The resolved timeline, for the user to check before waiting on it.
pub fn describe_timeline(Created { now, timeline, .. }: &Created) -> String {
    let start = timeline.start();
    let at = |time: FleetTime| format!("{} (+{})", local_time(time.0), duration(time.0 - start.0));
    let delay = if start.since(*now) > AT_ONCE {
        format!(" (in {})", between(*now, start))
    } else {
        String::new()
    };
    let mut lines = vec![format!("  start   {}{delay}", local_time(start.0))];
    for window in timeline.windows() {
        let from = if window.start == start { "the start".to_owned() } else { at(window.start) };
        let to = if window.end >= timeline.end().unwrap_or(FleetTime::NEVER) {
            "the end".to_owned()
        } else {
            at(window.end)
        };
        lines.push(format!("  sample  from {from} to {to}"));
    }
    if lines.len() == 1 {
        lines.push("  sample  after `fleetprof resume`".into());
    }
    lines.push(match timeline.end() {
        Some(end) => format!("  end     {}, or sooner if the command exits", at(end)),
        None => "  end     when the command exits, or on `fleetprof stop` or Ctrl-C".into(),
    });
    lines.join("\n")
}
