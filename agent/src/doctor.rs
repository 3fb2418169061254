//! What this node can measure, found by opening the events as a recording would.

use std::io::{BufRead, BufReader};

use fleetprof_shared::collection::{
    BASIC_CHECK, Checkup, Collection, Collector, EventInfo, Method, absences,
};
use fleetprof_shared::names::abridged;
use fleetprof_shared::plan::{Sampling, StackMode};

use crate::collect::{Binaries, Measures, Reach, check_call_privilege, implausible_cycles};
use crate::events::{Catalog, no_pmu};
use crate::machine::online_cpus;
use crate::markers::Invitation;
use crate::perf::{Duty, Privilege, Rings, dummy, explain, is_denial};

/// A failure reads `cause; fix`.
type Verdict = Result<String, String>;

const SAMPLING: Sampling = Sampling {
    frequency_hz: 999,
    stack_bytes: 16 << 10,
    stacks: StackMode::Dwarf,
    no_follow_children: false,
    no_markers: false,
};

/// `named` has events to try besides.
pub fn examine(named: &Collection) -> Vec<Checkup> {
    let catalog = Catalog::of_this_machine();
    let only =
        |collector| plan(&Collection { collectors: vec![collector], ..Collection::default() });
    let blank = Collection {
        collectors: Vec::new(),
        vendor_events: named.vendor_events.clone(),
        ..Collection::default()
    };
    let counting = |list: &str| plan(&Collection { counted: vec![list.into()], ..blank.clone() });
    let has_pmu = catalog.cores().next().map(drop).ok_or(no_pmu().message);
    let (hotspots, waits) = (only(Collector::Hotspots), only(Collector::Waits));
    let sees_kernel = match &hotspots {
        Ok(measures) if measures.sees_kernel => Ok(()),
        _ => Err(Privilege::Kernel.lack()),
    };
    let wakeups = waits
        .as_ref()
        .map_err(|_| "wake-ups need tracefs; run as root".to_owned())
        .and_then(|measures| {
            let caveat = measures.events.last().and_then(|run_queue| run_queue.caveats.first());
            caveat
                .cloned()
                .map_or(Ok("those that the target makes, or with --all-wakeups all".into()), Err)
        });
    let mut checks: Vec<(String, Verdict)> = [
        (BASIC_CHECK, saying(&hotspots, "cpu-clock, with stacks")),
        ("sample buffers", hotspots.as_ref().map_err(String::clone).and_then(buffers)),
        ("kernel time", saying(&sees_kernel, "samples in the kernel, and events with :k")),
        ("kernel names", kernel_names()),
        ("software events", counting("page-faults").and_then(present)),
        (
            "hardware events",
            has_pmu.clone().and_then(|()| hardware(counting("cycles,instructions")?)),
        ),
        ("uarch", has_pmu.clone().and_then(|()| present(only(Collector::Uarch)?))),
        ("flops", has_pmu.and_then(|()| present(only(Collector::Flops)?))),
        (
            "tracepoints",
            catalog
                .tracefs()
                .map_err(|it| it.message)
                .and_then(|_| present(counting("sched:sched_switch")?)),
        ),
        ("waits, concurrency", waits.as_ref().map_err(String::clone).and_then(switches)),
        ("wait stacks", saying(&sees_kernel, "stacks and kinds of waits")),
        ("wake-ups", wakeups),
        (
            "call counts",
            saying(
                &check_call_privilege(&catalog).map_err(|it| it.message),
                "uprobes, through tracefs",
            ),
        ),
        ("whole CPUs", whole_cpus()),
        ("ITT markers", itt_library()),
    ]
    .map(|(name, verdict)| (name.to_owned(), verdict))
    .into();
    let sampled = named.sampled.iter().map(|list| {
        (
            format!("--event {list}"),
            plan(&Collection { sampled: vec![list.clone()], ..blank.clone() }),
        )
    });
    let counted = named.counted.iter().map(|list| (format!("--count {list}"), counting(list)));
    for (check, planned) in sampled.chain(counted) {
        let verdicts = planned.map_or_else(|failure| vec![Err(failure)], encodings);
        checks.extend(verdicts.into_iter().map(|verdict| (check.clone(), verdict)));
    }
    checks.into_iter().map(checkup).collect()
}

