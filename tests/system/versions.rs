//! Different releases together. The real binaries are at one end of each connection, and at the
//! other is a mock of an older or a newer release, which writes its JSON by hand.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use anyhow::Result;
use fleetprof_core::batch::*;
use fleetprof_core::clock::node_now;
use fleetprof_core::elf::FileOffset;
use fleetprof_core::node_timeline::NodeTimeline;
use fleetprof_core::problem::Problem;
use fleetprof_core::time::Span;
use fleetprof_core::wire;
use fleetprof_shared::net::{KeyPair, listen, receive_frame, send, send_frame};
use fleetprof_shared::protocol::messages::PROTOCOL;
use fleetprof_shared::protocol::peer::VERSION;
use fleetprof_shared::ticket::{Role, Secret, Ticket};
use quinn::{Connection, Endpoint, RecvStream, SendStream};
use rustix::process::Signal;
use serde_json::{Value, json};
use support::fleet::{
    TICKET, address_in, detach, fetch, fleet, join, serve, start_agent, wait_for_online,
};
use support::process::column;
use support::sandbox::Sandbox;
use support::wait_until;
use tokio::runtime::Runtime;

use crate::peers::{answer_probes, call, handshake, receive_json, ticket, wait_for_nodes};

const NEWER: &str = "99.0.0";

fn newer_peer() -> Value {
    json!({"version": NEWER, "capabilities": ["keep-last", "gpu"], "build": "abc"})
}

#[track_caller]
fn assert_names_both_versions(message: &str, unknown: &str) {
    let parts =
        [&format!("fleetprof {VERSION}"), &format!("fleetprof {NEWER}"), unknown, "upgrade"];
    assert!(parts.iter().all(|part| message.contains(part)), "{message}");
}

/// An agent that samples nothing, and makes up one batch when the recording ends.
#[derive(Clone, Copy)]
struct MockAgent {
    name: &'static str,
    /// A newer agent adds unknown fields and notices. An older one sends only what it must.
    is_newer: bool,
    extra_sections: &'static [u32],
    final_state: &'static str,
}

const OLDER_AGENT: MockAgent =
    MockAgent { name: "older", is_newer: false, extra_sections: &[], final_state: "detached" };

const NEWER_AGENT: MockAgent =
    MockAgent { name: "newer", is_newer: true, extra_sections: &[900, 901], ..OLDER_AGENT };

impl MockAgent {
    fn join(self, sandbox: &Sandbox, runtime: &Runtime) {
        let ticket = ticket(sandbox, Role::Agent);
        let agent = self.extend(json!({"name": self.name}));
        let mut hello = self.extend(json!({"secret": ticket.secret, "agent": agent}));
        if self.is_newer {
            hello["peer"] = newer_peer();
        }
        let (client, welcome) =
            runtime.block_on(handshake(&ticket, PROTOCOL, hello.to_string().as_bytes())).unwrap();
        assert_eq!(welcome["version"], VERSION);
        runtime.spawn(async move {
            let timeline = Arc::default();
            while let Ok(stream) = client.connection.accept_bi().await {
                tokio::spawn(self.respond(
                    client.connection.clone(),
                    stream,
                    Arc::clone(&timeline),
                ));
            }
        });
    }

    fn extend(self, mut object: Value) -> Value {
        if self.is_newer {
            object["gpus"] = json!([{"model": "x", "watts": 1.5}]);
        }
        object
    }

    async fn respond(
        self,
        connection: Connection,
        (mut outgoing, mut incoming): (SendStream, RecvStream),
        timeline: Arc<Mutex<Option<NodeTimeline>>>,
    ) -> Result<()> {
        let request = receive_json(&mut incoming).await?;
        let (kind, fields) = request.as_object().unwrap().iter().next().unwrap();
        if self.is_newer {
            send(&mut connection.open_uni().await?, &json!({"overheating": {"celsius": 99}}))
                .await?;
        }
        let is_over = |timeline: &NodeTimeline| timeline.directive(node_now()).is_finished;
        let mut batch = Vec::new();
        let result = match kind.as_str() {
            "probe_clock" => return answer_probes(outgoing, incoming).await,
            "arm_recording" => self.extend(json!({})),
            "set_timeline" => {
                *timeline.lock().unwrap() = serde_json::from_value(fields["timeline"].clone())?;
                json!(node_now())
            }
            "pull_batches" if timeline.lock().unwrap().as_ref().is_some_and(is_over) => {
                batch = self.batch();
                let progress =
                    self.extend(json!({"command": self.final_state, "all_sealed": true}));
                let header =
                    self.extend(json!({"key": BatchKey::default(), "length": batch.len()}));
                self.extend(json!({"progress": progress, "batches": [header]}))
            }
            "pull_batches" => json!({"progress": {"command": "attached"}}),
            _ => Value::Null,
        };
        send(&mut outgoing, &self.extend(json!({"result": result}))).await?;
        Ok(outgoing.write_all(&batch).await?)
    }

