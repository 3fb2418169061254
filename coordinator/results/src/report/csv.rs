//! One section of a report as CSV, with a row for each of its things on each node.

use anyhow::Result;
use serde_json::{Value, json};

use super::{HotFunction, Report, Section};
use crate::render::csv;
use crate::tables::MEASURED;

impl Report {
    /// Without `only`, the first section that the result has.
    pub fn to_csv(&self, only: Option<Section>) -> Result<String> {
        let mut rows = Vec::new();
        let columns: &[&str] = match only
            .or(self.sections().first().copied())
            .unwrap_or(Section::Hotspots)
        {
            Section::Hotspots => {
                rows.extend(function_rows(self.event, &self.functions));
                &["node", "function", "module", "samples", "cpu_ns", "share"]
            }
            Section::Events => {
                rows.extend(
                    self.profiles.iter().flat_map(|it| function_rows(&it.event, &it.functions)),
                );
                &["node", "event", "function", "module", "samples", "weight", "share"]
            }
            Section::Waits => {
                for site in self.waits.iter().flat_map(|waits| &waits.sites) {
                    rows.extend(site.total.nodes.iter().map(|(node, ns)| json!({
                        "node": node, "kind": site.total.kind, "function": site.function, "caller": site.caller, "call": site.call, "wait_ns": ns
                    })));
                }
                for queued in self.waits.iter().filter_map(|waits| waits.kinds.last()) {
                    rows.extend(queued.nodes.iter().map(
                        |(node, ns)| json!({ "node": node, "kind": queued.kind, "wait_ns": ns }),
                    ));
                }
                &["node", "kind", "function", "caller", "call", "wait_ns"]
            }
            Section::Counts => {
                for counted in &self.counts {
                    rows.extend(counted.nodes.iter().map(|(node, it)| json!({
                        "node": node, "event": counted.event, "unit": counted.unit, "status": it.status, "total": it.total, "share_measured": it.share_measured
                    })));
                }
                for it in &self.metrics {
                    rows.extend(it.nodes.iter().map(|(node, value)| json!({
                        "node": node, "event": it.metric, "unit": "derived", "status": MEASURED, "total": value
                    })));
                }
                &["node", "event", "unit", "status", "total", "share_measured"]
            }
            Section::Calls => {
                for it in &self.calls {
                    rows.extend(it.nodes.iter().map(|(node, calls)| json!({ "node": node, "function": it.function, "module": it.module, "calls": calls })));
                }
                &["node", "function", "module", "calls"]
            }
            Section::Concurrency => {
                for it in
                    self.concurrency.iter().flat_map(|all| all.nodes.iter().chain(&all.processes))
                {
                    rows.extend(it.ns_by_threads.iter().enumerate().map(|(threads, ns)| json!({
                        "node": it.node, "pid": it.pid, "process": it.process, "threads": threads, "duration_ns": ns
                    })));
                }
                &["node", "pid", "process", "threads", "duration_ns"]
            }
            Section::Regions => {
                for it in self.regions.iter().flat_map(|regions| &regions.names) {
                    for (node, times) in &it.nodes {
                        let mut row = json!(times);
                        (row["node"], row["kind"]) = (json!(node), json!(it.kind));
                        (row["domain"], row["name"]) = (json!(it.domain), json!(it.name));
                        rows.push(row);
                    }
                }
                &[
                    "node",
                    "kind",
                    "domain",
                    "name",
                    "count",
                    "slow",
                    "good",
                    "fast",
                    "min_ns",
                    "p50_ns",
                    "p90_ns",
                    "p99_ns",
                    "max_ns",
                    "total_ns",
                    "cpu_ns",
                    "are_classes_estimated",
                ]
            }
            Section::Idle => {
                rows.extend(
                    self.concurrency
                        .iter()
                        .flat_map(|it| function_rows(self.event, &it.idle_functions)),
                );
                &["node", "function", "module", "samples", "weight", "share"]
            }
        };
        csv(columns, rows)
    }
}

fn function_rows(event: &str, functions: &[HotFunction]) -> impl Iterator<Item = Value> {
    functions.iter().flat_map(move |hot| {
        hot.nodes.iter().map(move |(node, cost)| json!({
            "node": node, "event": event, "function": hot.function, "module": hot.module,
            "samples": cost.samples, "weight": cost.weight, "cpu_ns": cost.cpu_ns, "share": cost.share
        }))
    })
}
