//! What `record` and `fetch` show while they wait: a live line on a terminal, plain lines otherwise.

use std::time::{Duration, Instant};

use fleetprof_results::manifest::State;
use fleetprof_results::render::{counted, duration, grouped};
use fleetprof_shared::plan::{Attach, Plan, Target};
use fleetprof_shared::time::{FleetTime, nanos};
use fleetprof_shared::timeline::Gate;

use super::output::{local_time, say};
use super::terminal::{LiveLine, can_redraw};
use crate::api::{Created, Overview};
use crate::finalize::Work;

const PLAIN_LINE_EVERY: Duration = Duration::from_secs(10);

/// A start this near is not worth counting down to.
const AT_ONCE: Duration = Duration::from_millis(200);

pub struct Progress {
    quiet: bool,
    pub live: LiveLine,
    last_plain: Option<(State, Instant)>,
    was_blocked: bool,
}

impl Progress {
    pub fn new(quiet: bool, command_shares_terminal: bool) -> Self {
        Self {
            quiet,
            live: LiveLine::new(command_shares_terminal),
            last_plain: None,
            was_blocked: false,
        }
    }

    /// A line of its own, unless quiet.
    pub fn note(&mut self, line: impl AsRef<str>) {
        if !self.quiet {
            self.live.clear();
            say(line);
        }
    }

    pub fn show(&mut self, overview: &Overview) {
        let was_blocked = std::mem::replace(&mut self.was_blocked, overview.blockage.is_some());
        if let Some(cause) = overview.blockage.as_ref().filter(|_| !was_blocked) {
            self.live.clear();
            say(describe_blockage(cause));
        }
        let is_about_to_start = overview.state == State::Scheduled
            && overview.start.is_some_and(|start| start < overview.now + AT_ONCE);
        if overview.state.is_over() || is_about_to_start {
            self.live.clear();
        } else {
            self.show_line(overview.state, describe(overview));
        }
    }

    pub fn show_finalizing(&mut self, work: Work) {
        self.show_line(State::Finalizing, format!("finalizing, {work}"));
    }

    fn show_line(&mut self, state: State, line: String) {
        let every =
            if state == State::Finalizing { PLAIN_LINE_EVERY / 5 } else { PLAIN_LINE_EVERY };
        let is_stale = |(shown, at): (State, Instant)| shown != state || at.elapsed() >= every;
        if !self.quiet && can_redraw() {
            self.live.draw(&line);
        } else if self.last_plain.is_none_or(is_stale) {
            self.last_plain = Some((state, Instant::now()));
            self.note(line);
        }
    }
}

pub fn describe_blockage(cause: &str) -> String {
    format!(
        "warning: {cause}; the nodes keep their samples, and the result waits until that is mended"
    )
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
        (State::Scheduled, None, _) if nodes == 0 => return "waiting for the first rank".into(),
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
    if let Some(work) = overview.finalization.filter(|work| work.log_bytes > 0) {
        line += &format!(", {work}");
    }
    if lost_samples > 0 {
        line += &format!(", {} lost", grouped(lost_samples));
    }
    line
}

/// The resolved timeline, for the user to check before waiting on it.
pub fn describe_timeline(Created { now, timeline, .. }: &Created, plan: &Plan) -> String {
    let start = timeline.start();
    // A job's start is not known yet.
    let at = |time: FleetTime| match duration(time.0 - start.0) {
        offset if plan.target.is_job() => format!("+{offset}"),
        offset => format!("{} (+{offset})", local_time(time.0)),
    };
    let delay = if start.since(*now) > AT_ONCE {
        format!(" (in {})", between(*now, start))
    } else {
        String::new()
    };
    let first = "when the first rank joins";
    let mut lines = vec![match (plan.target.is_job(), local_time(start.0)) {
        (true, _) if delay.is_empty() => format!("  start   {first}"),
        (true, time) => format!("  start   {first}; the launcher runs at {time}{delay}"),
        (false, time) => format!("  start   {time}{delay}"),
    }];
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
    if !plan.sampling.no_markers && !timeline.spans(Gate::Standby).is_empty() {
        lines.push("  sample  also while the program resumes itself, through ITT".into());
    }
    if let Some(keep) = plan.timing.keep_last {
        let keep = duration(nanos(keep));
        lines.push(format!(
            "  keep    the last {keep} on each node, for `fleetprof snapshot` and the end"
        ));
    }
    let exits = match plan.target {
        Target::Job { .. } => Some("the launcher exits"),
        Target::Attach(Attach::SlurmJob(_)) => Some("the job's processes have all exited"),
        Target::Launch { .. } => Some("the command exits"),
        Target::Attach(Attach::Pids(_)) => Some("the target exits"),
        Target::Attach(_) => None,
    };
    lines.push(match (timeline.end(), exits) {
        (Some(end), Some(exits)) => format!("  end     {}, or sooner if {exits}", at(end)),
        (Some(end), None) => format!("  end     {}", at(end)),
        (None, Some(exits)) => format!("  end     when {exits}, or on `fleetprof stop` or Ctrl-C"),
        (None, None) => "  end     on `fleetprof stop` or Ctrl-C".into(),
    });
    lines.join("\n")
}
