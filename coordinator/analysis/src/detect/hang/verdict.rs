//! Decides from the groups whether the job is stuck, and which members it waits for.

use std::cmp::Reverse;

use fleetprof_core::text::format_duration;
use serde::Serialize;

use super::activity::Activity;
use super::groups::StackGroup;
use super::lead::Certainty;
use super::traffic::Traffic;
use crate::detect::waiting::ParallelRuntime;
use crate::model::MemberId;
use crate::model::member_ranges::name_ranges;

/// Less than this shows no more than a moment of a healthy job.
const MIN_WATCHED_NS: i64 = 400_000_000;

const MAX_NAMED_SUSPECTS: usize = 3;
const MAX_RANGE_CHARS: usize = 60;

const GPU_MAY_WORK: &str = "Nothing moved on the hosts in {time}, but a GPU may be at work.";

/// Parts of the names of calls that wait for one peer, and so suggest a message that is never sent.
const POINT_TO_POINT: [&str; 5] = ["recv", "send", "probe", "_wait", "_test"];

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum HangStatus {
    Stuck,
    Progressing,
    Inconclusive,
}

pub struct Evidence {
    pub traffic: Traffic,
    pub has_unmeasured_traffic: bool,
    pub has_ranks_elsewhere: bool,
    pub is_absence_unsure: bool,
    pub watched_ns: i64,
}

/// Marks the suspects, sorts them first, and returns the status and the verdict.
pub fn judge(groups: &mut [StackGroup], evidence: &Evidence) -> (HangStatus, String) {
    groups.sort_by_key(|group| (Reverse(group.members.len()), oddness(group)));
    let (status, reason) = match decide(groups, evidence) {
        (HangStatus::Stuck, _) if evidence.watched_ns < MIN_WATCHED_NS => (
            HangStatus::Inconclusive,
            "That is too short a time to tell; give a longer --duration.",
        ),
        decided => decided,
    };
    groups
        .sort_by_key(|group| group.suspect.then_some((group.state, group.members.len())).ok_or(()));
    let reason = reason.replace("{time}", &format_duration(evidence.watched_ns));
    let sentences = [format!("{status:?}.")].into_iter().chain(describe(groups)).chain([reason]);
    (status, Vec::from_iter(sentences.filter(|sentence| !sentence.is_empty())).join(" "))
}

/// Of two groups of one size, which is more likely to be the one that the other waits for.
fn oddness(group: &StackGroup) -> u8 {
    let call = group.call.as_deref().unwrap_or_default().to_lowercase();
    match group.runtime {
        Some(_) if POINT_TO_POINT.iter().any(|part| call.contains(part)) => 2,
        Some(_) if call.contains("finalize") || call.contains("destroy") => 1,
        _ => 0,
    }
}

/// Whether one group is at a later line than the other, where their stacks part. It has then most
/// likely skipped the other's call.
fn is_further_on(one: &StackGroup, other: &StackGroup) -> Option<bool> {
    let mut pairs = one.path.iter().rev().zip(other.path.iter().rev());
    let (own, others) =
        pairs.find(|(own, others)| (&own.function, own.line) != (&others.function, others.line))?;
    (own.function == others.function).then_some(own.line? > others.line?)
}

fn mark(groups: &mut [StackGroup], is_suspect: impl Fn(&StackGroup) -> bool) -> bool {
    groups.iter_mut().for_each(|group| group.suspect = is_suspect(group));
    groups.iter().any(|group| group.suspect)
}

fn decide(groups: &mut [StackGroup], evidence: &Evidence) -> (HangStatus, &'static str) {
    use {Activity::*, HangStatus::*};
    let has = |groups: &[StackGroup], state| groups.iter().any(|group| group.state == state);
    if mark(groups, |group| group.state == Deadlocked) {
        return (Stuck, "");
    }
    let is_in_mpi = groups.iter().any(|group| group.runtime == Some(ParallelRuntime::Mpi));
    let moves_data = evidence.traffic >= if is_in_mpi { Traffic::Light } else { Traffic::Heavy };
    if !has(groups, Waiting) {
        return without_waiters(groups, moves_data);
    }
    if moves_data {
        // A little data may be no more than a logger's.
        let is_light = evidence.traffic == Traffic::Light;
        return match mark(groups, |group| {
            matches!(group.state, Stopped | Uninterruptible | Unreachable)
                || (is_light && (group.state == Ended || group.certainty == Certainty::Sure))
        }) {
            true => (Inconclusive, "The others still exchange data."),
            false => (Progressing, "Data moves between them."),
        };
    }
    // One large message may take longer than the watch.
    let mut others = groups.iter().filter(|group| group.state != Waiting);
    if has(groups, Working) && others.all(|group| group.state == Working && group.copies) {
        return (Progressing, "A large message is being copied or reduced.");
    }
    let is_on_gpu = groups.iter().any(|group| group.runtime == Some(ParallelRuntime::Gpu));
    // Whatever else is wrong, a member that works may yet set the others free.
    if mark(groups, |group| group.state != Waiting && group.state != Unknown) {
        let suspects = || groups.iter().filter(|group| group.suspect);
        return match suspects().map(|group| group.certainty).min() {
            _ if has(groups, Working) => (
                Inconclusive,
                "No data moved in {time}, so this is a long computation or a loop that never ends.",
            ),
            _ if has(groups, Unknown) => (Inconclusive, "Some stacks could not be read."),
            Some(Certainty::Unsure) => {
                (Inconclusive, "Nothing moved in {time}, but that wait may end by itself.")
            }
            _ if evidence.is_absence_unsure => (
                Inconclusive,
                "Nothing moved in {time}, but the missing ones may only be out of sight.",
            ),
            Some(Certainty::IfAwaited) if is_on_gpu => (Inconclusive, GPU_MAY_WORK),
            _ => (Stuck, ""),
        };
    }
    if mark(groups, |group| group.state == Unknown) {
        return (Inconclusive, "");
    }
    let order = |group: &StackGroup| (group.members.len(), oddness(group));
    let usual = match groups {
        [first, second, ..] if order(first) == order(second) => {
            is_further_on(first, second).map(usize::from)
        }
        _ => Some(0),
    };
    groups.iter_mut().enumerate().for_each(|(index, group)| group.suspect = Some(index) != usual);
    match () {
        () if evidence.has_ranks_elsewhere => (
            Inconclusive,
            "Nothing moved in {time}, but the job has more ranks, on hosts that were not selected.",
        ),
        () if groups.iter().any(|group| group.certainty == Certainty::Unsure) => {
            (Inconclusive, "No data moved in {time}, but other threads of theirs are running.")
        }
        () if is_on_gpu => (Inconclusive, GPU_MAY_WORK),
        () if evidence.has_unmeasured_traffic && is_in_mpi => (
            Inconclusive,
            "None returned in {time}, but their traffic could not be measured, so this may be a long transfer.",
        ),
        () if groups.len() == 1 => (
            Stuck,
            "No data moves between them, so check that their arguments and communicators match.",
        ),
        () => (Stuck, ""),
    }
}

