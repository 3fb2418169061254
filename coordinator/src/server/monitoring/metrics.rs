//! What `/metrics` says. Nothing is gathered between scrapes.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::atomic::Ordering;

use fleetprof_results::manifest::State;
use fleetprof_shared::messages::PROTOCOL;
use fleetprof_shared::time::wall_clock_ns;

use super::exposition::Page;
use super::sample_tally::{SampleTally, Sighting};
use crate::api::PublishState;
use crate::fleet::Fleet;
use crate::server::Coordinator;
use crate::server::publishing::Publisher;

const STATES: [State; 7] = [
    State::Scheduled,
    State::Running,
    State::Paused,
    State::Finalizing,
    State::Finished,
    State::Failed,
    State::Cancelled,
];

pub struct Metrics {
    results: PathBuf,
    started_ns: i64,
    tally: SampleTally,
}

impl Metrics {
    pub fn new(results: PathBuf) -> Self {
        Self { results, started_ns: wall_clock_ns(), tally: SampleTally::default() }
    }

    /// Blocks on the disk.
    pub fn render(&mut self, coordinator: &Coordinator) -> String {
        let sight = |(id, manifest)| {
            let runner = coordinator.runner(&id);
            let live = runner.map(|runner| runner.look(|machine, now| machine.overview(now)));
            Sighting { id, manifest, live }
        };
        let recordings: Vec<_> = coordinator.store.all().into_iter().map(sight).collect();
        self.tally.update(&recordings, &self.results, self.started_ns);

        let mut page = Page::default();
        self.add_own(&mut page);
        add_nodes(&mut page, &coordinator.fleet);
        add_recordings(&mut page, &recordings);
        if let Some(publisher) = coordinator.publisher.get() {
            add_publishing(&mut page, publisher, &recordings);
        }
        page.0
    }

    fn add_own(&self, page: &mut Page) {
        let build = [("version", env!("CARGO_PKG_VERSION")), ("protocol", &PROTOCOL.to_string())];
        page.gauge("build_info", "The coordinator's version.").add(&build, 1);
        page.gauge("start_time_seconds", "When the coordinator started.")
            .add(&[], seconds(self.started_ns));
        if let Ok(disk) = rustix::fs::statvfs(&self.results) {
            page.gauge("state_free_bytes", "Room left for results.")
                .add(&[], disk.f_bavail * disk.f_frsize);
        }
        page.counter("samples_total", "Samples received from nodes.")
            .add(&[], self.tally.total.samples);
        page.counter("lost_samples_total", "Samples that nodes lost.")
            .add(&[], self.tally.total.lost);
    }
}

fn add_nodes(page: &mut Page, fleet: &Fleet) {
    let nodes = fleet.roll_call();
    page.gauge("nodes_known", "Nodes that have joined and not been forgotten.")
        .add(&[], nodes.len());
    page.gauge("nodes_online", "Nodes that are connected.")
        .add(&[], nodes.iter().filter(|(_, _, is_online)| *is_online).count());
    let mut up = page.gauge("node_up", "Whether the node is connected.");
    for (name, _, is_online) in &nodes {
        up.add(&[("node", name.as_str())], u8::from(*is_online));
    }
    let mut info = page.gauge("node_info", "What the node said of itself when it last joined.");
    for (name, facts, _) in &nodes {
        let (host, kernel, cpu) = (&facts.host, &facts.kernel, &facts.cpu_model);
        info.add(&[("node", name.as_str()), ("host", host), ("kernel", kernel), ("cpu", cpu)], 1);
    }
}

fn add_recordings(page: &mut Page, recordings: &[Sighting]) {
    let state_of = |it: &Sighting| it.live.as_ref().map_or(it.manifest.state, |live| live.state);
    let mut by_state = page.gauge("recordings", "Recordings that the coordinator holds.");
    for state in STATES {
        let count = recordings.iter().filter(|it| state_of(it) == state).count();
        by_state.add(&[("state", &state.to_string())], count);
    }

    // Oldest first, so the newest of each schedule stays.
    let finished = recordings.iter().filter(|it| state_of(it) == State::Finished);
    let newest: BTreeMap<_, _> =
        finished.filter_map(|it| it.manifest.schedule.as_ref().zip(it.manifest.end_ns)).collect();
    let help = "When the schedule's newest finished recording ended.";
    let mut last = page.gauge("schedule_last_result_time_seconds", help);
    for (schedule, end_ns) in newest {
        last.add(&[("schedule", schedule)], seconds(end_ns));
    }
}

fn add_publishing(page: &mut Page, publisher: &Publisher, recordings: &[Sighting]) {
    let state_of = |it: &Sighting| Some(publisher.state_of(&it.id, it.manifest.state)?.0);
    let states = Vec::from_iter(recordings.iter().filter_map(state_of));
    let mut by_state =
        page.gauge("publish_results", "Finished results that the coordinator holds.");
    for (name, state) in [
        ("pending", PublishState::Pending),
        ("retrying", PublishState::Retrying),
        ("published", PublishState::Published),
    ] {
        by_state.add(&[("state", name)], states.iter().filter(|it| **it == state).count());
    }
    page.counter("publish_bytes_total", "Bytes of the files that were uploaded.")
        .add(&[], publisher.uploaded_bytes.load(Ordering::Relaxed));
    page.counter("publish_failures_total", "Attempts to publish a result that failed.")
        .add(&[], publisher.failures.load(Ordering::Relaxed));
}

fn seconds(ns: i64) -> i64 {
    ns / 1_000_000_000
}
