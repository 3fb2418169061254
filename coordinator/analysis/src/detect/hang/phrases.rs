//! Says in words what a thread or a member does.

use fleetprof_core::text::format_duration;
use fleetprof_results::Text;
use fleetprof_results::tables::{FrameRow, is_unsymbolized};
use itertools::Itertools;

use super::activity::{Activity, ThreadActivity};
use super::lead::Lead;
use super::sites::Site;
use super::threads::WatchedThread;
use crate::detect::sentences::short_name;
use crate::detect::stack_traits::BlockReason;
use crate::detect::waiting::ParallelRuntime;
use crate::model::MemberId;
use crate::model::member_ranges::name_ranges;

/// A predicate, such as "is blocked reading a.h5", whose verb agrees with one subject or several.
#[derive(Clone, Debug, Default)]
pub struct Phrase {
    verb: [&'static str; 2],
    rest: String,
    /// Where in the program, as in ", from solve (cg.f90:212)".
    origin: String,
    /// Which thread does it, if that is not the main one.
    aside: String,
    pub has_other_files: bool,
}

const MAX_NAMED_THREADS: usize = 2;

const IS: [&str; 2] = ["is", "are"];
const HAS: [&str; 2] = ["has", "have"];
const WAITS: [&str; 2] = ["waits", "wait"];

impl Phrase {
    fn new(verb: [&'static str; 2], rest: impl Into<String>) -> Self {
        Self { verb, rest: rest.into(), ..Self::default() }
    }

    /// Without the place in the program, which a tree shows by itself.
    pub fn brief(&self, is_one: bool) -> String {
        let others = if self.has_other_files { " and other files" } else { "" };
        format!("{} {}{others}", self.verb[usize::from(!is_one)], self.rest)
    }

    pub fn whole(&self, is_one: bool) -> String {
        format!("{}{}{}", self.brief(is_one), self.origin, self.aside)
    }
}

/// A function's name as its caller wrote it.
pub fn call_name(frame: &FrameRow) -> String {
    match frame.function.strip_prefix("PMPI_") {
        Some(rest) => format!("MPI_{rest}"),
        None => frame.function.to_string(),
    }
}

/// As in `solve (cg.f90:212)`.
pub fn located(frame: &FrameRow) -> String {
    let name = short_name(&call_name(frame));
    frame
        .short_position()
        .map_or(name.clone(), |position| format!("{name} ({})", short_name(&position)))
}

pub fn thread_phrase(one: &ThreadActivity) -> Phrase {
    let (site, row) = (one.site.as_deref(), one.thread.row.as_ref());
    let callee = site.and_then(|site| site.callee).map(|frame| {
        match is_unsymbolized(&frame.function, &frame.module) {
            true => frame.module.to_string(),
            false => short_name(&call_name(frame)),
        }
    });
    let within = callee.map(|name| format!(" in {name}")).unwrap_or_default();
    let caller = site.and_then(|site| site.caller).map(located);
    let runtime = site.and_then(|site| site.runtime);
    let (mut phrase, link) = match one.activity {
        Activity::Waiting => (Phrase::new(WAITS, within.trim_start()), ", from"),
        Activity::Working if row.is_some_and(|row| &*row.state == "X") => {
            (Phrase::new(HAS, "just ended"), ", in")
        }
        Activity::Working if runtime.is_some_and(|runtime| runtime != ParallelRuntime::Gpu) => {
            (Phrase::new(["communicates", "communicate"], format!("mostly{within}")), ", from")
        }
        Activity::Working if one.is_busy => (Phrase::new(IS, "running"), " in"),
        Activity::Working => (Phrase::new(["keeps", "keep"], format!("waking{within}")), ", from"),
        Activity::Stopped => {
            let is_traced = row.is_some_and(|row| &*row.state == "t");
            (
                Phrase::new(
                    IS,
                    if is_traced { "stopped by a debugger" } else { "stopped by a signal" },
                ),
                ", in",
            )
        }
        Activity::Uninterruptible => {
            let is_fault = site.is_some_and(|site| site.reason == BlockReason::PageFault);
            let detail = file_action(one).or(is_fault.then(|| "in a page fault".into()));
            let detail = detail.map_or(within, |detail| format!(", {detail}"));
            (Phrase::new(IS, format!("in uninterruptible sleep{detail}")), ", from")
        }
        Activity::Looping if one.loop_kind() == Some("endless") => {
            (Phrase::new(IS, "in an endless loop"), ", in")
        }
        Activity::Looping => {
            (Phrase::new(IS, "in a loop that waits for a variable to change"), ", in")
        }
        Activity::Blocked => (
            Phrase::new(
                IS,
                format!("blocked{}", file_action(one).map_or(within, |what| format!(" {what}"))),
            ),
            ", from",
        ),
        Activity::Locked | Activity::Deadlocked => {
            let lock =
                if one.thread.call() == Some("mutex") { "for a mutex" } else { "for a lock" };
            (Phrase::new(WAITS, lock), ", from")
        }
        Activity::Sleeping => {
            let length = one.timeout_ns().filter(|ns| *ns >= 1_000_000_000).map(format_duration);
            (
                Phrase::new(
                    IS,
                    length.map_or("asleep".into(), |length| format!("asleep for up to {length}")),
                ),
                ", in",
            )
        }
        Activity::Idle => (
            Phrase::new(WAITS, awaited(one).map_or(within.trim_start().into(), String::from)),
            ", from",
        ),
        _ if one.is_busy => {
            (Phrase::new(IS, "running, with a stack that could not be read"), ", in")
        }
        _ => (Phrase::new(IS, "blocked, with a stack that could not be read"), ", in"),
    };
    if phrase.rest.is_empty() {
        phrase = Phrase::new(IS, "blocked");
    }
    phrase.origin = caller.map(|caller| format!("{link} {caller}")).unwrap_or_default();
    phrase
}

fn awaited(one: &ThreadActivity) -> Option<&'static str> {
    let is_on_socket = one.thread.file().is_some_and(|file| file.starts_with("socket:"));
    match one.thread.call()? {
        _ if one.site_is(Site::awaits_data_loader) => Some("for a data loader"),
        "wait" => Some("for a child process"),
        "join" => Some("for a thread to end"),
        "accept" => Some("for a connection"),
        _ => is_on_socket.then_some("on a socket"),
    }
}

fn file_action(one: &ThreadActivity) -> Option<String> {
    let verb = match one.thread.call()? {
        "read" => "reading",
        "write" => "writing to",
        "open" => "opening",
        "stat" => "looking up",
        "sync" => "syncing",
        "lock" => "locking",
        _ => "on",
    };
    let file = one.thread.file()?;
    Some(format!("{verb} {}", if file.starts_with("pipe:") { "a pipe" } else { file }))
}

fn thread_name(one: &ThreadActivity) -> String {
    let thread = one.thread;
    let name = thread.name.as_ref().filter(|name| Some(*name) != thread.process.as_ref());
    name.map_or(format!("thread {}", thread.tid), |name| format!("thread {} ({name})", thread.tid))
}

pub fn lead_phrase(lead: &Lead) -> Phrase {
    if !lead.cycle.is_empty() {
        let step = |(one, next): (&&ThreadActivity, &&ThreadActivity)| {
            let place = one
                .site
                .as_ref()
                .and_then(|site| site.caller)
                .map(|frame| format!(" in {}", located(frame)));
            let object = match one.thread.call() {
                Some("join") => format!("{} to end", thread_name(next)),
                _ if one.thread.tid == next.thread.tid => "a mutex that it holds itself".into(),
                _ => format!("a mutex that {} holds", thread_name(next)),
            };
            format!("{} waits{} for {object}", thread_name(one), place.unwrap_or_default())
        };
        let steps =
            lead.cycle.iter().zip(lead.cycle.iter().cycle().skip(1)).map(step).join(", and ");
        return Phrase { origin: format!(", where {steps}"), ..Phrase::new(IS, "deadlocked") };
    }
    let mut phrase = thread_phrase(lead.thread);
    for other in lead.also_locked.iter().take(MAX_NAMED_THREADS) {
        phrase.aside +=
            &format!(", and its {} {}", thread_name(other), thread_phrase(other).whole(true));
    }
    if let Some(main) =
        lead.main.filter(|_| lead.activity > Activity::Working && lead.also_locked.is_empty())
    {
        let WatchedThread { pid, process, .. } = lead.thread.thread;
        let who = match (*pid == main.thread.pid, process) {
            (true, _) => thread_name(lead.thread),
            (false, Some(name)) => format!("child process {pid} ({name})"),
            (false, None) => format!("child process {pid}"),
        };
        phrase.aside =
            format!(", in {who}, while the main thread {}", thread_phrase(main).whole(true));
    }
    phrase
}

pub fn absence_phrase(state: Activity, members: &[MemberId], nodes: &[Text]) -> Phrase {
    let names = name_ranges(nodes.iter().map(|node| &**node), 60);
    match (state, nodes.len()) {
        (Activity::Ended, 1) => Phrase::new(HAS, format!("ended, on {names}")),
        (Activity::Ended, _) => Phrase::new(HAS, "ended"),
        _ if members[0].rank.is_none() => Phrase::new(["does", "do"], "not answer"),
        (_, 1) => Phrase::new(IS, format!("out of reach, since {names} does not answer")),
        _ => Phrase::new(IS, format!("out of reach, since {names} do not answer")),
    }
}
