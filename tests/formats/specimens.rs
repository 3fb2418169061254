//! One of each thing that crosses the wire, shared by the format tests and the fuzz targets.

use std::time::Duration;

use fleetprof::api::schedule::history::FiringEntry;
use fleetprof::api::schedule::requests::{ScheduleAdded, ScheduleSummary};
use fleetprof::api::{self, OperatorRequest};
use fleetprof_core::batch::*;
use fleetprof_core::collection::{EventInfo, EventMethod};
use fleetprof_core::digest::Digest;
use fleetprof_core::elf::{CodeSegment, DebugLink, ElfIdentity, FileOffset};
use fleetprof_core::plan::{OsText, Plan, SamplingOptions, Target, Timing};
use fleetprof_core::time::{NodeTime, Span};
use fleetprof_shared::protocol::bug_report::BugReport;
use fleetprof_shared::protocol::messages::*;
use fleetprof_shared::protocol::peer::PeerInfo;
use fleetprof_shared::protocol::placement::{JobTicket, RemoteAgentConfig};
use fleetprof_shared::protocol::response::{decode_response, encode_response};
use fleetprof_shared::ticket::{Grant, Role, Ticket};
use serde::Serialize;
use serde::de::DeserializeOwned;

const SPAN: Span<NodeTime> = Span { start: NodeTime(1_000), end: NodeTime(900_000_000) };

pub fn ticket() -> Ticket {
    let secret = serde_json::from_value("5e".repeat(32).into()).unwrap();
    let mut ticket =
        Ticket::new(Role::Agent, vec!["head:7411".into()], Digest::sha256(b"key"), secret);
    ticket.grant = Some(Grant { holder: Some("n1".into()), expires_ns: Some(1 << 62) });
    ticket
}

pub fn plan() -> Plan {
    Plan {
        target: Target::Launch { command: vec![OsText("./app".into())], folder: None },
        sampling: SamplingOptions {
            frequency_hz: 999,
            stack_bytes: 16_384,
            ..SamplingOptions::default()
        },
        collection: Default::default(),
        timing: Timing { duration: Some(Duration::from_secs(1)), ..Timing::default() },
        kill: true,
        require_all: false,
        grace: Duration::from_secs(15),
        output: Default::default(),
        limits: Default::default(),
    }
}

pub fn armed() -> Armed {
    let event =
        |(name, method): (&str, _)| EventInfo { name: name.into(), method, ..EventInfo::default() };
    let events = [
        ("cpu-clock", EventMethod::Sampled),
        ("page-faults", EventMethod::Counted),
        ("f", EventMethod::Calls),
    ];
    Armed {
        boot_id: "boot".into(),
        frequency_hz: 999,
        events: events.map(event).into(),
        ..Armed::default()
    }
}

fn modules() -> Vec<Module> {
    let content = FileContent { digest: Digest::sha256(b"app"), size: 3 };
    let binary = Binary {
        path: "/bin/app".into(),
        identity: ElfIdentity {
            build_id: Some("abcd".into()),
            debug_link: Some(DebugLink { file_name: "app.debug".into(), checksum: 7 }),
            code: vec![CodeSegment { offset: 0x1000, address: 0x401000, size: 0x2000 }],
        },
        content: Ok(content),
        debug_files: vec![("/bin/app.debug".into(), content)],
        warnings: vec!["stale".into()],
    };
    let function = Module::Function { module: KERNEL_MODULE.into(), name: "schedule".into() };
    let opaque = Module::Opaque("[unknown]".into());
    vec![Module::Binary(binary.into()), opaque, function, Module::Generated(GeneratedCode(1))]
}

fn markers() -> Markers {
    let (pid, tid) = (Pid(7), Tid(8));
    Markers {
        labels: vec![MarkerLabel {
            kind: RegionKind::Frame,
            domain: Some("game".into()),
            name: "é".into(),
        }],
        tags: vec![SampleTag { is_resumed: true, frame: Some((0, 5)), task: Some(0) }],
        regions: vec![Region { label: 0, number: 5, pid, tid, span: SPAN, is_counted: true }],
        buckets: vec![DurationBucket { label: 0, durations: Durations::single(899_999_000) }],
        pauses: PauseStats {
            standby: vec![SPAN],
            resumed_in_standby: Some(SPAN),
            calls: 2,
            ..PauseStats::default()
        },
    }
}

