//! Sums up the findings as a status and a sentence.

use fleetprof_core::batch::UNSAMPLED;
use fleetprof_core::text::{format_duration, join_first, pluralize};
use fleetprof_results::Text;
use serde::Serialize;

use super::detection::Detection;
use super::finding::Deficit;
use super::sentences::{imbalance_sentence, member_names, outlier_sentence, short_name};
use crate::model::statistics::median;
use crate::model::{MemberKind, UNSAMPLED_MEANING};

/// With fewer samples for each member, only a gross difference could have shown.
const MIN_SAMPLES: f64 = 50.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum VerdictStatus {
    Balanced,
    Outliers,
    /// No member does more than most, but they take turns to be late, or some do much less.
    Uneven,
    /// The job was stuck at the end, which matters more than any difference.
    Stuck,
    /// There are too few members or samples, or some member could not be compared.
    Inconclusive,
}

/// With any `gaps`, members that show no difference are not called balanced.
pub fn verdict(
    detection: &Detection,
    gaps: &[String],
    by: MemberKind,
    start_ns: i64,
) -> (VerdictStatus, String) {
    let counters = &detection.counter_outliers;
    let compared = Vec::from_iter(detection.members.iter().filter(|times| times.compared_ns > 0));
    let fleet = pluralize(compared.len() as i64, by.noun());
    let and_more = |count: usize| match count {
        0 => String::new(),
        1 => " There is 1 more finding.".into(),
        count => format!(" There are {}.", pluralize(count as i64, "more finding")),
    };
    if let Some(worst) = detection.outliers.first() {
        let alike = Vec::from_iter(detection.outliers.iter().filter(|other| other.is_like(worst)));
        let others =
            detection.outliers.len() - alike.len() + detection.imbalances.len() + counters.len();
        return (VerdictStatus::Outliers, outlier_sentence(&alike, start_ns) + &and_more(others));
    }
    if let [worst, rest @ ..] = &detection.imbalances[..] {
        return (
            VerdictStatus::Uneven,
            imbalance_sentence(worst, by) + &and_more(rest.len() + counters.len()),
        );
    }
    if let Some(worst) = counters.first() {
        return (VerdictStatus::Outliers, worst.sentence.clone() + &and_more(counters.len() - 1));
    }
    if let Some(sentence) = uneven(detection, &fleet) {
        return (VerdictStatus::Uneven, sentence);
    }
    let has_groups = detection.members.iter().any(|times| times.id.group.is_some());
    let why_not = match detection.members.len() {
        0 | 1 => format!("there is only {}", pluralize(detection.members.len() as i64, by.noun())),
        _ if compared.is_empty() && has_groups => {
            format!("no two {}s of one group covered the same time", by.noun())
        }
        _ if compared.is_empty() => format!("no two {}s covered the same time", by.noun()),
        _ if compared.iter().all(|times| times.samples == 0) => {
            "no samples of CPU time were recorded, or none pass the filters".into()
        }
        _ if median(compared.iter().map(|times| times.samples as f64)) < MIN_SAMPLES => {
            format!("the {fleet} have too few samples of CPU time to tell them apart")
        }
        _ if compared.iter().all(|times| (times.work_ns as f64) < detection.min_excess_ns) => {
            format!("the {fleet} do hardly anything but wait")
        }
        _ if !gaps.is_empty() => {
            let gaps = gaps.join("; ");
            format!("{gaps}. Where they could be compared, {fleet} showed no difference")
        }
        _ => {
            let is_grouped = compared.iter().any(|times| times.id.group.is_some());
            let within = if is_grouped { " of its group" } else { "" };
            let scope = if detection.is_mostly_off_cpu() { " in CPU time" } else { "" };
            let why = format!("none differs from the others{within} by enough to matter");
            return (VerdictStatus::Balanced, format!("The {fleet} are balanced{scope}: {why}."));
        }
    };
    (VerdictStatus::Inconclusive, format!("No verdict: {why_not}."))
}

/// The sentence for the largest deficit. The fault may be that member's, or shared by most others.
fn uneven(detection: &Detection, fleet: &str) -> Option<String> {
    let lack = |deficit: &&Deficit| (deficit.median_ns - deficit.ns) as i64;
    let worst = detection.deficits.iter().max_by_key(lack)?;
    let others = match detection.deficits.len() - 1 {
        0 => String::new(),
        1 => ", and 1 other is also below it".into(),
        count => format!(", and {} are also below it", pluralize(count as i64, "other")),
    };
    let location = match worst.function.as_deref() {
        None => String::new(),
        Some(UNSAMPLED) => format!(" in {UNSAMPLED}, which is {UNSAMPLED_MEANING},"),
        Some(name) => format!(" in {}", short_name(name)),
    };
    let who = member_names(&[&detection.members[worst.member].id]);
    let [own, usual] = [worst.ns, worst.median_ns].map(|ns| format_duration(ns as i64));
    Some(format!(
        "Uneven: none of the {fleet} does more than most, but {who} works for only {own}{location} \
         against a median of {usual}{others}. Either it is idle or stuck, or most have too much to do."
    ))
}

/// The sentence that follows the verdict if the command failed on some nodes.
pub fn failures(failed: &[(Text, i64)]) -> Option<String> {
    let each = Vec::from_iter(failed.iter().map(|(node, code)| format!("{node} (exit {code})")));
    (!each.is_empty()).then(|| format!(" The command failed on {}.", join_first(&each, 3)))
}