    /// Has a sample for every 10 ms of the last minute.
    fn batch(self) -> Vec<u8> {
        let span = Span::new(node_now() - Duration::from_secs(60), node_now());
        let sample = |index: u32| {
            let time = span.start + Duration::from_millis(10) * index;
            Sample { time, cpu: 0, thread: 0, event: 0, weight: 10_000_000, stack: 0, running: 0 }
        };
        let (process, name, container, pod, rank) = Default::default();
        let batch = Batch {
            stats: BatchStats { until: span.end, covered: vec![span], ..BatchStats::default() },
            events: vec!["cpu-clock".into()],
            modules: vec![Module::Opaque("[program]".into())],
            frames: vec![Frame { module: 0, offset: FileOffset(0) }],
            stacks: vec![StackNode { caller: Caller::Root(StackStatus::Complete), frame: 0 }],
            threads: vec![Thread { pid: Pid(7), tid: Tid(7), process, name, container, pod, rank }],
            samples: (0..6000).map(sample).collect(),
            ..Batch::default()
        };
        let plain = unpack_plain(&batch.encode().unwrap()).unwrap();
        let mut sections: Vec<(u32, Vec<u8>)> = wire::decode(&plain).unwrap();
        sections.extend(self.extra_sections.iter().map(|id| (*id, vec![1, 2, 3])));
        pack_plain(&wire::encode(&sections)).unwrap()
    }
}

/// Listens on loopback, and writes its tickets where `serve` would.
fn mock_coordinator(sandbox: &Sandbox, runtime: &Runtime) -> Endpoint {
    let (_entered, key_pair) = (runtime.enter(), KeyPair::generate().unwrap());
    let endpoint = listen("127.0.0.1:0".parse().unwrap(), &key_pair).unwrap();
    std::fs::create_dir(sandbox.path("state")).unwrap();
    for role in [Role::Agent, Role::Operator] {
        let addresses = vec![endpoint.local_addr().unwrap().to_string()];
        let ticket = Ticket::new(role, addresses, key_pair.public_key_digest(), Secret::generate());
        ticket.write(&sandbox.path("state").join(role.ticket_file())).unwrap();
    }
    endpoint
}

/// Admits the next peer, and returns its connection and its hello.
async fn accept(endpoint: &Endpoint, own: &Value) -> (Connection, Value) {
    let connection = endpoint.accept().await.unwrap().await.unwrap();
    let (mut outgoing, mut incoming) = connection.accept_bi().await.unwrap();
    assert_eq!(receive_frame(&mut incoming, 1024).await.unwrap(), [8]);
    let hello = receive_json(&mut incoming).await.unwrap();
    send_frame(&mut outgoing, &[0]).await.unwrap();
    send(&mut outgoing, own).await.unwrap();
    (connection, hello)
}

/// Serves clients, answering each kind of request with its entry in `results`.
fn serve_results(sandbox: &Sandbox, runtime: &Runtime, own: Value, results: Value) {
    let endpoint = mock_coordinator(sandbox, runtime);
    runtime.spawn(async move {
        loop {
            let (connection, _) = accept(&endpoint, &own).await;
            while let Ok((mut outgoing, mut incoming)) = connection.accept_bi().await {
                let Ok(request) = receive_json(&mut incoming).await else { continue };
                let kind = request.as_object().unwrap().keys().next().unwrap();
                let _ = send(&mut outgoing, &json!({"result": results[kind], "took_ns": 1})).await;
            }
        }
    });
}

