//! Findings as sentences.

use super::judge::Judgement;
use super::members::By;
use super::statistics::median;
use super::{CounterOutlier, Identity, Kind, Outlier, Status};
use crate::Text;
use crate::ratios::{RATIOS, figure};
use crate::render::{abridged, counted, duration, shortened};
use crate::tables::RUN_QUEUE;

/// With fewer for each member, only a gross difference could have shown.
const LEAST_SAMPLES: f64 = 50.0;

const LONGEST_NAME: usize = 80;

pub fn verdict(
    judgement: &Judgement,
    counters: &[CounterOutlier],
    by: By,
    start_ns: i64,
) -> (Status, String) {
    let compared = Vec::from_iter(judgement.members.iter().filter(|it| it.compared_ns > 0));
    let fleet = counted(compared.len() as i64, by.noun());
    let and_more = |count: usize| match count {
        0 => String::new(),
        1 => " There is 1 more finding.".into(),
        count => format!(" There are {}.", counted(count as i64, "more finding")),
    };
    if let Some(worst) = judgement.outliers.first() {
        let is_alike = |it: &&Outlier| {
            it.kind == worst.kind && (it.kind == Kind::Slower || it.function == worst.function)
        };
        let alike = Vec::from_iter(judgement.outliers.iter().filter(is_alike));
        let others = judgement.outliers.len() - alike.len() + counters.len();
        return (Status::Outliers, finding(&alike, start_ns) + &and_more(others));
    }
    if let Some(worst) = counters.first() {
        return (Status::Outliers, worst.sentence.clone() + &and_more(counters.len() - 1));
    }
    let share = |(member, usual): &&(usize, f64)| judgement.members[*member].work_ns as f64 / usual;
    if let Some((member, usual)) =
        judgement.idle.iter().min_by(|a, b| share(a).total_cmp(&share(b)))
    {
        let least = &judgement.members[*member];
        let others = match judgement.idle.len() - 1 {
            0 => String::new(),
            count => format!(
                ", and {} also far below it",
                counted(count as i64, "other") + if count == 1 { " is" } else { " are" }
            ),
        };
        let (who, own, usual) =
            (names(&[&least.who]), duration(least.work_ns), duration(*usual as i64));
        let sentence = format!(
            "Uneven: none of the {fleet} lags, but {who} works for only {own} against a median of {usual}{others}."
        );
        return (Status::Uneven, sentence);
    }
    let why_not = match judgement.members.len() {
        0 | 1 => format!("there is only {}", counted(judgement.members.len() as i64, by.noun())),
        _ if compared.is_empty() && judgement.members.iter().any(|it| it.who.group.is_some()) => {
            format!("no two {}s of one group covered the same time", by.noun())
        }
        _ if compared.is_empty() => format!("no two {}s covered the same time", by.noun()),
        _ if compared.iter().all(|it| it.samples == 0) => {
            "no samples of CPU time were recorded, or none pass the filters".into()
        }
        _ if median(compared.iter().map(|it| it.samples as f64)) < LEAST_SAMPLES => {
            format!("the {fleet} have too few samples of CPU time to tell them apart")
        }
        _ if compared.iter().all(|it| (it.work_ns as f64) < judgement.least_ns) => {
            format!("the {fleet} do hardly anything but wait")
        }
        _ => {
            let within =
                if compared.iter().any(|it| it.who.group.is_some()) { " of its group" } else { "" };
            let scope = if judgement.is_mostly_unseen() { " in CPU time" } else { "" };
            return (
                Status::Balanced,
                format!(
                    "The {fleet} are balanced{scope}: none differs from the others{within} by enough to matter."
                ),
            );
        }
    };
    (Status::Inconclusive, format!("No verdict: {why_not}."))
}

/// What follows the verdict if the command failed on some nodes.
pub fn failures(failed: &[(Text, i64)]) -> Option<String> {
    let each = Vec::from_iter(failed.iter().map(|(node, code)| format!("{node} (exit {code})")));
    (!each.is_empty()).then(|| format!(" The command failed on {}.", abridged(&each, 3)))
}

