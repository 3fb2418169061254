//! Peers that hold a good ticket and misbehave, written against the wire itself.

use std::time::Duration;

use fleetprof::api::{Listed, Request};
use fleetprof_shared::batch::*;
use fleetprof_shared::clock::node_now;
use fleetprof_shared::messages::*;
use fleetprof_shared::net::{Dialled, Identity, answer, call, connect_to, dial, receive, send};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::ticket::{Role, Ticket};
use fleetprof_shared::time::{NodeTime, Span};
use fleetprof_shared::wire;
use quinn::{RecvStream, SendStream};
use tokio::runtime::Runtime;

use support::fleet::{TICKET, fleet, join, start_agent};
use support::sandbox::Sandbox;
use support::wait_until;

fn ticket(sandbox: &Sandbox) -> Ticket {
    Ticket::read(&sandbox.path("state/agent.ticket"), Role::Agent).unwrap()
}

async fn join_as(ticket: &Ticket, name: &str, holds: &[&str]) -> Result<Dialled, Problem> {
    let (labels, facts) = Default::default();
    let holds = holds.iter().map(|id| id.parse().unwrap()).collect();
    let hello =
        AgentHello { name: name.parse().unwrap(), labels, allows_launch: true, facts, holds };
    Ok(dial(ticket, &Identity::generate().unwrap(), Some(hello)).await?)
}

/// What a rogue sends for a pull, with its length before it.
type Mischief = fn() -> Vec<u8>;

fn framed(batches: Vec<(BatchKey, Vec<u8>)>, drained: bool) -> Vec<u8> {
    let command = CommandState::Exited { status: 0, at: node_now(), killed: false };
    let progress = Progress { command, drained, ..Progress::default() };
    let body = wire::encode(&Ok::<_, Problem>(Pulled { progress, batches, ..Pulled::default() }));
    [&(body.len() as u32).to_le_bytes()[..], &body].concat()
}

fn with_batch(change: impl FnOnce(&mut Batch)) -> Vec<u8> {
    let mut batch =
        Batch { frames: vec![Frame { module: 0, offset: FileOffset(0) }], ..Batch::default() };
    batch.modules = vec![Module::Opaque("[program]".into())];
    batch.account.covered = vec![Span::new(node_now() - Duration::from_secs(60), node_now())];
    batch.account.until = node_now();
    change(&mut batch);
    framed(vec![(BatchKey::default(), batch.encode().unwrap())], true)
}

/// Each rogue's name, what it does, and what the result says of it.
const ROGUES: [(&str, Mischief, &str); 7] = [
    ("huge", || u32::MAX.to_le_bytes().into(), "over the limit of 64MiB"),
    ("garbled", || vec![2, 0, 0, 0, 9, 9], "malformed"),
    ("wordy", || with_batch(|it| it.events = vec!["x".repeat(40_000)]), "limit of 32 KiB"),
    ("timeless", || with_batch(|it| it.account.until = NodeTime::NEVER), "impossible time"),
    (
        "deep",
        || {
            let callers = [Caller::None(StackStatus::Complete)]
                .into_iter()
                .chain((0..20_000).map(Caller::Node));
            with_batch(|it| {
                it.stacks = callers.map(|caller| StackNode { caller, frame: 0 }).collect()
            })
        },
        "limit of 16384 frames",
    ),
    (
        "bomb",
        || with_batch(|it| it.account.warnings = vec!["x".repeat(70 << 20); 2]),
        "limit of 128 MiB",
    ),
    (
        "greedy",
        || {
            let key =
                BatchKey { segment: (node_now().0 / 1_000_000) as u32, ..BatchKey::default() };
            framed(vec![(key, vec![0; 3 << 20])], false)
        },
        "ignored the --data-limit",
    ),
];

async fn misbehave(
    (mut outgoing, mut incoming): (SendStream, RecvStream),
    mischief: Mischief,
) -> anyhow::Result<()> {
    match receive(&mut incoming).await? {
        AgentRequest::Arm(..) => answer(&mut outgoing, Ok(Armed::default())).await,
        AgentRequest::Steer(..) => answer(&mut outgoing, Ok(node_now())).await,
        AgentRequest::Pull(..) => {
            Ok(outgoing.write_all(&tokio::task::spawn_blocking(mischief).await?).await?)
        }
        AgentRequest::Probe => {
            answer(&mut outgoing, Ok(0i64)).await?;
            loop {
                incoming.read_exact(&mut [0]).await?;
                outgoing.write_all(&node_now().0.to_le_bytes()).await?;
            }
        }
        _ => answer(&mut outgoing, Ok(())).await,
    }
}

