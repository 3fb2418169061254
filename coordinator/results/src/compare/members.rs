//! Who is compared: nodes or ranks, their groups, and the time that each covered.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::statistics::median;
use super::{Groups, Identity, Options, Unfit};
use crate::Text;
use crate::render::{abridged, printable};
use crate::samples::{Field, NULL, Samples};
use crate::spans::Spans;
use crate::tables::{CPU_CLOCK, NodeRow, WindowRow};

const USUAL_LABEL: &str = "role";

/// With more than this share of stacks cut short, outer functions have lost time.
const NOTABLE_CUT_SHARE: f64 = 0.05;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum By {
    Node,
    Rank,
}

impl By {
    pub fn noun(self) -> &'static str {
        ["node", "rank"][self as usize]
    }
}

#[derive(Clone, Debug, Default)]
pub struct Member {
    pub who: Identity,
    pub covered: Spans,
    /// What its CPU time is multiplied by, for lost samples and for an unusual number of ranks.
    pub scale: f64,
    /// The second alone.
    pub for_ranks: f64,
    /// A job's rank did not exist before its first window, where a node was only not seen.
    pub began_with_window: bool,
    /// Its program paused itself, so time without samples says nothing.
    pub was_gated: bool,
    pub has_cut_stacks: bool,
}

pub struct Roster {
    pub by: By,
    pub members: Vec<Member>,
    pub grouped_by: Option<String>,
    /// Some nodes could not sample the kernel, so it is left out for all.
    pub hides_kernel: bool,
    pub has_uneven_ranks: bool,
    /// By the node's place and the rank, which is `NULL` for a whole node.
    places: FxHashMap<(i64, i64), usize>,
}

impl Roster {
    pub fn read(samples: &Samples, options: &Options) -> Result<Self> {
        let mut windows = BTreeMap::<_, Vec<_>>::new();
        for row in samples.result.rows::<WindowRow>()? {
            if let Some(node) = samples.place_of(&row.node) {
                windows.entry((node, row.rank)).or_default().push(row);
            }
        }
        let is_job = windows.keys().any(|(_, rank)| rank.is_some());
        let known = BTreeSet::from_iter(windows.keys().filter_map(|(_, rank)| *rank));
        windows.retain(|(_, rank), _| !is_job || samples.filter.keeps_rank(*rank));
        if let Some((first, last)) = known.first().zip(known.last()).filter(|_| windows.is_empty())
        {
            let why = format!("--rank leaves no rank; the result has those from {first} to {last}");
            return Err(Unfit(why).into());
        }
        let ranks = match is_job {
            true => windows.keys().filter_map(|(node, rank)| Some(((*rank)?, *node))).collect(),
            false => sampled_ranks(samples, options.by)?,
        };
        let by = options.by.unwrap_or(if ranks.len() > 1 { By::Rank } else { By::Node });
        if by == By::Rank && ranks.is_empty() {
            let why = "no sample has a rank; record with --job, or compare --by node";
            return Err(Unfit(why.into()).into());
        }
        let keys = match by {
            By::Node => Vec::from_iter((0..samples.nodes.len()).map(|node| (node, None))),
            By::Rank => Vec::from_iter(ranks.iter().map(|(rank, node)| (*node, Some(*rank)))),
        };
        let mut ranks_on = vec![0.0; samples.nodes.len()];
        ranks.iter().filter(|_| by == By::Node).for_each(|(_, node)| ranks_on[*node] += 1.0);
        let usual_ranks = median(ranks_on.iter().copied().filter(|count| *count > 0.0));

        let member = |&(node, rank): &(usize, Option<i64>)| {
            let (row, own) = (&samples.nodes[node], rank.filter(|_| is_job));
            let rows =
                windows.range((node, own)..=(node, own.or(Some(i64::MAX)))).flat_map(|it| it.1);
            let is_repeated = |rank| ranks.range((rank, 0)..=(rank, usize::MAX)).nth(1).is_some();
            let name = match rank {
                Some(rank) if is_repeated(rank) => format!("{rank}@{}", row.node).into(),
                Some(rank) => rank.to_string().into(),
                None => row.node.clone(),
            };
            let for_ranks = if ranks_on[node] > 0.0 { usual_ranks / ranks_on[node] } else { 1.0 };
            let share = |count: i64| count as f64 / row.samples.max(1) as f64;
            // Samples are lost before they are thinned.
            let heard = (row.samples + row.thinned_samples).max(1) as f64;
            Member {
                who: Identity { member: name, node: row.node.clone(), rank, group: None },
                covered: samples
                    .filter
                    .clip(rows.clone().map(|it| it.start_ns..it.end_ns).collect()),
                scale: for_ranks * (1.0 + row.lost_samples as f64 / heard),
                for_ranks,
                began_with_window: is_job && samples.filter.time.is_none(),
                was_gated: row.resumed_ns.is_some() || rows.clone().any(|it| it.gated),
                has_cut_stacks: share(row.truncated_samples + row.broken_samples)
                    > NOTABLE_CUT_SHARE,
            }
        };
        let sees_kernel = |sees| samples.nodes.iter().any(|row| row.kernel_visible == Some(sees));
        let places = keys.iter().map(|(node, rank)| (*node as i64, rank.unwrap_or(NULL)));
        let mut this = Self {
            by,
            members: keys.iter().map(member).collect(),
            grouped_by: None,
            hides_kernel: sees_kernel(true) && sees_kernel(false),
            has_uneven_ranks: ranks_on.iter().any(|count| *count > 0.0 && *count != usual_ranks),
            places: places.zip(0..).collect(),
        };
        this.group(samples, &options.groups)?;
        Ok(this)
    }

