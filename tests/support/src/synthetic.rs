//! Writes the result of a seeded, made-up fleet, through the product's own writers.

use std::collections::BTreeMap;
use std::fs;
use std::ops::Range;
use std::path::Path;

use fleetprof_results::TableWriter;
use fleetprof_results::compact::{Leaf, Origin, Samples, Texts};
use fleetprof_results::manifest::Manifest;
use fleetprof_results::tables::*;
use serde_json::json;

use crate::sandbox::Sandbox;

pub const START_NS: i64 = 1_790_000_000_000_000_000;
const SECOND_NS: i64 = 1_000_000_000;
const HERTZ: i64 = 1000;

/// Nodes `cn0000`..., each sampled at 1,000 Hz.
pub struct Fleet {
    pub nodes: usize,
    pub seconds: i64,
    pub seed: u64,
    /// Each is written `main;solve;libm.so.6:exp`, and comes with its share of one core.
    pub stacks: Vec<(String, f64)>,
    /// What some nodes run besides: the node, the seconds, the stack and its share of a core.
    pub extras: Vec<(usize, Range<i64>, String, f64)>,
    /// The seconds covered by the nodes that did not cover all.
    pub partial: BTreeMap<usize, Range<i64>>,
    pub labels: fn(usize) -> BTreeMap<String, String>,
    pub counters: Vec<CounterRow>,
}

pub fn node_name(node: usize) -> String {
    format!("cn{node:04}")
}

impl Fleet {
    /// A balanced one, with so many distinct stacks, some hot and most not.
    pub fn new(nodes: usize, seconds: i64, stacks: usize) -> Self {
        let whole: f64 = (0..stacks).map(|place| 1.0 / (place + 3) as f64).sum();
        let stack = |place: usize| {
            let helpers = [13, 29, 7, 53, 11].iter().take(1 + place % 5).enumerate();
            let helpers = helpers.map(|(depth, count)| format!("pass_{depth}_{};", place % count));
            let calls = format!("main;step;stage_{};{}", place % 4, String::from_iter(helpers));
            (format!("_start;{calls}kernel_{}", place % 997), 1.0 / (place + 3) as f64 / whole)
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

    /// One that runs just these stacks.
    pub fn running(nodes: usize, seconds: i64, stacks: &[(&str, f64)]) -> Self {
        let stacks = stacks.iter().map(|(stack, share)| (stack.to_string(), *share)).collect();
        Self { stacks, ..Self::new(nodes, seconds, 0) }
    }

    /// A sandbox that has it as `out`.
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
            TableWriter::stage_all(result, id, rows).unwrap().publish().unwrap();
        }
        let place = (result, &*self.id());
        put(place, frames);
        put(place, stacks);
        put(place, windows);
        put(place, nodes);
        put(place, vec![recording]);
        put(place, self.counters.clone());
        put::<EventRow>(place, Vec::new());
        put::<ConcurrencyRow>(place, Vec::new());
        put::<CallRow>(place, Vec::new());
        put::<RegionRow>(place, Vec::new());
        put::<RegionTimeRow>(place, Vec::new());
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

    /// The stacks of the extras follow the usual ones.
    fn frames_and_stacks(&self) -> (Vec<FrameRow>, Vec<StackRow>) {
        let (mut frames, mut ids) = (Vec::<FrameRow>::new(), BTreeMap::new());
        let all = self.stacks.iter().map(|it| &it.0).chain(self.extras.iter().map(|it| &it.2));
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
            StackRow { stack_id, functions, frame_ids, status: "complete".into() }
        }));
        (frames, stacks)
    }

    /// In the order that they would arrive: a second from each node in turn. Returns each one's count.
    fn write_samples(&self, result: &Path, stacks: &[StackRow], frames: &[FrameRow]) -> Vec<i64> {
        let (mut texts, mut random) = (Texts::default(), fastrand::Rng::with_seed(self.seed));
        let leaves = Vec::from_iter(stacks.iter().map(|stack| {
            let frame = &frames[stack.frame_ids[0] as usize];
            let function = texts.id(&frame.function);
            Leaf { function, outer_function: function, module: texts.id(&frame.module), wait: None }
        }));
        let bounds = Vec::from_iter(self.stacks.iter().scan(0.0, |sum, (_, share)| {
            *sum += share;
            Some(*sum)
        }));
        let busy = bounds.last().copied().unwrap_or(0.0);
        let mut writer = TableWriter::<SampleRow>::create(result, &self.id()).unwrap();
        let mut flush = |group: Samples, texts: &mut Texts| {
            let of_rows = group.stack_id.iter().map(|id| leaves[*id as usize]).collect();
            writer.write_samples(group, of_rows, texts).unwrap();
        };
        let (mut group, mut counts) = (Samples::default(), vec![0; self.nodes]);
        for (second, node) in (0..self.seconds).flat_map(|s| (0..self.nodes).map(move |n| (s, n))) {
            let mut drawn = Vec::new();
            if self.covered(node).contains(&second) {
                let draw = |_| {
                    let at = random.f64() * busy;
                    bounds.partition_point(|bound| *bound < at)
                };
                drawn.extend((0..(busy * HERTZ as f64).round() as usize).map(draw));
                for (place, (own, seconds, _, share)) in self.extras.iter().enumerate() {
                    if *own == node && seconds.contains(&second) {
                        drawn.extend(vec![bounds.len() + place; (share * HERTZ as f64) as usize]);
                        random.shuffle(&mut drawn);
                    }
                }
            }
            if group.room() < drawn.len() {
                flush(std::mem::take(&mut group), &mut texts);
            }
            let (pid, name) = (4000 + node as i32, Some(texts.id("app")));
            let origin = group.place_of(Origin {
                node: texts.id(&node_name(node)),
                pid,
                tid: pid,
                process: name,
                thread: name,
                rank: None,
                container: None,
                pod: None,
                event: texts.id(CPU_CLOCK),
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
        writer.close().unwrap().publish().unwrap();
        counts
    }
}