#[test]
fn older_and_newer_agents_complete_a_recording_and_unreadable_ones_do_not_hold_it_up() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let _server = serve(&sandbox, "127.0.0.1:0");
    let new_section = MockAgent { name: "section", extra_sections: &[40_000], ..NEWER_AGENT };
    let new_state = MockAgent { name: "state", final_state: "migrated", ..NEWER_AGENT };
    for agent in [NEWER_AGENT, OLDER_AGENT, new_section, new_state] {
        agent.join(&sandbox, &runtime);
    }
    let nodes = wait_for_nodes(&sandbox, 4);
    assert_eq!([&nodes[0]["version"], &nodes[1]["version"]], [&json!(NEWER), &Value::Null]);

    let run = sandbox.run(&format!("record {TICKET} --all --process app --duration 1s -o out"));
    run.says("skipped 2 unknown batch sections");
    let tables = sandbox.tables("out");
    let row = |name: &str| tables.nodes.iter().find(|node| &*node.node == name).unwrap();
    for name in ["older", "newer"] {
        assert!(&*row(name).status == "complete" && row(name).samples >= 99, "{:?}", row(name));
    }
    let reason = |name| row(name).reason.as_deref().unwrap_or_default();
    assert!(reason("section").contains("required section 40000"), "{:?}", row("section"));
    assert_names_both_versions(reason("state"), "migrated");
}

#[test]
fn an_agent_that_lacks_a_capability_is_refused_by_name_and_the_others_record() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let _server = serve(&sandbox, "127.0.0.1:0");
    [NEWER_AGENT, OLDER_AGENT].iter().for_each(|agent| agent.join(&sandbox, &runtime));
    wait_for_nodes(&sandbox, 2);
    let recording = detach(&sandbox, "--process app --keep-last 10s");
    let status = || sandbox.json(&format!("status {recording}"));
    wait_until("the start", || column(&status(), "state") == ["running", "missing"]);
    let reason = status()[1]["reason"].to_string();
    assert!(reason.contains("does not support keep-last; upgrade it"), "{reason}");
}

#[test]
fn nodes_gives_the_version_of_an_agent_that_has_left() {
    let sandbox = Sandbox::new();
    let server = serve(&sandbox, "127.0.0.1:0");
    let agent = join(&sandbox, "", "n1", "");
    agent.signal(Signal::TERM);
    wait_for_online(&sandbox, "n1", false);
    assert_eq!(sandbox.json(&format!("nodes {TICKET}"))[0]["version"], VERSION);

    drop(server);
    let _server = serve(&sandbox, &address_in(&sandbox, "state/agent.ticket"));
    let table = sandbox.run(&format!("nodes {TICKET}")).exits(0).stdout;
    assert!(table.contains(" version ") && table.contains(VERSION), "{table}");
}

#[test]
fn a_coordinator_refuses_a_newer_clients_unknown_request_and_its_recording_goes_on() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    sandbox.build("named", &[]);
    let _fleet = fleet(&sandbox, 1);
    let recording = detach(&sandbox, "-- ./named done");
    let ticket = ticket(&sandbox, Role::Operator);
    runtime.block_on(async {
        let hello = json!({"peer": newer_peer(), "secret": ticket.secret, "locale": "fr"});
        let (client, _) = handshake(&ticket, PROTOCOL, hello.to_string().as_bytes()).await.unwrap();
        let refusal = call(&client.connection, json!({"defragment": {"all": true}})).await;
        assert_names_both_versions(refusal["error"]["message"].as_str().unwrap(), "defragment");
        let listed = call(&client.connection, json!({"list_recordings": {"sorted": true}})).await;
        assert_eq!(listed["result"][0]["nodes"], 1, "{listed}");
    });
    sandbox.touch("done");
    assert_eq!(&*fetch(&sandbox, &recording, "out").nodes[0].status, "complete");
}

