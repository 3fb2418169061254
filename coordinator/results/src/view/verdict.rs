//! What the page takes from the comparison.

use rustc_hash::FxHashMap;
use serde::Serialize;

use super::axis::Axis;
use super::members::Members;
use super::packing::{Coarsened, NAME_LENGTH, SENTENCE_LENGTH, shortened};
use crate::compare::{Comparison, Identity, Kind, Status};
use crate::samples::{NULL, Samples};

const MOST_FINDINGS: usize = 200;
const MOST_CALLERS: usize = 12;

#[derive(Serialize)]
pub struct Verdict {
    status: Status,
    pub sentence: String,
    findings: Vec<Finding>,
    notes: Vec<String>,
}

/// The page's `Finding`.
#[derive(Default, Serialize)]
struct Finding {
    member: u32,
    /// Null for a counter.
    kind: Option<Kind>,
    sentence: String,
    function: Option<String>,
    callers: Vec<String>,
    span: Option<[i64; 2]>,
    excess: Option<Excess>,
}

#[derive(Serialize)]
struct Excess {
    ns: i64,
    low_ns: i64,
    high_ns: i64,
}

impl Verdict {
    /// Also gives each of the members its group.
    pub fn of(
        comparison: &Comparison,
        samples: &Samples,
        members: &mut Members,
        axis: &Axis,
        coarsened: &mut Coarsened,
    ) -> Self {
        let place = |who: &Identity| {
            members.place(samples.place_of(&who.node)? as i64, who.rank.unwrap_or(NULL))
        };
        let outliers = comparison.outliers.iter().filter_map(|it| {
            let function = it.function.as_ref().filter(|_| it.kind != Kind::Slower);
            let callers = it.callers.iter().take(MOST_CALLERS).rev();
            Some(Finding {
                member: place(&it.who)?,
                kind: Some(it.kind),
                sentence: shortened(&it.sentence, SENTENCE_LENGTH),
                function: function.map(|name| shortened(name, NAME_LENGTH)),
                callers: callers.map(|name| shortened(name, NAME_LENGTH)).collect(),
                span: (!it.throughout).then(|| axis.relative(it.start_ns..it.end_ns)),
                excess: Some(Excess {
                    ns: it.excess_ns,
                    low_ns: it.ci_low_ns,
                    high_ns: it.ci_high_ns,
                }),
            })
        });
        let counters = comparison.counter_outliers.iter().filter_map(|it| {
            let sentence = shortened(&it.sentence, SENTENCE_LENGTH);
            Some(Finding { member: place(&it.who)?, sentence, ..Finding::default() })
        });
        let mut findings = Vec::from_iter(outliers.chain(counters));
        coarsened.keep_first(&mut findings, MOST_FINDINGS, "findings");

        let groups = comparison
            .members
            .iter()
            .filter_map(|it| Some((place(&it.who)?, it.who.group.clone()?)));
        for (place, group) in FxHashMap::from_iter(groups) {
            members.all[place as usize].group = Some(shortened(&group, NAME_LENGTH));
        }
        Self {
            status: comparison.status,
            sentence: shortened(&comparison.verdict, SENTENCE_LENGTH),
            findings,
            notes: comparison.notes.iter().map(|note| shortened(note, SENTENCE_LENGTH)).collect(),
        }
    }
}
