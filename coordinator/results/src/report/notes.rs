//! What a result lacks, and how to get it.

use std::cmp::Reverse;

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Serialize;
use serde_json::Value;

use super::waits::Waits;
use super::{CPU_CLOCK, HotFunction};
use crate::render::{abridged, by_key, counted, distinct, duration, printable};
use crate::tables::{EventRow, FrameRow, NEVER_RAN, NodeRow, OFF_CPU, RUN_QUEUE, is_unnamed};
use crate::{ResultFolder, Text};

/// A smaller share of incomplete stacks or unnamed samples is shown, but earns no note.
const NOTABLE_SHARE: f64 = 0.01;
const NOTABLE_SAMPLES: i64 = 10;

/// Counted and sampled time always differ by a few percent.
const NOTABLE_UNSAMPLED_SHARE: f64 = 0.1;

/// Of blocked time.
const NOTABLE_UNKNOWN_SHARE: f64 = 0.1;

const LOST_SWITCHES: &str = "records of switches were lost, so waits and concurrency are off; give the agent a \
                             free CPU, or raise `ulimit -l`";

pub const WHOLE_NODES: &str =
    "the nodes' samples, losses and CPU time are those of the whole recording";

pub const HIDDEN_TOTALS: &str = "counts, calls, concurrency and regions are totals of whole nodes, so they \
                                 are left out; to see them, filter by node alone";

/// A binary in which samples fell outside all symbols.
#[derive(Debug, Serialize)]
pub struct UnnamedModule {
    pub module: Text,
    pub build_ids: Vec<Text>,
    pub samples: i64,
    /// From 0 to 1, of the fleet's sampled time.
    pub share: f64,
}

/// Worst first.
pub fn unnamed_modules(
    functions: &[HotFunction],
    result: &ResultFolder,
) -> Result<Vec<UnnamedModule>> {
    let mut modules = FxHashMap::default();
    // No debug file exists for the vDSO.
    for hot in functions
        .iter()
        .filter(|hot| is_unnamed(&hot.function, &hot.module) && &*hot.module != "[vdso]")
    {
        let blank = || UnnamedModule {
            module: hot.module.clone(),
            build_ids: Vec::new(),
            samples: 0,
            share: 0.0,
        };
        let module = modules.entry(hot.module.clone()).or_insert_with(blank);
        module.samples += hot.fleet.samples;
        module.share += hot.fleet.share;
    }
    if !modules.is_empty() {
        for frame in result.some_columns::<FrameRow>(&["module", "build_id"])? {
            if let Some((module, id)) = modules.get_mut(&frame.module).zip(frame.build_id)
                && !module.build_ids.contains(&id)
            {
                module.build_ids.push(id);
            }
        }
    }
    let mut modules: Vec<_> = modules.into_values().collect();
    modules.sort_by_key(|module| (Reverse(module.samples), module.module.clone()));
    Ok(modules)
}

pub fn on_symbols(modules: &[UnnamedModule], can_be_finalized: bool) -> Option<String> {
    let notable =
        modules.iter().filter(|it| it.samples >= NOTABLE_SAMPLES && it.share >= NOTABLE_SHARE);
    let describe =
        |it: &UnnamedModule| format!("{} ({:.0}%)", printable(&it.module), it.share * 100.0);
    let names: Vec<_> = notable.map(describe).collect();
    let then = match can_be_finalized {
        true => "run `fleetprof finalize RESULT --search-dir DIR`",
        false => "record again with --search-dir DIR",
    };
    (!names.is_empty()).then(|| {
        format!(
            "samples fell in code without symbols, shown as MODULE+0xOFFSET, in {}; put debug files or \
             unstripped copies in a folder, or install the debug packages, and {then}",
            abridged(&names, 5)
        )
    })
}

/// A node that can take no stacks of waits has said so itself.
pub fn on_unknown_waits<'a>(waits: &Waits, row: &'a NodeRow) -> Option<(&'a str, String)> {
    let ns = |is_wanted: fn(&str) -> bool| {
        let kinds = waits.kinds.iter().filter(|total| is_wanted(&total.kind));
        kinds.filter_map(|total| total.nodes.get(&row.node)).sum::<i64>() as f64
    };
    let is_notable =
        ns(|kind| kind == "unknown") > ns(|kind| kind != RUN_QUEUE) * NOTABLE_UNKNOWN_SHARE;
    let note = "a wait is unknown if it was already open at a resume or an attach, or was a rare one \
                among many switches; a window that opens before it sees the former";
    (is_notable && row.kernel_visible == Some(true) && &*row.stacks != "none")
        .then(|| (&*row.node, note.into()))
}