#[test]
fn a_node_that_passes_a_limit_is_refused_by_name_and_the_others_go_on() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    sandbox.build("named", &[]);
    let _fleet = fleet(&sandbox, 1);
    for (name, mischief, _) in ROGUES {
        let rogue = runtime.block_on(join_as(&ticket(&sandbox), name, &[])).unwrap();
        runtime.spawn(async move {
            while let Ok(stream) = rogue.connection.accept_bi().await {
                tokio::spawn(misbehave(stream, mischief));
            }
        });
    }
    wait_until("the rogues", || {
        sandbox
            .json(&format!("nodes {TICKET}"))
            .as_array()
            .unwrap()
            .iter()
            .all(|it| it["online"] == true)
    });
    sandbox.run(&format!("record {TICKET} --all --data-limit 1MB -o out -- ./named 1"));
    let tables = sandbox.tables("out");
    let row = |name: &str| tables.nodes.iter().find(|node| &*node.node == name).unwrap();
    for (name, _, said) in ROGUES {
        assert!(row(name).reason.as_ref().is_some_and(|it| it.contains(said)), "{:?}", row(name));
    }
    assert_eq!((&*row("n1").status, row("n1").exit_code), ("complete", Some(0)));
    tables.expect(&["spin_named", "outer", "main"], "complete");
}

#[test]
fn an_agent_can_neither_make_requests_nor_pass_for_another_nor_touch_anothers_recording() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let _fleet = fleet(&sandbox, 1);
    sandbox.run(&format!("record {TICKET} --all -o out -- true")).exits(0);
    let id = sandbox.json(&format!("list {TICKET}"))[0]["recording"].as_str().unwrap().to_owned();
    runtime.block_on(async {
        let impostor = join_as(&ticket(&sandbox), "n1", &[]).await.err().unwrap();
        assert!(impostor.message.contains("another key"), "{impostor}");

        let rogue = join_as(&ticket(&sandbox), "n2", &[&id]).await.unwrap();
        let (mut outgoing, mut incoming) = rogue.connection.accept_bi().await.unwrap();
        assert!(matches!(receive(&mut incoming).await.unwrap(), AgentRequest::Release(_)));
        answer(&mut outgoing, Ok(())).await.unwrap();
        let refusal = call::<Vec<Listed>>(&rogue.connection, &Request::List).await.unwrap_err();
        assert!(refusal.to_string().contains("only an operator"), "{refusal}");
        rogue.connection.closed().await;
    });
    assert!(sandbox.read("state/audit.log").contains("n2 is an agent"));
}

#[test]
fn another_version_a_path_for_a_name_and_too_much_are_refused_at_the_door() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let server = sandbox.start("serve --state state --listen 127.0.0.1:0 --max-nodes 1");
    wait_until("the tickets", || server.stderr().contains("operator.ticket"));
    let ticket = ticket(&sandbox);
    let refusal = |protocol: u32, name: &str| {
        let agent = Some((name, Vec::<u8>::new(), true, NodeFacts::default(), Vec::<u8>::new()));
        runtime.block_on(async {
            let dialled = connect_to(&ticket, &Identity::generate().unwrap()).await.unwrap();
            let (mut outgoing, mut incoming) = dialled.connection.open_bi().await.unwrap();
            send(&mut outgoing, &protocol).await.unwrap();
            let _ = send(&mut outgoing, &(&ticket.secret, None::<u8>, "", agent)).await;
            receive::<Result<(), Problem>>(&mut incoming).await.unwrap().unwrap_err().message
        })
    };
    for (protocol, name, said) in [
        (PROTOCOL - 1, "n1", "upgrade this program"),
        (PROTOCOL + 1, "n1", "upgrade the coordinator"),
        (PROTOCOL, "../../x", "not a node name"),
        (PROTOCOL, &"x".repeat(300_000), "over the limit of 256KiB"),
    ] {
        assert!(refusal(protocol, name).contains(said), "{}", refusal(protocol, name));
    }
    let labels = format!("--name n1 --label a={}", "x".repeat(20_000));
    start_agent(&sandbox, "", &labels).finish().exits(2).says("limit of 16 KiB");
    let _first = join(&sandbox, "", "n1", "");
    start_agent(&sandbox, "", "--name n2").finish().exits(125).says("--max-nodes");
}