/// They are of one kind and function, worst first.
pub fn finding(alike: &[&Outlier], start_ns: i64) -> String {
    let (worst, is_one) = (alike[0], alike.len() == 1);
    let function = worst.function.as_deref().map(|name| shortened(name, LONGEST_NAME));
    let verb = |one: &'static str, many| if is_one { one } else { many };
    let ratio = worst.member_ns as f64 / worst.median_ns.max(1) as f64;
    let (is, takes) = (verb("is", "are"), verb("takes", "take"));
    let what = match (worst.kind, &function) {
        (Kind::Extra, Some(name)) if worst.median_ns == 0 => {
            format!("{} {name}, which the others do not", verb("runs", "run"))
        }
        (Kind::Extra, Some(name)) => {
            format!("{} {name}, which the others hardly do", verb("runs", "run"))
        }
        (Kind::More, Some(name)) => {
            format!("{} {ratio:.2} times as long in {name}", verb("spends", "spend"))
        }
        (Kind::Blocked, Some(name)) => format!("{is} blocked off CPU in {name}"),
        (Kind::Blocked, None) if worst.event == Some(RUN_QUEUE) => {
            format!("{is} blocked off CPU, ready but given none")
        }
        (Kind::Blocked, None) if worst.event.is_none() => {
            format!("{is} blocked off CPU while the others wait")
        }
        (Kind::Blocked, None) => format!("{is} blocked off CPU"),
        _ => format!("{is} slower in everything, and {takes} {ratio:.2} times as long"),
    };
    let who = names(&Vec::from_iter(alike.iter().map(|it| &it.who)));
    let [excess, low, high] = [worst.excess_ns, worst.ci_low_ns, worst.ci_high_ns].map(duration);
    // The others' spinning is all that an inferred time has to go on.
    let bound = verb(if worst.event.is_none() { "at least " } else { "" }, "up to ");
    capitalized(&who, &worst.who)
        + &format!(
            " {what}: {bound}{excess} over the median (95% interval {low} to {high}), {}.",
            when(worst, start_ns)
        )
}

pub fn when(outlier: &Outlier, start_ns: i64) -> String {
    let offset = |time_ns: i64| duration(time_ns - start_ns);
    match outlier.throughout {
        true => "throughout".into(),
        false => format!("from {} to {}", offset(outlier.start_ns), offset(outlier.end_ns)),
    }
}

pub fn counter(who: &Identity, metric: &str, value: f64, median: f64) -> String {
    let name = capitalized(&names(&[who]), who);
    let [value, median] = [value, median].map(|it| figure(metric, it));
    let what = match RATIOS.iter().find(|ratio| ratio.name == metric) {
        Some(ratio) if ratio.is_share => format!("has a {metric} of {value}"),
        Some(_) => format!("runs {value} {metric}"),
        None => format!("counts {value} {metric}"),
    };
    format!("{name} {what}, against a median of {median}.")
}

/// `cn07`, `rank 2 (on cn01)`, `ranks 4, 5, 6 and 13 more (all on cn02)`.
pub fn names(all: &[&Identity]) -> String {
    let mut names = Vec::from_iter(
        all.iter().take(if all.len() > 4 { 3 } else { 4 }).map(|it| it.member.to_string()),
    );
    names.extend((all.len() > 4).then(|| format!("{} more", all.len() - 3)));
    let last = names.pop().unwrap_or_default();
    let list = if names.is_empty() { last } else { format!("{} and {last}", names.join(", ")) };
    match all {
        [one] if one.rank.is_some() => format!("rank {list} (on {})", one.node),
        [first, ..] if first.rank.is_some() && all.iter().all(|it| it.node == first.node) => {
            format!("ranks {list} (all on {})", first.node)
        }
        [first, ..] if first.rank.is_some() => format!("ranks {list}"),
        _ => list,
    }
}

/// A node's name keeps its case.
fn capitalized(names: &str, first: &Identity) -> String {
    if first.rank.is_some() { names.replacen('r', "R", 1) } else { names.into() }
}
