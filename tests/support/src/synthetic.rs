//! Writes the result of a seeded, made-up fleet, through the product's own writers.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::Path;

use fleetprof_core::collection::CPU_CLOCK;
use fleetprof_results::compact::{SampleColumns, SampleOrigin, StackLeaf, TextInterner};
use fleetprof_results::manifest::Manifest;
use fleetprof_results::tables::*;
use fleetprof_results::{ResultFolder, TableWriter};
use serde_json::json;

use crate::sandbox::Sandbox;

pub const START_NS: i64 = 1_790_000_000_000_000_000;
pub const SECOND_NS: i64 = 1_000_000_000;
const HERTZ: i64 = 1000;

/// A synthetic fleet of nodes `cn0000`, `cn0001`..., each sampled at 1,000 Hz.
pub struct Fleet {
    pub nodes: usize,
    pub seconds: i64,
    pub seed: u64,
    /// The stacks that every node draws from, written as `main;solve;libm.so.6:exp`, each with its
    /// share of one core.
    pub stacks: Vec<(String, f64)>,
    /// Extra work on single nodes: the node, the seconds, the stack and its share of a core.
    pub extras: Vec<(usize, Range<i64>, String, f64)>,
    /// The seconds that a node covered, for each node that did not cover the whole recording.
    pub partial: BTreeMap<usize, Range<i64>>,
    pub labels: fn(usize) -> BTreeMap<String, String>,
    pub counters: Vec<CounterRow>,
}

pub fn node_name(node: usize) -> String {
    format!("cn{node:04}")
}

/// Writes one table of a result again, with a change.
pub fn amend<T: Table>(result: &Path, change: impl FnOnce(&mut Vec<T>)) {
    let folder = ResultFolder::open(result).unwrap();
    let mut rows = folder.rows().unwrap();
    change(&mut rows);
    TableWriter::stage_all(result, &folder.manifest.recording, rows).unwrap().commit().unwrap();
}

/// Records that the target was absent from a node for these seconds.
pub fn add_absence(result: &Path, node: usize, seconds: Range<i64>) {
    let [start_ns, end_ns] =
        [seconds.start, seconds.end].map(|second| START_NS + second * SECOND_NS);
    amend(result, |rows| rows.push(AbsenceRow { node: node_name(node).into(), start_ns, end_ns }));
}

impl Fleet {
    /// A balanced fleet with `stacks` distinct stacks, a few hot and most cold.
    pub fn new(nodes: usize, seconds: i64, stacks: usize) -> Self {
        let whole: f64 = (0..stacks).map(|index| 1.0 / (index + 3) as f64).sum();
        let stack = |index: usize| {
            let helpers = [13, 29, 7, 53, 11].iter().take(1 + index % 5).enumerate();
            let helpers = helpers.map(|(depth, count)| format!("pass_{depth}_{};", index % count));
            let calls = format!("main;step;stage_{};{}", index % 4, String::from_iter(helpers));
            (format!("_start;{calls}kernel_{}", index % 997), 1.0 / (index + 3) as f64 / whole)
        };
        Self {
            nodes,
            seconds,
            seed: 1,
            stacks: (0..stacks).map(stack).collect(),
            extras: Vec::new(),
            partial: BTreeMap::new(),
            labels: |_| BTreeMap::new(),
            counters: Vec::new(),
        }
    }

    /// A fleet whose samples are drawn at random from these stacks.
    pub fn running(nodes: usize, seconds: i64, stacks: &[(&str, f64)]) -> Self {
        let stacks = stacks.iter().map(|(stack, share)| (stack.to_string(), *share)).collect();
        Self { stacks, ..Self::new(nodes, seconds, 0) }
    }

    /// A fleet in which every node runs these stacks with exactly these shares.
    pub fn steady(nodes: usize, seconds: i64, stacks: &[(&str, f64)]) -> Self {
        let extras = (0..nodes).flat_map(|node| {
            stacks.iter().map(move |stack| (node, 0..seconds, stack.0.into(), stack.1))
        });
        Self { extras: extras.collect(), ..Self::running(nodes, seconds, &[]) }
    }