fn checkup((check, verdict): (String, Verdict)) -> Checkup {
    let (works, text) = (verdict.is_ok(), verdict.unwrap_or_else(|failure| failure));
    match text.split_once("; ").filter(|_| !works) {
        Some((cause, fix)) => Checkup { check, works, detail: cause.into(), fix: Some(fix.into()) },
        None => Checkup { check, works, detail: text, fix: None },
    }
}

fn plan(collection: &Collection) -> Result<Measures, String> {
    // Only that reach admits the events of a whole socket.
    let planned =
        Measures::plan(collection, SAMPLING, Reach::Machine, &Binaries::OfProcesses(Vec::new()));
    planned.map_err(|problem| problem.message)
}

fn itt_library() -> Verdict {
    let invited = Invitation::new(None).map_err(|error| format!("{error:#}"));
    saying(&invited, "pause, resume, frames and tasks from inside a program")
}

fn saying<T>(outcome: &Result<T, String>, detail: &str) -> Verdict {
    outcome.as_ref().map(|_| detail.to_owned()).map_err(String::clone)
}

/// It works if any of its events does.
fn present(Measures { events, .. }: Measures) -> Verdict {
    let names = |is_absent| {
        let is_it = |event: &&EventInfo| {
            event.method == Method::Counted && event.absence.is_some() == is_absent
        };
        let mut names: Vec<_> = events.iter().filter(is_it).map(|event| &event.name).collect();
        names.dedup();
        abridged(&names, 8)
    };
    match (names(false), names(true)) {
        (had, _) if had.is_empty() => Err(events
            .iter()
            .find_map(|it| it.absence.clone())
            .map(|it| it.message)
            .unwrap_or_default()),
        (had, lacking) if lacking.is_empty() => Ok(had),
        (had, lacking) => Ok(format!("{had}, but not {lacking}")),
    }
}

/// One verdict for the events that work, and one for each reason why others do not.
fn encodings(Measures { events, .. }: Measures) -> Vec<Verdict> {
    let show =
        |event: &EventInfo| Some(format!("{} {}", event.pmu.as_ref()?, event.encoding.as_ref()?));
    let working = Vec::from_iter(events.iter().filter(|it| it.absence.is_none()).filter_map(show));
    let works = (!working.is_empty()).then(|| Ok(abridged(&working, 4)));
    works.into_iter().chain(absences(&events).into_iter().map(Err)).collect()
}

fn hardware(measures: Measures) -> Verdict {
    let mut pmus: Vec<_> = measures.events.iter().filter_map(|event| event.pmu.clone()).collect();
    pmus.sort();
    pmus.dedup();
    let names = present(measures)?;
    implausible_cycles().map_or(Ok(format!("{names}, on {}", pmus.join(" and "))), Err)
}

fn switches(measures: &Measures) -> Verdict {
    let mut groups = measures.groups.iter().filter(|group| group.duty == Duty::Switches);
    let opened = groups.try_for_each(|group| group.open(|_| ()).map(drop));
    opened.map(|()| "every switch is timed".into()).map_err(|error| explain(&error).message)
}

fn buffers(measures: &Measures) -> Verdict {
    let (cpus, mut warnings) = (online_cpus().map_err(|error| format!("{error:#}"))?, Vec::new());
    Rings::open(measures.demand, &cpus, 1, &mut warnings).map_err(|problem| problem.message)?;
    warnings.pop().map_or(Ok(format!("large enough on {} CPUs", cpus.len())), Err)
}

fn kernel_names() -> Verdict {
    let lines = std::fs::File::open("/proc/kallsyms")
        .into_iter()
        .flat_map(|file| BufReader::new(file).lines());
    let text = lines.map_while(Result::ok).find(|line| line.contains(" T "));
    match text.is_some_and(|line| !line.starts_with("0000000000000000")) {
        true => Ok("from /proc/kallsyms".into()),
        false => Err("/proc/kallsyms hides its addresses; set kernel.kptr_restrict to 0 and \
                      kernel.perf_event_paranoid to 1, or the first to 1 and run as root"
            .into()),
    }
}

/// The event is never enabled, and so observes nothing.
fn whole_cpus() -> Verdict {
    let cpu = online_cpus().map_err(|error| format!("{error:#}"))?[0];
    match dummy().any_pid().one_cpu(cpu.into()).build() {
        Ok(_) => Ok("--cgroup, --container and --system-wide".into()),
        Err(error) if is_denial(&error) => Err(Privilege::WholeCpus.lack()),
        Err(error) => Err(explain(&error).message),
    }
}