#[test]
fn an_agent_refuses_a_newer_coordinators_unknown_request_and_keeps_its_recording() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let endpoint = mock_coordinator(&sandbox, &runtime);
    let _agent = start_agent(&sandbox, "", "--name n1 --allow-launch");
    runtime.block_on(async {
        let (connection, hello) = accept(&endpoint, &newer_peer()).await;
        assert_eq!(
            hello["peer"],
            json!({"version": VERSION, "capabilities": ["keep-last", "stacks"]})
        );
        let assignment = json!({
            "target": {"launch": {"command": ["true"], "niceness": 5}},
            "sampling": {"frequency_hz": 99, "stack_bytes": 8192, "jitter": true},
            "may_start": true,
        });
        let arm = json!({"arm_recording": {"recording": "r1", "assignment": assignment, "tag": 1}});
        let armed = call(&connection, arm).await;
        assert_eq!(armed["result"]["frequency_hz"], 99, "{armed}");

        // More notices than QUIC allows to be open at once.
        for _ in 0..300 {
            send(&mut connection.open_uni().await.unwrap(), &json!({"moving": {}})).await.unwrap();
        }
        let refusal = call(&connection, json!({"dump_threads": {"recording": "r1"}})).await;
        assert_names_both_versions(refusal["error"]["message"].as_str().unwrap(), "dump_threads");

        let pull = json!({"pull_batches": {"recording": "r1", "options": {"zstd_level": 9}}});
        assert_eq!(call(&connection, pull).await["result"]["progress"]["command"], "held");
        let release = json!({"release_recording": {"recording": "r1"}});
        assert_eq!(call(&connection, release).await, json!({"result": null}));
    });
}

#[test]
fn a_client_ignores_a_newer_coordinators_fields_and_gives_up_on_an_unknown_state() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let node = json!({
        "node": "n1", "online": true, "allows_launch": true, "host": "h", "cpus": 2,
        "cpu_model": "c", "kernel": "k", "gpus": 8,
    });
    let results = json!({
        "list_nodes": [node], "list_revoked": [], "watch_recording": {"state": "hibernating"},
    });
    serve_results(&sandbox, &runtime, newer_peer(), results);
    assert_eq!(column(&sandbox.json(&format!("nodes {TICKET}")), "node"), ["n1"]);
    let run = sandbox.run(&format!("fetch r1 {TICKET} -o out")).exits(125);
    assert_names_both_versions(&run.stderr, "hibernating");
}

#[test]
fn a_client_does_not_send_a_plan_to_a_coordinator_that_lacks_a_capability_for_it() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    serve_results(&sandbox, &runtime, json!({"version": "0.0.1"}), json!({"list_nodes": []}));
    sandbox
        .run(&format!("record {TICKET} --all --detach --process app --keep-last 10s"))
        .exits(125)
        .says("the coordinator (fleetprof 0.0.1) does not support keep-last");
}

#[test]
fn protocol_7_is_told_to_upgrade_whichever_side_has_it() {
    let (sandbox, runtime) = (Sandbox::new(), Runtime::new().unwrap());
    let _server = serve(&sandbox, "127.0.0.1:0");
    let mut golden = include_str!("../formats/protocol-7.txt").lines();
    let hello = hex::decode(golden.find_map(|line| line.strip_prefix("hello ")).unwrap()).unwrap();
    let refusal = runtime.block_on(handshake(&ticket(&sandbox, Role::Agent), 7, &hello));
    assert!(refusal.err().unwrap().message.contains("protocol 7; upgrade this program"));

    // A coordinator of protocol 7 reads only the number, and refuses in bincode.
    let sandbox = Sandbox::new();
    let endpoint = mock_coordinator(&sandbox, &runtime);
    runtime.spawn(async move {
        while let Some(incoming) = endpoint.accept().await {
            let connection = incoming.await.unwrap();
            let (mut outgoing, mut incoming) = connection.accept_bi().await.unwrap();
            let number = receive_frame(&mut incoming, 1024).await.unwrap();
            let number: u32 = wire::decode(&number).unwrap();
            let refusal = Problem::failure(format!("protocol {number}; upgrade the coordinator"));
            send_frame(&mut outgoing, &wire::encode(&Err::<(), _>(refusal))).await.unwrap();
            drop(incoming);
            let _ = tokio::time::timeout(Duration::from_secs(1), connection.closed()).await;
        }
    });
    let said = "protocol 8; upgrade the coordinator";
    sandbox.run(&format!("nodes {TICKET}")).exits(125).says(said);
    start_agent(&sandbox, "", "--name n1").finish().exits(125).says(said);
}
