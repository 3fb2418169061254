//! What `record` and `fetch` show while they wait: a live line on a terminal, plain lines otherwise.

use std::time::{Duration, Instant};

use fleetprof_results::manifest::State;
use fleetprof_results::render::{counted, duration, grouped};
use fleetprof_shared::time::FleetTime;

use super::output::{local_time, say};
use super::terminal::{LiveLine, can_redraw};
use crate::api::{Created, Overview};

const PLAIN_LINE_EVERY: Duration = Duration::from_secs(10);

/// A start this near is not worth counting down to.
const AT_ONCE: Duration = Duration::from_millis(200);

pub struct Progress {
    quiet: bool,
    pub live: LiveLine,
    last_plain: Option<(State, Instant)>,
}

impl Progress {
    pub fn new(quiet: bool, command_shares_terminal: bool) -> Self {
        Self { quiet, live: LiveLine::new(command_shares_terminal), last_plain: None }
    }

    /// A line of its own, unless quiet.
    pub fn note(&mut self, line: impl AsRef<str>) {
        if !self.quiet {
            self.live.clear();
            say(line);
        }
    }

    pub fn show(&mut self, overview: &Overview) {
        let is_about_to_start = overview.state == State::Scheduled
            && overview.start.is_some_and(|start| start < overview.now + AT_ONCE);
        let is_stale = |(state, at): (State, Instant)| {
            state != overview.state || at.elapsed() >= PLAIN_LINE_EVERY
        };
        if self.quiet || overview.state.is_over() || is_about_to_start {
            self.live.clear();
        } else if can_redraw() {
            self.live.draw(&describe(overview));
        } else if self.last_plain.is_none_or(is_stale) {
            self.last_plain = Some((overview.state, Instant::now()));
            self.note(describe(overview));
        }
    }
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
    let mut line = format!("{state}{time}, {nodes_present}/{}", counted(nodes as u64, "node"));
    // While finalizing, the count still lacks the last batches, and would pass for the total.
    if samples > 0 && state != State::Finalizing {
        line += &format!(", {}", counted(samples, "sample"));
    }
    if lost_samples > 0 {
        line += &format!(", {} lost", grouped(lost_samples));
    }
    line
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