/// A thread that exits takes the unfinished part of a sampling period with it.
fn on_short_lives(row: &NodeRow) -> Option<String> {
    let (counted_ns, period_ns) = (row.counted_cpu_ns?, 1_000_000_000 / row.frequency_hz?.max(1));
    let unsampled = counted_ns - row.sampled_cpu_ns - row.lost_samples.saturating_mul(period_ns);
    let is_notable = unsampled as f64 > counted_ns as f64 * NOTABLE_UNSAMPLED_SHARE
        && unsampled > NOTABLE_SAMPLES * period_ns;
    (is_notable && row.exited_threads.saturating_mul(period_ns) > unsampled / 4).then(|| {
        "much of the counted CPU time went unsampled, because processes or threads that live for \
         less than a few sampling periods are mostly missed; run them in a cgroup and use --cgroup, \
         which sees them all"
            .into()
    })
}

fn is_notable(count: i64, row: &NodeRow) -> bool {
    count >= NOTABLE_SAMPLES && count as f64 > row.samples as f64 * NOTABLE_SHARE
}

/// The share is of all the nodes concerned, so that they get one line between them.
pub fn on_stacks<'a>(rows: &[&'a NodeRow]) -> Vec<(&'a str, String)> {
    let note = |count: fn(&NodeRow) -> i64, trouble: &str| {
        let concerned = || rows.iter().filter(move |row| is_notable(count(row), row));
        let sum =
            |count: fn(&NodeRow) -> i64| concerned().map(|row| count(row) as f64).sum::<f64>();
        let percent = 100.0 * sum(count) / sum(|row| row.samples);
        Vec::from_iter(
            concerned().map(|row| (&*row.node, format!("{percent:.0}% of stacks {trouble}"))),
        )
    };
    let deep = match rows.iter().filter_map(|row| row.suggested_stack_bytes).max() {
        Some(bytes) => format!("--stack-size {}KiB would help", bytes >> 10),
        None => {
            "no --stack-size is known to help, but frame pointers carry a stack on to 127 frames"
                .into()
        }
    };
    let doubtful = "follow frame pointers through 32-bit code or code without unwind tables, and may skip callers";
    let broken = "end early, in code without unwind tables or where no stack could be copied";
    [
        note(|row| row.truncated_samples, &format!("are deeper than the part copied; {deep}")),
        note(|row| row.broken_samples, broken),
        note(|row| if &*row.stacks == "fp" { 0 } else { row.doubtful_samples }, doubtful),
    ]
    .concat()
}

pub fn on_node(row: &NodeRow) -> Vec<String> {
    let conditional = [
        (
            row.kernel_visible == Some(false),
            "kernel time is not included; to see it, set kernel.perf_event_paranoid to 1 or run as root",
        ),
        (
            row.lost_samples > 0,
            "samples were lost; lower --frequency or --stack-size, or for an --event raise --period",
        ),
        (row.lost_switches > 0, LOST_SWITCHES),
        (
            row.thinned_waits > 0,
            "switches were too many to take each one's stack, so the time of each stack is estimated from \
             a sample of them; each thread's totals are exact",
        ),
        (
            row.lost_sideband > 0,
            "records of mappings and forks were lost, so some names may be missing or wrong",
        ),
        (row.throttles > 0, "the kernel throttled sampling, so times read low; lower --frequency"),
        (
            row.doubtful_samples > 0 && &*row.stacks == "fp",
            "stacks that follow frame pointers are doubtful: they skip or lose callers wherever code, \
             such as libc, keeps none; --stacks dwarf does not",
        ),
    ];
    let stated = row.reason.iter().chain(&row.warnings).map(|text| text.to_string());
    let applying =
        conditional.into_iter().filter(|(applies, _)| *applies).map(|(_, note)| note.to_owned());
    stated
        .chain(on_short_lives(row))
        .chain(applying)
        .chain(on_lost_markers(row))
        .chain(on_pauses(row))
        .collect()
}

fn on_lost_markers(row: &NodeRow) -> Option<String> {
    let unsure =
        format!("left out {} that may have been paused", counted(row.unsure_samples, "sample"));
    let lost =
        format!("lost {}, so regions may be missing", counted(row.lost_marker_calls, "ITT call"));
    let fix = "call ITT less often, or give the agent a free CPU";
    match (row.lost_marker_calls, row.unsure_samples) {
        (0, 0) => None,
        (0, _) => Some(format!(
            "{unsure}, since a program made its first ITT calls before the agent could listen; launch \
             it with `record`, or attach once it has made them"
        )),
        (_, 0) => Some(format!("{lost}; {fix}")),
        _ => Some(format!("{lost}, and {unsure}; {fix}")),
    }
}

/// It has no figures, so that all nodes share one line.
fn on_pauses(row: &NodeRow) -> Option<String> {
    (row.paused_samples > 0 && row.resumed_ns.is_some()).then(|| {
        "the program's own pauses, through ITT, are left out; --no-markers ignores them".into()
    })
}

