//! One of each thing that crosses the wire, with every section and most fields in use.

use std::time::Duration;

use fleetprof::api::{Control, Order, Overview, Request};
use fleetprof_shared::batch::*;
use fleetprof_shared::clock::Knot;
use fleetprof_shared::collection::{EventInfo, Method};
use fleetprof_shared::digest::Digest;
use fleetprof_shared::elf::{CodeSegment, DebugLink, Identity};
use fleetprof_shared::messages::*;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::plan::{Attach, OsText, Plan, Sampling, Target, Timing, When};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::steering::Steering;
use fleetprof_shared::ticket::{Grant, Role, Ticket};
use fleetprof_shared::time::{FleetTime, NodeTime, Span};
use fleetprof_shared::wire::encode;

const SPAN: Span<NodeTime> = Span { start: NodeTime(1_000), end: NodeTime(900_000_000) };

pub fn ticket() -> Ticket {
    let secret = serde_json::from_value("5e".repeat(32).into()).unwrap();
    let mut ticket = Ticket::new(Role::Agent, vec!["head:7411".into()], Digest::of(b"key"), secret);
    ticket.grant = Some(Grant { holder: Some("n1".into()), expires_ns: Some(1 << 62) });
    ticket
}

pub fn plan() -> Plan {
    Plan {
        target: Target::Launch { command: vec![OsText("./app".into())], folder: None },
        sampling: Sampling { frequency_hz: 999, stack_bytes: 16_384, ..Sampling::default() },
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
    let events =
        [("cpu-clock", Method::Sampled), ("page-faults", Method::Counted), ("f", Method::Calls)];
    Armed {
        boot_id: "boot".into(),
        frequency_hz: 999,
        events: events.map(event).into(),
        ..Armed::default()
    }
}

fn modules() -> Vec<Module> {
    let content = Content { digest: Digest::of(b"app"), size: 3 };
    let binary = Binary {
        path: "/bin/app".into(),
        identity: Identity {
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
        labels: vec![Label {
            kind: RegionKind::Frame,
            domain: Some("game".into()),
            name: "é".into(),
        }],
        tags: vec![Tag { is_resumed: true, frame: Some((0, 5)), task: Some(0) }],
        regions: vec![Region { label: 0, number: 5, pid, tid, span: SPAN, is_counted: true }],
        buckets: vec![Bucket { label: 0, durations: Durations::one(899_999_000) }],
        gating: Gating {
            standby: vec![SPAN],
            resumed_in_standby: Some(SPAN),
            calls: 2,
            ..Gating::default()
        },
    }
}

pub fn batch() -> Batch {
    let sample = |n: u32| Sample {
        time: NodeTime(i64::from(n + 1) * 1_001_000),
        cpu: n as u16 % 2,
        thread: 0,
        event: n / 8,
        weight: 1_001_001,
        stack: n,
        running: 1,
    };
    let callers = StackStatus::ALL.map(Caller::None).into_iter().chain([0, 6, 1].map(Caller::Node));
    let losses = [
        Loss::Ring,
        Loss::Queue,
        Loss::Spool,
        Loss::Sideband,
        Loss::Throttle,
        Loss::Switch,
        Loss::Thinned,
        Loss::Spared,
    ];
    let [process, name, container, pod] =
        ["app", "main", "web", "ns/pod"].map(|it| Some(it.into()));
    let count = Count { value: 10, enabled_ns: 4, running_ns: 2 };
    Batch {
        account: Account {
            until: SPAN.end,
            covered: vec![SPAN],
            losses: losses.into_iter().zip(1..).collect(),
            agent_cpu_ns: 5,
            ring_losses: vec![(1, 1)],
            counted_cpu: vec![(SPAN, 9_000_000)],
            exits: 1,
            cured_by_size: [0, 0, 1, 0, 0, 0],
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
        late_names: vec![LateName {
            code: GeneratedCode(1),
            address: 0x1234,
            function_start: 0x1200,
            name: "js".into(),
        }],
        readings: [1, 2].map(|event| Reading { event, span: SPAN, count, rank: Some(3) }).into(),
        occupancies: vec![Occupancy {
            process: Some((Pid(7), None)),
            span: SPAN,
            ns_by_threads: vec![1, 2],
        }],
        throttled: vec![SPAN],
        markers: markers(),
        arrivals: vec![Arrival { rank: Some(Rank { number: 3, size: Some(4) }), at: SPAN.start }],
        vacated_at: Some(SPAN.end),
    }
}

/// By name. Those whose names begin with `frozen` may change in no version.
pub fn messages() -> Vec<(&'static str, Vec<u8>)> {
    fn ok(answer: impl serde::Serialize) -> Vec<u8> {
        encode(&Ok::<_, Problem>(answer))
    }
    let (id, key) = (
        || "r1".parse::<RecordingId>().unwrap(),
        BatchKey { incarnation: 1, segment: 2, sequence: 3 },
    );
    let (Ticket { secret, grant, .. }, plan) = (ticket(), plan());
    let (labels, facts) =
        ([("rack".into(), "12".into())].into(), NodeFacts { cpus: 2, ..NodeFacts::default() });
    let agent = AgentHello {
        name: "n1".parse().unwrap(),
        labels,
        allows_launch: true,
        facts,
        holds: vec![id()],
    };
    let assignment = Assignment {
        target: Target::Attach(Attach::Pids(vec![7])),
        sampling: plan.sampling,
        collection: plan.collection.clone(),
        node_index: 1,
        may_begin: true,
        keep_last: Some(Duration::from_secs(30)),
        next_incarnation: 2,
        limits: plan.limits,
        may_resume: true,
        so_far: Totals { samples: 1, lost_samples: 2, bytes: 3 },
    };
    let knot = Knot {
        node: SPAN.end,
        fleet: FleetTime(1 << 60),
        error_ns: 5,
        span_error_ns: 6,
        wall_shift_ns: -7,
    };
    let steering = Steering { timeline: plan.timing.resolve(knot.fleet), knot, kill: true };
    let pull = Pull { acknowledged: Some(key), output_offsets: Some([1, 2]), is_full: false };
    let command = CommandState::Exited { status: 1, at: SPAN.end, killed: false };
    let progress = Progress { command, drained: true, samples: 9, ..Progress::default() };
    let pulled = Pulled { progress, batches: vec![(key, vec![1, 2])], ..Pulled::default() };
    let (selection, command_line, schedule, absent) = Default::default();
    let order = Order { id: id(), plan, selection, command_line, schedule, absent };
    let overview = serde_json::json!({
        "state": "running", "now": 2, "start": 1, "nodes": 2, "nodes_present": 1, "samples": 9,
        "lost_samples": 0, "commands_running": 1, "upcoming": [[3, "end"]], "blockage": "full",
    });
    vec![
        ("frozen-protocol", encode(&300u32)),
        ("frozen-refusal", encode(&Err::<(), _>(Problem::failure("no")))),
        ("hello", encode(&Hello { secret, grant, user: "me@n1".into(), agent: Some(agent) })),
        ("nudge", encode(&Nudge(id()))),
        ("arm", encode(&AgentRequest::Arm(id(), assignment.into()))),
        ("armed", ok(armed())),
        ("steer", encode(&AgentRequest::Steer(id(), steering))),
        ("pull", encode(&AgentRequest::Pull(id(), pull))),
        ("pulled", ok(pulled)),
        ("peek", encode(&AgentRequest::Peek(id(), Peek { span: SPAN, after: Some(key) }))),
        ("binary", encode(&AgentRequest::Binary(id(), Digest::of(b"app")))),
        ("release", encode(&AgentRequest::Release(id()))),
        ("diagnose", encode(&AgentRequest::Diagnose)),
        ("create", encode(&Request::Create(order.into()))),
        (
            "control",
            encode(&Request::Control(id(), Control::Mark("here".into()), When::At(knot.fleet))),
        ),
        ("overview", ok(serde_json::from_value::<Overview>(overview).unwrap())),
        ("file", encode(&Request::File(id(), "raw/log".into()))),
        (
            "rotate",
            encode(&Request::Rotate { role: Role::Operator, overlap: Duration::from_secs(60) }),
        ),
    ]
}