    /// A new sandbox that has this fleet's result as `out`.
    pub fn in_sandbox(&self) -> Sandbox {
        let sandbox = Sandbox::new();
        self.write(&sandbox.path("out"));
        sandbox
    }

    fn id(&self) -> String {
        format!("20260921-141320-5eed{:02x}", self.seed % 256)
    }

    pub fn write(&self, result: &Path) {
        fs::create_dir_all(result.join("raw")).unwrap();
        let (frames, stacks) = self.frames_and_stacks();
        let counts = self.write_samples(result, &stacks, &frames);
        let end_ns = START_NS + self.seconds * SECOND_NS;
        let windows = Vec::from_iter((0..self.nodes).map(|node| WindowRow {
            node: node_name(node).into(),
            start_ns: START_NS + self.covered(node).start * SECOND_NS,
            end_ns: START_NS + self.covered(node).end * SECOND_NS,
            ..WindowRow::default()
        }));
        let nodes = Vec::from_iter(windows.iter().enumerate().map(|(node, window)| NodeRow {
            node: window.node.clone(),
            node_index: node as i64,
            status: if self.partial.contains_key(&node) { "partial" } else { "complete" }.into(),
            labels: (self.labels)(node),
            kernel_visible: Some(true),
            frequency_hz: Some(HERTZ),
            clock_error_ns: Some(50_000),
            covered_ns: window.end_ns - window.start_ns,
            samples: counts[node],
            sampled_cpu_ns: counts[node] * SECOND_NS / HERTZ,
            stacks: "dwarf".into(),
            ..NodeRow::default()
        }));
        let recording = RecordingRow {
            start_ns: START_NS,
            end_ns,
            state: "finished".into(),
            covered_node_ns: nodes.iter().map(|row| row.covered_ns).sum(),
            schedule: None,
        };
        fn put<T: Table>((result, id): (&Path, &str), rows: Vec<T>) {
            TableWriter::stage_all(result, id, rows).unwrap().commit().unwrap();
        }
        let destination = (result, &*self.id());
        put(destination, frames);
        put(destination, stacks);
        put(destination, windows);
        put(destination, nodes);
        put(destination, vec![recording]);
        put(destination, self.counters.clone());
        put::<AbsenceRow>(destination, Vec::new());
        put::<EventRow>(destination, Vec::new());
        put::<MetricRow>(destination, Vec::new());
        put::<ThreadRow>(destination, Vec::new());
        put::<ConcurrencyRow>(destination, Vec::new());
        put::<CallRow>(destination, Vec::new());
        put::<RegionRow>(destination, Vec::new());
        put::<RegionTimeRow>(destination, Vec::new());
        let manifest = json!({
            "format": 1, "recording": self.id(), "fleetprof_version": "0.1.0", "plan": {}, "state": "finished",
            "command_line": ["fleetprof", "record", "--all", "--", "./app"], "nodes": self.nodes,
            "created_ns": START_NS, "start_ns": START_NS, "end_ns": end_ns,
        });
        serde_json::from_value::<Manifest>(manifest).unwrap().write(result).unwrap();
    }

    fn covered(&self, node: usize) -> Range<i64> {
        self.partial.get(&node).cloned().unwrap_or(0..self.seconds)
    }

