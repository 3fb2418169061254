//! Serves an operator's connection: reads each request, calls the service, and sends the response.

use std::sync::Arc;

use anyhow::Result;
use fleetprof_core::ids::RecordingId;
use fleetprof_shared::net::{answer, encode_answer, receive_request, send_frame};
use fleetprof_shared::os::threads::blocking;
use quinn::{Connection, RecvStream, SendStream};
use tokio::io::{AsyncReadExt, BufReader};

use crate::api::OperatorRequest;
use crate::service::access::Operator;
use crate::service::schedules::Scheduler;
use crate::service::{Service, nodes, recordings, snapshots, stack_dumps};

pub struct OperatorConnection {
    pub service: Arc<Service>,
    pub connection: Connection,
    pub operator: Operator,
}

impl OperatorConnection {
    /// Returns when the connection closes.
    pub async fn serve(self: Arc<Self>) {
        while let Ok((outgoing, incoming)) = self.connection.accept_bi().await {
            tokio::spawn(self.clone().handle(outgoing, incoming));
        }
    }

    async fn handle(self: Arc<Self>, mut out: SendStream, mut incoming: RecvStream) -> Result<()> {
        use OperatorRequest::*;
        let Self { service, connection, operator } = &*self;
        let request = match receive_request(&mut incoming, &operator.hello.peer).await {
            Ok(request) => request,
            Err(error) => return answer::<()>(&mut out, Err(error)).await,
        };
        if operator.check().is_err() {
            // The client reads its ticket file again and redials, and then learns of any refusal.
            connection.close(0u32.into(), b"the ticket has expired or been rotated");
            return Ok(());
        }
        operator.audit_request(&request).await;
        let coordinator = &service.coordinator;
        let response = match request {
            CreateRecording(request) => {
                encode_answer(recordings::create(coordinator, *request, &operator.actor).await)
            }
            WatchRecording { recording, seen } => {
                encode_answer(recordings::watch(coordinator, &recording, seen).await)
            }
            GetStatus { recording: id } => encode_answer(recordings::status(coordinator, id).await),
            ControlRecording { recording, action, when } => {
                encode_answer(recordings::control(coordinator, &recording, action, when).await)
            }
            ListRecordings {} => {
                let service = service.clone();
                encode_answer(blocking(move || Ok(recordings::list(&service))).await)
            }
            TakeSnapshot { recording } => {
                let taken = snapshots::take(coordinator, &recording).await;
                return self.lend_result(taken, out, incoming).await;
            }
            DumpStacks { recording, duration } => {
                let taken =
                    stack_dumps::take(coordinator, &recording, duration, &operator.actor).await;
                return self.lend_result(taken, out, incoming).await;
            }
            ListFiles { recording: id } => encode_answer(recordings::files(coordinator, id).await),
            GetFile { recording, path } => return self.send_file(recording, path, out).await,
            ListNodes { selection } => encode_answer(nodes::list(coordinator, &selection).await),
            RunChecks { selection, collection } => {
                encode_answer(nodes::run_checks(coordinator, &selection, collection).await)
            }
            GetBugReports { selection } => {
                encode_answer(nodes::bug_reports(service, &selection).await)
            }
            ForgetNode { node } => encode_answer(operator.forget_node(node).await),
            RevokeNode { node } => encode_answer(operator.revoke_node(node).await),
            ListRevoked {} => encode_answer(Ok(coordinator.fleet.revoked())),
            IssueTicket { role, holder, lifetime } => {
                encode_answer(operator.issue_ticket(role, holder, lifetime).await)
            }
            RotateTicket { role, overlap } => {
                encode_answer(operator.rotate_ticket(role, overlap).await)
            }
            AddSchedule(definition) => {
                encode_answer(async { service.scheduler()?.add(*definition).await }.await)
            }
            ListSchedules {} => encode_answer(service.scheduler().map(Scheduler::summaries)),
            ListFirings { schedule } => {
                encode_answer(service.scheduler().and_then(|all| all.history(&schedule)))
            }
            RemoveSchedule { schedule } => {
                encode_answer(async { service.scheduler()?.remove(&schedule).await }.await)
            }
        };
        send_frame(&mut out, &response?).await
    }

    /// The client closes the stream once it has copied the result.
    async fn lend_result(
        &self,
        taken: Result<RecordingId>,
        mut out: SendStream,
        mut incoming: RecvStream,
    ) -> Result<()> {
        let Ok(id) = taken else { return answer(&mut out, taken).await };
        let answered = answer(&mut out, Ok(&id)).await;
        let _ = incoming.read_to_end(0).await;
        snapshots::release(&self.service.coordinator, &id).await.and(answered)
    }

    async fn send_file(&self, id: RecordingId, path: String, mut out: SendStream) -> Result<()> {
        let coordinator = self.service.coordinator.clone();
        let open = move || coordinator.store.open_file(&id, &path, &coordinator.cache.folder);
        let (file, length) = match blocking(open).await {
            Ok(opened) => opened,
            Err(error) => return answer::<()>(&mut out, Err(error)).await,
        };
        answer(&mut out, Ok(length)).await?;
        let mut file = BufReader::with_capacity(1 << 20, tokio::fs::File::from(file).take(length));
        Ok(tokio::io::copy_buf(&mut file, &mut out).await.map(drop)?)
    }
}