/// For a recording that covered nothing.
pub fn on_unused_standby(plan: &Value) -> Option<&'static str> {
    let hint = "--start-paused waits for `fleetprof resume` or __itt_resume(); a program that is \
                attached to is heard only if it was started with `fleetprof exec`.\n";
    (plan["timing"]["start_paused"] == true && plan["sampling"]["no_markers"] != true)
        .then_some(hint)
}

/// Only samples and waits can be sorted by their time afterwards.
pub fn on_ungated<'a>(
    events: &[EventRow],
    plan: &Value,
    rows: &[&'a NodeRow],
) -> Vec<(&'a str, String)> {
    let collectors = plan["collection"]["collectors"].as_array();
    let has_concurrency = collectors.is_some_and(|all| all.iter().any(|it| it == "concurrency"));
    let counts = |row: &NodeRow| {
        has_concurrency || events.iter().any(|event| event.node == row.node && !event.is_sampled())
    };
    let note = "counts, calls and concurrency follow the timeline alone: they go on through a \
                program's __itt_pause(), and its __itt_resume() does not start them";
    let concerned = rows.iter().filter(|row| row.resumed_ns.is_some() && counts(row));
    concerned.map(|row| (&*row.node, note.into())).collect()
}

/// For each node, one line for each thing that `note` says, after the events that it is said of.
fn on_each_event<'a>(
    events: &'a [EventRow],
    note: impl Fn(&'a EventRow) -> Vec<String>,
) -> Vec<(&'a str, String)> {
    let of_node = |rows: &'a [EventRow]| {
        let notes =
            rows.iter().flat_map(|row| note(row).into_iter().map(|text| (text, &*row.event)));
        by_key(notes).into_iter().map(|(text, names)| {
            (&*rows[0].node, format!("{}: {text}", abridged(&distinct(names), 4)))
        })
    };
    events.chunk_by(|one, next| one.node == next.node).flat_map(of_node).collect()
}

pub fn on_idle_groups(events: &[EventRow]) -> Vec<(&str, String)> {
    on_each_event(events, |row| {
        Vec::from_iter(
            row.reason
                .iter()
                .filter(|_| &*row.status == NEVER_RAN)
                .map(|why| format!("never ran, because {why}")),
        )
    })
}

pub fn on_events<'a>(events: &'a [EventRow], nodes: &[&NodeRow]) -> Vec<(&'a str, String)> {
    let is_mixed = nodes.windows(2).any(|pair| pair[0].cpu_model != pair[1].cpu_model);
    let has_runs = events.iter().any(|row| row.run > 0);
    let note = |row: &EventRow| {
        // The node's own notes have said these.
        let is_said = matches!((&*row.event, &*row.method), (CPU_CLOCK | OFF_CPU, "sampled"))
            || row.reason.is_some();
        let mut notes =
            Vec::from_iter(row.caveats.iter().filter(|_| !is_said).map(|text| text.to_string()));
        if row.share_measured().is_some_and(|share| 0.0 < share && share < 1.0) {
            notes.push(match &*row.method {
                "sampled" => "sampled for only part of the time, and scaled up here",
                _ => "counted for only the share of the time that is shown, and scaled up; --multiple-runs gives exact counts",
            }.into());
        }
        notes.extend(
            (has_runs && &*row.method != "counted").then(|| "from the first run only".into()),
        );
        let is_raw = row.collector.is_none()
            && row.encoding.as_ref().is_some_and(|it| {
                !["type=0,", "type=1,", "type=2,", "type=3,"]
                    .iter()
                    .any(|generic| it.starts_with(generic))
            });
        notes.extend((is_mixed && is_raw).then(|| {
            "the nodes' CPU models differ, and one encoding may mean something else on each".into()
        }));
        notes
    };
    [on_idle_groups(events), on_each_event(events, note)].concat()
}

/// The notes that even a quiet run gives.
pub fn shortfalls(row: &NodeRow) -> impl Iterator<Item = String> {
    let lost =
        (row.lost_samples > 0).then(|| format!("lost {}", counted(row.lost_samples, "sample")));
    let reason = row.reason.as_ref().map(|reason| format!("{}: {reason}", row.status));
    let sampled = |note| {
        let (sampled, counted) =
            (duration(row.sampled_cpu_ns), duration(row.counted_cpu_ns.unwrap_or(0)));
        format!("sampled {sampled} of {counted}: {note}")
    };
    let warnings = row.warnings.iter().map(|text| text.to_string());
    let warnings = warnings.chain((row.lost_switches > 0).then(|| LOST_SWITCHES.into()));
    let warnings = warnings.chain(on_lost_markers(row));
    reason.into_iter().chain(lost).chain(on_short_lives(row).map(sampled)).chain(warnings)
}