    /// The stacks of `extras` are numbered after those of `stacks`.
    fn frames_and_stacks(&self) -> (Vec<FrameRow>, Vec<StackRow>) {
        let (mut frames, mut ids) = (Vec::<FrameRow>::new(), BTreeMap::new());
        let all = self
            .stacks
            .iter()
            .map(|stack| &stack.0)
            .chain(self.extras.iter().map(|extra| &extra.2));
        let stacks = Vec::from_iter(all.zip(0..).map(|(calls, stack_id)| {
            let frame_ids = Vec::from_iter(calls.rsplit(';').map(|call| {
                *ids.entry(call).or_insert_with(|| {
                    let (module, function) = call.split_once(':').unwrap_or(("app", call));
                    let frame_id = frames.len() as i64;
                    let (module, function) = (module.into(), function.into());
                    let file_offset = 4096 + 64 * frame_id;
                    frames.push(FrameRow {
                        frame_id,
                        function,
                        module,
                        file_offset,
                        ..Default::default()
                    });
                    frame_id
                })
            }));
            let functions =
                frame_ids.iter().map(|id| frames[*id as usize].function.clone()).collect();
            StackRow {
                stack_id,
                functions,
                frame_ids,
                status: "complete".into(),
                ..Default::default()
            }
        }));
        (frames, stacks)
    }

    /// Writes the samples in the order that they would arrive: a second from each node in turn.
    /// Returns each node's sample count.
    fn write_samples(&self, result: &Path, stacks: &[StackRow], frames: &[FrameRow]) -> Vec<i64> {
        let (mut texts, mut random) =
            (TextInterner::default(), fastrand::Rng::with_seed(self.seed));
        let leaves = Vec::from_iter(stacks.iter().map(|stack| {
            let frame = &frames[stack.frame_ids[0] as usize];
            let function = texts.intern(&frame.function);
            StackLeaf {
                function,
                outer_function: function,
                module: texts.intern(&frame.module),
                wait: None,
            }
        }));
        let bounds = Vec::from_iter(self.stacks.iter().scan(0.0, |sum, (_, share)| {
            *sum += share;
            Some(*sum)
        }));
        let busy = bounds.last().copied().unwrap_or(0.0);
        let mut writer = TableWriter::<SampleRow>::create(result, &self.id()).unwrap();
        let mut flush = |group: SampleColumns, texts: &mut TextInterner| {
            let of_rows = group.stack_id.iter().map(|id| leaves[*id as usize]).collect();
            writer.write_samples(group, of_rows, texts).unwrap();
        };
        let (mut group, mut counts) = (SampleColumns::default(), vec![0; self.nodes]);
        for (second, node) in
            (0..self.seconds).flat_map(|second| (0..self.nodes).map(move |node| (second, node)))
        {
            let mut drawn = Vec::new();
            if self.covered(node).contains(&second) {
                let draw = |_| {
                    let at = random.f64() * busy;
                    bounds.partition_point(|bound| *bound < at)
                };
                drawn.extend((0..(busy * HERTZ as f64).round() as usize).map(draw));
                for (index, (own, seconds, _, share)) in self.extras.iter().enumerate() {
                    if *own == node && seconds.contains(&second) {
                        drawn.extend(vec![bounds.len() + index; (share * HERTZ as f64) as usize]);
                        random.shuffle(&mut drawn);
                    }
                }
            }
            if group.remaining_rows() < drawn.len() {
                flush(std::mem::take(&mut group), &mut texts);
            }
            let (pid, name) = (4000 + node as i32, Some(texts.intern("app")));
            let origin = group.origin_index_of(SampleOrigin {
                node: texts.intern(&node_name(node)),
                pid,
                tid: pid,
                process: name,
                thread: name,
                rank: None,
                container: None,
                pod: None,
                event: texts.intern(CPU_CLOCK),
                is_blocked: false,
                running_threads: None,
            });
            let gap = SECOND_NS / drawn.len().max(1) as i64;
            for (stack, turn) in drawn.iter().zip(0..) {
                let time = START_NS + second * SECOND_NS + turn * gap + random.i64(0..20) * 1000;
                group.push(origin, time, 0, SECOND_NS / HERTZ, *stack as u32);
            }
            counts[node] += drawn.len() as i64;
        }
        flush(group, &mut texts);
        writer.close().unwrap().commit().unwrap();
        counts
    }
}
