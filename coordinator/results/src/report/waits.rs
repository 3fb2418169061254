//! Blocked time by its kind, and by the place in the program that blocked.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use anyhow::Result;
use rustc_hash::FxHashMap;
use serde::Serialize;

use super::scan::{Sums, Wait};
use crate::Text;
use crate::matrix::{Cell, Matrix, top_and_rest};
use crate::render::seconds;
use crate::samples::{Samples, Stacks, is_system};
use crate::tables::{EventRow, FrameRow, OFF_CPU, RUN_QUEUE, WAIT_KINDS};

#[derive(Debug, Serialize)]
pub struct Waits {
    /// With `run-queue`, which is no blocked time.
    pub kinds: Vec<WaitTotal>,
    /// Of blocked time, longest first.
    pub sites: Vec<WaitSite>,
}

#[derive(Clone, Debug, Serialize)]
pub struct WaitTotal {
    pub kind: Text,
    /// Summed over threads, so it can be more than the recording lasted.
    pub wait_ns: i64,
    pub nodes: BTreeMap<Text, i64>,
}

#[derive(Debug, Serialize)]
pub struct WaitSite {
    /// The innermost of the program's own functions.
    pub function: Text,
    pub caller: Option<Text>,
    /// What it called, such as `pthread_mutex_lock`.
    pub call: Option<Text>,
    #[serde(flatten)]
    pub total: WaitTotal,
}

impl WaitTotal {
    fn new(kind: &str) -> Self {
        Self { kind: kind.into(), wait_ns: 0, nodes: BTreeMap::new() }
    }

    fn add(&mut self, node: &Text, ns: i64) {
        self.wait_ns += ns;
        *self.nodes.entry(node.clone()).or_default() += ns;
    }

    fn cells(&self, nodes: &[&Text]) -> impl Iterator<Item = Cell> {
        let cell = |ns: &i64| Cell::new(*ns as f64, seconds(*ns));
        nodes.iter().map(move |node| self.nodes.get(*node).map_or(Cell::zero(), cell))
    }
}

type Place = (Text, Option<Text>, Option<Text>);

impl Waits {
    pub(super) fn of(samples: &Samples, sums: &Sums, events: &[EventRow]) -> Result<Option<Self>> {
        if !events.iter().any(|row| &*row.event == OFF_CPU) {
            return Ok(None);
        }
        let (stacks, mut places) = (samples.stacks()?, FxHashMap::default());
        let mut kinds =
            Vec::from_iter(WAIT_KINDS.into_iter().chain([RUN_QUEUE]).map(WaitTotal::new));
        let mut sites = BTreeMap::new();
        for Wait { node, kind, stack, sum } in &sums.waits {
            let place = places.entry(stack).or_insert_with(|| place(stacks, *stack));
            kinds
                .iter_mut()
                .filter(|total| total.kind == *kind)
                .for_each(|total| total.add(node, sum.weight));
            if let Some(place) = place.as_ref().filter(|_| &**kind != RUN_QUEUE) {
                sites
                    .entry((place.clone(), kind))
                    .or_insert_with(|| WaitTotal::new(kind))
                    .add(node, sum.weight);
            }
        }
        let site =
            |(((function, caller, call), _), total)| WaitSite { function, caller, call, total };
        let mut sites: Vec<_> = sites.into_iter().map(site).collect();
        sites.sort_by_key(|site| Reverse(site.total.wait_ns));
        Ok(Some(Self { kinds, sites }))
    }

    pub(super) fn by_kind(&self, nodes: &[&Text]) -> Matrix {
        let (mut matrix, mut blocked) =
            (Matrix::new(&["kind", ">fleet"], None), WaitTotal::new("all blocked"));
        let (kinds, queued): (Vec<_>, Vec<_>) =
            self.kinds.iter().partition(|it| &*it.kind != RUN_QUEUE);
        kinds.iter().flat_map(|total| &total.nodes).for_each(|(node, ns)| blocked.add(node, *ns));
        for total in
            kinds.into_iter().filter(|total| total.wait_ns > 0).chain([&blocked]).chain(queued)
        {
            matrix.add([total.kind.to_string(), seconds(total.wait_ns)], total.cells(nodes));
        }
        matrix
    }

    /// `None` if no wait has a stack.
    pub(super) fn by_site(&self, top: usize, nodes: &[&Text]) -> Option<Matrix> {
        self.sites.iter().find(|site| &*site.total.kind != "unknown")?;
        let mut matrix = Matrix::new(&["blocked in", "calling", "kind", ">fleet"], Some(1));
        let mut add = |name: String, call: Option<&str>, total: &WaitTotal| {
            matrix.add(
                [
                    name,
                    call.unwrap_or_default().into(),
                    total.kind.to_string(),
                    seconds(total.wait_ns),
                ],
                total.cells(nodes),
            );
        };
        let (shown, rest) = top_and_rest(&self.sites, top);
        for WaitSite { function, caller, call, total } in shown {
            let from = caller.as_ref().map(|caller| format!(" < {caller}")).unwrap_or_default();
            add(format!("{function}{from}"), call.as_deref(), total);
        }
        if let Some((name, rest)) = rest {
            let mut total = WaitTotal::new("");
            rest.iter()
                .flat_map(|site| &site.total.nodes)
                .for_each(|(node, ns)| total.add(node, *ns));
            add(name, None, &total);
        }
        Some(matrix)
    }
}

fn place(stacks: &Stacks, stack: usize) -> Option<Place> {
    let all = Vec::from_iter(stacks.frames_of(stack));
    let at = stacks.blocking_frame(stack);
    let name = |frame: &&FrameRow| frame.function.clone();
    let call = at.checked_sub(1).map(|inner| &all[inner]).filter(|it| !it.is_in_kernel());
    let caller = all.get(at + 1).filter(|frame| !is_system(frame));
    Some((name(all.get(at)?), caller.map(name), call.map(name)))
}