/// No member waits in a parallel runtime, so a wait may be by design.
fn without_waiters(groups: &mut [StackGroup], moves_data: bool) -> (HangStatus, &'static str) {
    use {Activity::*, HangStatus::*};
    let is_at_work = |group: &StackGroup| {
        group.state == Working || (group.state == Looping && group.certainty < Certainty::Sure)
    };
    if groups.iter().any(|group| group.state == Working) {
        let only_polls =
            !moves_data && groups.iter().all(|group| group.state != Working || group.polls);
        return match mark(groups, |group| {
            matches!(group.state, Stopped | Uninterruptible | Unreachable)
                || (only_polls && group.state != Working)
        }) {
            _ if only_polls => (
                Inconclusive,
                "No data moved in {time}, so this may be polling for a message that never comes.",
            ),
            true => (Inconclusive, "The others are still at work."),
            false => (Progressing, ""),
        };
    }
    if !groups.iter().any(is_at_work) && mark(groups, |group| group.certainty == Certainty::Sure) {
        return (Stuck, "");
    }
    let is_alone = groups.len() == 1;
    mark(groups, |group| {
        group.state == Unreachable || (!is_alone && matches!(group.state, Blocked | Locked | Ended))
    });
    match groups.iter().all(|group| group.state >= Unknown) {
        true => (Inconclusive, ""),
        false => (Inconclusive, "Nothing changed in {time}, which may be by design."),
    }
}

/// As in `Rank 17`, `Ranks 0-16,18-63` or `cn[01-04]`.
pub fn subject(members: &[MemberId]) -> String {
    let names = name_ranges(members.iter().map(|id| &*id.member), MAX_RANGE_CHARS);
    match members {
        [MemberId { rank: Some(_), .. }] => format!("Rank {names}"),
        [MemberId { rank: Some(_), .. }, ..] => format!("Ranks {names}"),
        _ => names,
    }
}

/// A sentence for the largest group that is no suspect, and one for each suspect.
fn describe(groups: &[StackGroup]) -> Vec<String> {
    let (suspects, others) = groups.split_at(groups.iter().filter(|group| group.suspect).count());
    let plain = |group: &StackGroup| {
        format!("{} {}.", subject(&group.members), group.phrase.whole(group.members.len() == 1))
    };
    let size =
        |groups: &[StackGroup]| groups.iter().map(|group| group.members.len()).sum::<usize>();
    let more = |count: usize, what: &str| {
        (count > 0)
            .then(|| format!("{count} more {} {what}.", if count == 1 { "is" } else { "are" }))
    };
    let usual = others.iter().find(|group| group.runtime.is_some()).or(others.first());
    let mut sentences = Vec::from_iter(usual.map(plain));
    let is_contrast = usual.is_some_and(|group| group.state == Activity::Waiting);
    for group in suspects.iter().take(MAX_NAMED_SUSPECTS) {
        let (is_one, who) = (group.members.len() == 1, subject(&group.members));
        sentences.push(match is_contrast && group.state < Activity::Unknown {
            true if is_one => format!("{who} does not: it {}.", group.phrase.whole(true)),
            true => format!("{who} do not: they {}.", group.phrase.whole(false)),
            false => plain(group),
        });
    }
    sentences.extend(more(size(suspects.get(MAX_NAMED_SUSPECTS..).unwrap_or_default()), "suspect"));
    // A slow job's verdict also names what the waiting members wait for.
    let working =
        others.iter().find(|group| group.state == Activity::Working && group.runtime.is_none());
    let working = working.filter(|_| usual.is_some_and(|group| group.runtime.is_some()));
    sentences.extend(working.map(plain));
    let named: usize = usual.into_iter().chain(working).map(|group| group.members.len()).sum();
    sentences.extend(more(size(others) - named, "elsewhere"));
    sentences
}