    /// From a node's place and a rank, as a batch has them.
    pub fn place_of(&self, node: i64, rank: i64) -> Option<usize> {
        self.places.get(&(node, if self.by == By::Rank { rank } else { NULL })).copied()
    }

    /// The time after a crash is no evidence that the others are slow.
    /// Returns the nodes whose command failed, with its exit code, unless it ended alike on all.
    pub fn end_the_failed(&mut self, samples: &Samples) -> Result<Vec<(Text, i64)>> {
        let codes = Vec::from_iter(samples.nodes.iter().map(|row| row.exit_code.unwrap_or(0)));
        if codes.iter().all(|code| *code == codes[0]) {
            return Ok(Vec::new());
        }
        let never = || vec![i64::MIN; codes.len()];
        let latest = samples.fold(&[Field::Node, Field::Time], never, |latest, batch| {
            for (node, time) in batch[Field::Node].iter().zip(&batch[Field::Time]) {
                latest[*node as usize] = latest[*node as usize].max(*time);
            }
        })?;
        for member in &mut self.members {
            if let Some(node) = samples.place_of(&member.who.node).filter(|it| codes[*it] != 0) {
                let end = latest.iter().map(|it| it[node]).max().unwrap_or(i64::MIN);
                member.covered = member.covered.clip(i64::MIN..end + 1).collect();
            }
        }
        let nodes = samples.nodes.iter().map(|row| row.node.clone());
        Ok(nodes.zip(codes).filter(|(_, code)| *code != 0).collect())
    }

    fn group(&mut self, samples: &Samples, groups: &Groups) -> Result<()> {
        let key = match groups {
            Groups::None => return Ok(()),
            Groups::Usual => USUAL_LABEL,
            Groups::By(key) => key,
        };
        let labels = BTreeSet::from_iter(samples.nodes.iter().flat_map(|row| row.labels.keys()));
        let of_nodes = |value: &dyn Fn(&NodeRow) -> Option<Text>| {
            let row = |it: &Member| Some(&samples.nodes[samples.place_of(&it.who.node)?]);
            Vec::from_iter(self.members.iter().map(|member| value(row(member)?)))
        };
        let values = match key {
            _ if labels.iter().any(|label| *label == key) => {
                of_nodes(&|row| row.labels.get(key).map(|value| value.as_str().into()))
            }
            _ if matches!(groups, Groups::Usual) => return Ok(()),
            "cpu_model" => of_nodes(&|row| row.cpu_model.clone()),
            "process" => self.busiest_processes(samples)?,
            _ => {
                let known = labels.iter().map(|it| it.as_str()).chain(["process", "cpu_model"]);
                let known = abridged(&Vec::from_iter(known), 12);
                let why =
                    format!("no node has the label {key:?}; --group-by one of these: {known}");
                return Err(Unfit(printable(&why).into()).into());
            }
        };
        if values.iter().any(|value| *value != values[0]) {
            self.members.iter_mut().zip(values).for_each(|(it, value)| it.who.group = value);
            self.grouped_by = Some(key.into());
        }
        Ok(())
    }

    fn busiest_processes(&self, samples: &Samples) -> Result<Vec<Option<Text>>> {
        let (clock, mut busiest) = (samples.number(CPU_CLOCK), vec![(0, None); self.members.len()]);
        let fields = [Field::Node, Field::Rank, Field::Process, Field::Event];
        let sums = samples.sum_with(&fields, |batch, row| {
            let [node, rank, process, event] = fields.map(|field| batch[field][row]);
            Some((self.place_of(node, rank).filter(|_| event == clock)?, process))
        })?;
        for ((member, process), sum) in sums {
            busiest[member] = busiest[member].clone().max((sum.weight, samples.text(process)));
        }
        Ok(busiest.into_iter().map(|(_, name)| name).collect())
    }
}

/// Each rank with its node's place, for a recording that attached. Unless they are asked for, ranks
/// count only if most of the first samples have one.
fn sampled_ranks(samples: &Samples, by: Option<By>) -> Result<BTreeSet<(i64, usize)>> {
    if by != Some(By::Rank) {
        let first = samples.first(Field::Rank)?;
        if first.iter().filter(|rank| **rank != NULL).count() * 2 <= first.len() {
            return Ok(BTreeSet::new());
        }
    }
    let keys = samples.sum_by([Field::Rank, Field::Node])?.into_keys();
    Ok(keys.filter(|[rank, _]| *rank != NULL).map(|[rank, node]| (rank, node as usize)).collect())
}