pub fn batch() -> Batch {
    let sample = |index: u32| Sample {
        time: NodeTime(i64::from(index + 1) * 1_001_000),
        cpu: index as u16 % 2,
        thread: 0,
        event: index / 8,
        weight: 1_001_001,
        stack: index,
        running: 1,
    };
    let callers = StackStatus::ALL.map(Caller::Root).into_iter().chain([0, 6, 1].map(Caller::Node));
    let losses = [
        Loss::Ring,
        Loss::Queue,
        Loss::Spool,
        Loss::Sideband,
        Loss::Throttle,
        Loss::Switch,
        Loss::WaitStack,
        Loss::ThinnedSample,
    ];
    let [process, name, container, pod] =
        ["app", "main", "web", "ns/pod"].map(|text| Some(text.into()));
    let count = CounterValue { value: 10, enabled_ns: 4, running_ns: 2 };
    Batch {
        stats: BatchStats {
            until: SPAN.end,
            covered: vec![SPAN],
            losses: losses.into_iter().zip(1..).collect(),
            agent_cpu_ns: 5,
            ring_losses: vec![(1, 1)],
            counted_cpu: vec![(SPAN, 9_000_000)],
            exits: 1,
            whole_at_stack_size: [0, 0, 1, 0, 0, 0],
            warnings: vec!["a warning".into()],
        },
        events: vec!["cpu-clock".into(), "off-cpu".into()],
        modules: modules(),
        frames: (0..4).map(|module| Frame { module, offset: FileOffset(0x1234) }).collect(),
        stacks: callers
            .zip((0..4).cycle())
            .map(|(caller, frame)| StackNode { caller, frame })
            .collect(),
        threads: vec![Thread {
            pid: Pid(7),
            tid: Tid(8),
            process,
            name,
            container,
            pod,
            rank: Some(3),
        }],
        samples: (0..9).map(sample).collect(),
        late_symbols: vec![LateSymbol {
            code: GeneratedCode(1),
            address: 0x1234,
            function_start: 0x1200,
            name: "js".into(),
            source: None,
        }],
        readings: [1, 2]
            .map(|event| CounterReading { event, span: SPAN, count, rank: Some(3) })
            .into(),
        concurrency: vec![ConcurrencyHistogram {
            process: Some((Pid(7), None)),
            span: SPAN,
            ns_by_threads: vec![1, 2],
        }],
        throttled: vec![SPAN],
        markers: markers(),
        arrivals: vec![RankArrival {
            rank: Some(Rank { number: 3, size: Some(4) }),
            at: SPAN.start,
        }],
        last_rank_exit: Some(SPAN.end),
        metrics: Vec::new(),
        thread_states: Vec::new(),
        target: Default::default(),
    }
}

/// The golden messages, each with the name of its type in [`MESSAGE_TYPES`].
pub fn messages() -> Vec<(&'static str, &'static str)> {
    let lines = include_str!("protocol-8.txt").lines().filter(|line| !line.starts_with('#'));
    lines.map(|line| line.split_once(' ').unwrap()).collect()
}

/// Decodes a message as one type, and encodes it again.
pub type Reencode = fn(&[u8]) -> serde_json::Result<Vec<u8>>;

pub const MESSAGE_TYPES: &[(&str, Reencode)] = &[
    ("hello", message::<Hello>),
    ("welcome", message::<PeerInfo>),
    ("agent-notice", message::<AgentNotice>),
    ("agent-request", message::<AgentRequest>),
    ("operator-request", message::<OperatorRequest>),
    ("job-ticket", message::<JobTicket>),
    ("remote-agent-config", message::<RemoteAgentConfig>),
    ("nothing", response::<()>),
    ("node-time", response::<NodeTime>),
    ("armed", response::<Armed>),
    ("pull-header", response::<PullHeader>),
    ("created", response::<api::RecordingCreated>),
    ("overview", response::<api::RecordingOverview>),
    ("statuses", response::<Vec<api::NodeStatus>>),
    ("receipts", response::<api::ControlReceipts>),
    ("recordings", response::<Vec<api::RecordingSummary>>),
    ("files", response::<Vec<api::ResultFile>>),
    ("nodes", response::<Vec<api::NodeInfo>>),
    ("checks", response::<Vec<api::NodeChecks>>),
    ("bug-reports", response::<Vec<(String, BugReport)>>),
    ("schedule-added", response::<ScheduleAdded>),
    ("schedules", response::<Vec<ScheduleSummary>>),
    ("firings", response::<Vec<FiringEntry>>),
];

fn message<T: Serialize + DeserializeOwned>(json: &[u8]) -> serde_json::Result<Vec<u8>> {
    serde_json::to_vec(&serde_json::from_slice::<T>(json)?)
}

fn response<T: Serialize + DeserializeOwned>(json: &[u8]) -> serde_json::Result<Vec<u8>> {
    encode_response(&decode_response::<T>(json)?)
}
