//! What was done to make members comparable, who was left out, and what to try next.

use std::collections::BTreeSet;

use anyhow::Result;

use super::judge::Judgement;
use super::members::Roster;
use super::statistics::median;
use super::waiting::Runtime;
use super::words::names;
use super::{Kind, MemberTimes, Options, Outlier};
use crate::render::{abridged, duration};
use crate::report::notes_on_ranks;
use crate::samples::Samples;

/// Losing less of the samples than this changes no finding.
const NOTABLE_LOSS: f64 = 0.01;

/// Of a member's work, and of the others' time in OpenMP.
const NOTABLE_SPIN: f64 = 0.25;

pub fn all(
    samples: &Samples,
    roster: &Roster,
    judgement: &Judgement,
    options: &Options,
) -> Result<Vec<String>> {
    let mut notes = on_members(samples, roster, judgement);
    notes.extend(on_fleet(roster, judgement));
    let frames = &samples.stacks()?.frames;
    if !options.waiting.iter().all(|it| frames.iter().any(|frame| it.matches(&frame.function))) {
        notes.push("a --waiting pattern matches no function; it must match a whole name, as 'my_barrier*' may".into());
    }
    notes.extend(on_groups(samples, roster, judgement));
    if samples.filter.keeps_whole_nodes() && samples.filter.nodes.is_none() {
        notes.extend(notes_on_ranks(samples.result, &samples.nodes)?);
    }
    Ok(notes)
}

/// Each note begins with the members that it is about.
fn on_members(samples: &Samples, roster: &Roster, judgement: &Judgement) -> Vec<String> {
    let mut notes = Vec::new();
    let longest_ns = judgement.members.iter().map(|it| it.compared_ns).max().unwrap_or(0);
    let mut add = |is_concerned: &dyn Fn(usize, &MemberTimes) -> bool, note: &str| {
        let concerned = judgement.members.iter().enumerate().filter(|it| is_concerned(it.0, it.1));
        let concerned = Vec::from_iter(concerned.map(|it| &it.1.who));
        notes.extend((!concerned.is_empty()).then(|| format!("{}: {note}", names(&concerned))));
    };
    let covered_ns = |member: usize| roster.members[member].covered.total_ns();
    add(&|member, _| covered_ns(member) == 0, "not compared, having covered no time");
    if longest_ns > 0 {
        let peer = if roster.grouped_by.is_some() { "peer in the same group" } else { "peer" };
        let note = format!(
            "not compared, for want of a {peer} over the same time; --time or --nodes can pick one"
        );
        add(&|member, it| covered_ns(member) > 0 && it.compared_ns == 0, &note);
        let note = format!(
            "covered only part of the {}, so compared over that part alone",
            duration(longest_ns)
        );
        add(&|_, it| (1..longest_ns / 10 * 8).contains(&it.compared_ns), &note);
    }
    let is_lossy = |member: usize| {
        roster.members[member].scale > roster.members[member].for_ranks * (1.0 + NOTABLE_LOSS)
    };
    add(&|member, _| is_lossy(member), "times are scaled up for lost samples");
    add(
        &|member, _| judgement.with_other_names.contains(&member),
        "compared by total alone, since only some members' programs have symbols; add them with `fleetprof finalize --search-dir`",
    );
    let in_openmp =
        |it: &MemberTimes| *it.wait_ns_by_runtime.get(&Runtime::OpenMp).unwrap_or(&0) as f64;
    let usual = median(judgement.members.iter().map(in_openmp));
    add(
        &|_, it| {
            it.compared_ns > 0
                && in_openmp(it) - usual
                    > judgement.least_ns.max(NOTABLE_SPIN * usual.max(it.work_ns as f64))
        },
        "threads wait longer in OpenMP than elsewhere; `report --by tid` shows how their work is split",
    );
    let is_estimated = |it: &&Outlier| {
        let node = samples.place_of(&it.who.node).map(|place| &samples.nodes[place]);
        it.kind == Kind::Blocked
            && it.function.is_some()
            && node.is_some_and(|it| it.thinned_waits > 0)
    };
    let estimated =
        Vec::from_iter(judgement.outliers.iter().filter(is_estimated).map(|it| &it.who));
    add(
        &|_, it| estimated.contains(&&it.who),
        "switches were too many to take each one's stack, so the time blocked in one function is an estimate, and less sure than its interval; the table's total is exact",
    );
    notes
}

fn on_fleet(roster: &Roster, judgement: &Judgement) -> impl Iterator<Item = String> {
    let noun = roster.by.noun();
    let conditional = [
        (roster.hides_kernel, "time in the kernel is left out, since some nodes could not sample it".into()),
        (roster.has_uneven_ranks, "nodes have different numbers of ranks, so their times are scaled to the median number".into()),
        (
            judgement.outliers.iter().any(|it| it.event.is_none()),
            "time off the CPU is inferred from what the others spun for; record with --collect hotspots,waits to measure it and see where".into(),
        ),
        (
            judgement.outliers.is_empty() && judgement.is_mostly_unseen(),
            format!("the {noun}s were mostly off their CPUs; record with --collect hotspots,waits to compare that time too"),
        ),
        (
            judgement.outliers.iter().any(|it| it.kind == Kind::Slower),
            format!("a {noun} that is slower in everything has a slower or busier CPU, or more of the same work; --collect hotspots,uarch tells which"),
        ),
    ];
    conditional.into_iter().filter_map(|(applies, note)| applies.then_some(note))
}

/// Outliers that are just the nodes with one label may only have another role.
fn on_groups(samples: &Samples, roster: &Roster, judgement: &Judgement) -> Option<String> {
    if let Some(key) = &roster.grouped_by {
        let groups = BTreeSet::from_iter(
            roster.members.iter().map(|it| it.who.group.as_deref().unwrap_or("(none)")),
        );
        let groups = abridged(&Vec::from_iter(groups), 6);
        return Some(format!(
            "compared within each {key} ({groups}); --no-groups compares across them"
        ));
    }
    let flagged = BTreeSet::from_iter(judgement.outliers.iter().map(|it| &it.who.node));
    let first = &samples.nodes[samples.place_of(flagged.first()?)?];
    let (key, value) = first.labels.iter().find(|(key, value)| {
        let is_like = |row: &crate::tables::NodeRow| {
            (row.labels.get(*key) == Some(value)) == flagged.contains(&row.node)
        };
        let values = BTreeSet::from_iter(samples.nodes.iter().map(|row| row.labels.get(*key)));
        samples.nodes.iter().all(is_like) && (2..samples.nodes.len()).contains(&values.len())
    })?;
    Some(format!(
        "the outliers are just the nodes with {key}={value}; if that is a role of its own, use --group-by {key}"
    ))
}
