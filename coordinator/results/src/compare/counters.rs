//! Members whose counted events, or ratios such as instructions per cycle, are unlike the others'.

use std::collections::BTreeMap;

use anyhow::Result;
use rustc_hash::FxHashMap;

use super::cohorts::Cohort;
use super::members::{By, Roster};
use super::statistics::{Baseline, threshold};
use super::{CounterOutlier, words};
use crate::ratios::{MODES, RATIOS, Ratio};
use crate::tables::{CounterRow, share_measured};
use crate::{ResultFolder, Text};

/// A ratio must be this many times the median, or that part of it, and a share or a count the second.
const LEAST_FACTORS: [f64; 2] = [1.2, 2.0];

/// A share of misses must also be higher by this.
const LEAST_SHARE: f64 = 0.005;

const LEAST_COUNT: f64 = 1000.0;

/// These tell how long a member ran, or what else its machine did.
const NOT_COMPARED: [&str; 9] = [
    "cpu-clock",
    "task-clock",
    "context-switches",
    "cs",
    "cpu-migrations",
    "migrations",
    "cycles",
    "cpu-cycles",
    "ref-cycles",
];

/// For each event, each member's count, scaled up for multiplexing.
type Counts = BTreeMap<Text, BTreeMap<usize, f64>>;

/// Worst first.
pub fn outliers(
    result: &ResultFolder,
    roster: &Roster,
    cohorts: &[Cohort],
) -> Result<Vec<CounterOutlier>> {
    let mut found = Vec::new();
    for (cohort, counts) in cohorts.iter().zip(read(result, roster, cohorts)?) {
        let bar = threshold(2 * roster.members.len() * (counts.len() + RATIOS.len()));
        let mut flag = |metric: &str,
                        values: &BTreeMap<usize, f64>,
                        quantum,
                        is_far: &dyn Fn(f64, f64) -> bool| {
            let baselines = [Baseline::below_highest, Baseline::above_lowest];
            let [for_high, for_low] = baselines.map(|of| of(values.values().copied(), quantum));
            for (member, &value) in cohort.judged.iter().filter_map(|it| values.get_key_value(it)) {
                let usual = if value > for_high.median { for_high } else { for_low };
                if values.len() > 1
                    && usual.score(value).abs() >= bar
                    && is_far(value, usual.median)
                {
                    let (who, median) = (roster.members[*member].who.clone(), usual.median);
                    let sentence = words::counter(&who, metric, value, median);
                    found.push(CounterOutlier {
                        who,
                        metric: metric.into(),
                        value,
                        median,
                        sentence,
                    });
                }
            }
        };
        for Ratio { name: metric, above, below, is_share } in RATIOS {
            let named = |name: &str, modes| counts.get(&*format!("{name}{modes}"));
            let pair = MODES.iter().find_map(|it| named(above, it).zip(named(below, it)));
            let Some((above, below)) = pair else { continue };
            let below = BTreeMap::from_iter(below.iter().filter(|it| *it.1 >= LEAST_COUNT));
            let ratios = above
                .iter()
                .filter_map(|(member, count)| Some((*member, count / *below.get(member)?)));
            let quantum =
                below.values().map(|count| 1.0 / **count).fold(f64::MIN_POSITIVE, f64::max);
            // Of two members, only the worse is named.
            let names_high = below.len() > 2;
            flag(metric, &ratios.collect(), quantum, &|value, median| match is_share {
                true => value >= (LEAST_FACTORS[1] * median).max(median + LEAST_SHARE),
                false => {
                    value * LEAST_FACTORS[0] <= median
                        || (names_high && value >= LEAST_FACTORS[0] * median)
                }
            });
        }
        for (event, values) in &counts {
            let name =
                event.split_once(':').filter(|it| it.1.len() == 1).map_or(&**event, |it| it.0);
            let is_in_ratio = RATIOS.iter().any(|it| {
                it.below == name
                    || (it.above == name && counts.keys().any(|other| other.starts_with(it.below)))
            });
            if !NOT_COMPARED.contains(&name) && !is_in_ratio {
                flag(event, values, 1.0, &|value, median| {
                    value >= (LEAST_FACTORS[1] * median).max(median + LEAST_COUNT)
                });
            }
        }
    }
    let distance = |it: &CounterOutlier| (it.value / it.median).ln().abs();
    found.sort_by(|a, b| distance(b).total_cmp(&distance(a)));
    Ok(found)
}

/// A reading is shared out evenly over its interval.
fn read(result: &ResultFolder, roster: &Roster, cohorts: &[Cohort]) -> Result<Vec<Counts>> {
    let key =
        |node: &Text, rank: Option<i64>| (node.clone(), rank.filter(|_| roster.by == By::Rank));
    let mut places = FxHashMap::<_, Vec<_>>::default();
    for (place, cohort) in cohorts.iter().enumerate() {
        for &member in &cohort.members {
            let who = &roster.members[member].who;
            places.entry(key(&who.node, who.rank)).or_default().push((place, member));
        }
    }
    let mut all = vec![Counts::new(); cohorts.len()];
    let columns =
        ["node", "rank", "event", "start_ns", "end_ns", "value", "enabled_ns", "running_ns"];
    result.each_row(&columns, |row: CounterRow| {
        let measured = share_measured(row.enabled_ns, row.running_ns);
        for &(cohort, member) in places.get(&key(&row.node, row.rank)).into_iter().flatten() {
            let inside = cohorts[cohort].time.overlap_ns(row.start_ns..row.end_ns);
            if inside > 0 && measured > 0.0 {
                let share = inside as f64 / (row.end_ns - row.start_ns) as f64;
                *all[cohort].entry(row.event.clone()).or_default().entry(member).or_default() +=
                    row.value as f64 / measured * share * roster.members[member].for_ranks;
            }
        }
    })?;
    Ok(all)
}
