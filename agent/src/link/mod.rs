//! The connection to the coordinator. The agent dials out, and opens no port.

mod requests;
mod visit;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use fleetprof_shared::digest::random_bytes;
use fleetprof_shared::messages::{AgentHello, Nudge};
use fleetprof_shared::names::{Labels, RecordingId};
use fleetprof_shared::net::{DialError, Dialled, Identity, dial, send};
use fleetprof_shared::ticket::{Role, Ticket};
use quinn::{Connection, ConnectionError};
use tokio::sync::mpsc::UnboundedReceiver;
use tokio::time::{Instant, sleep};

use crate::events::{Tracefs, Uprobes};
use crate::session::{Sessions, Settings, Tenure};
use crate::{StopSignals, machine};

/// How long a stopping agent stays for its last batches to be pulled. The rest keep in the spool.
const HAND_OVER: Duration = Duration::from_secs(3);

const TIDY_EVERY: Duration = Duration::from_secs(2);

/// Of CPU time. Any recording takes more, however short it is.
const WORK_BETWEEN_TRIMS: Duration = Duration::from_millis(10);

/// Runs an agent's networking, which has one thread.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    runtime.shutdown_background();
    outcome
}

pub struct Link {
    ticket: Ticket,
    /// Read again before each dial.
    pub ticket_path: Option<PathBuf>,
    identity: Identity,
    pub hello: AgentHello,
    pub sessions: Arc<Sessions>,
    nudges: UnboundedReceiver<RecordingId>,
}

impl Link {
    /// Picks up the spools under `state`.
    pub fn new(
        ticket: Ticket,
        identity: Identity,
        state: &Path,
        settings: Settings,
    ) -> Result<Self> {
        if let Ok(tracefs) = Tracefs::open() {
            Uprobes::sweep(&tracefs);
        }
        let hello = AgentHello {
            name: settings.node.clone(),
            labels: Labels::new(),
            allows_launch: settings.allow_launch,
            facts: machine::facts(),
            holds: Vec::new(),
        };
        let (sessions, nudges) = Sessions::open(state.join("spool"), settings)?;
        Ok(Self {
            ticket,
            ticket_path: None,
            identity,
            hello,
            sessions: Arc::new(sessions),
            nudges,
        })
    }

    pub async fn run(mut self, embedded: bool) -> Result<()> {
        let mut signals = StopSignals::install()?;
        let sessions = self.sessions.clone();
        tokio::spawn(keep_tidy(sessions.clone()));
        let stopped = async {
            // Ctrl-C reaches an embedded agent too, but it is for `record` to act on.
            if embedded {
                return std::future::pending().await;
            }
            signals.next().await;
            wind_up(&sessions, HAND_OVER).await;
        };
        let mut current = None;
        let outcome = tokio::select! {
            refusal = self.stay_connected(&mut current) => Err(refusal),
            () = stopped => Ok(()),
        };
        if let Some(dialled) = current {
            dialled.close().await;
        }
        outcome
    }

    /// Returns only when trying again cannot help.
    async fn stay_connected(&mut self, current: &mut Option<Dialled>) -> anyhow::Error {
        let (mut has_joined, mut has_complained) = (false, false);
        loop {
            match self.dial().await {
                Ok(dialled) => {
                    let connection = current.insert(dialled).connection.clone();
                    tracing::info!(
                        "joined the coordinator at {} as {}",
                        connection.remote_address(),
                        self.hello.name
                    );
                    (has_joined, has_complained) = (true, false);
                    let reason = self.serve(&connection).await;
                    tracing::warn!(
                        "lost the coordinator ({reason}); recordings go on while it is dialled again"
                    );
                }
                Err(DialError::Refused(problem)) => return problem.into(),
                Err(DialError::WrongKey(problem)) if !has_joined => return problem.into(),
                Err(error) if !std::mem::replace(&mut has_complained, true) => {
                    tracing::warn!("{error}; this agent keeps trying");
                }
                Err(_) => {}
            }
            rest().await;
            if let Some(Ok(ticket)) =
                self.ticket_path.as_ref().map(|it| Ticket::read(it, Role::Agent))
            {
                self.ticket = ticket;
            }
        }
    }

    async fn dial(&self) -> Result<Dialled, DialError> {
        let hello = AgentHello { holds: self.sessions.ids(), ..self.hello.clone() };
        dial(&self.ticket, &self.identity, Some(hello)).await
    }

    async fn serve(&mut self, connection: &Connection) -> ConnectionError {
        loop {
            tokio::select! {
                stream = connection.accept_bi() => match stream {
                    Ok(stream) => drop(tokio::spawn(requests::handle(self.sessions.clone(), stream))),
                    Err(reason) => return reason,
                },
                Some(id) = self.nudges.recv() => drop(tokio::spawn(nudge(connection.clone(), id))),
            }
        }
    }
}

/// Scattered, so that a whole fleet does not knock at the same instant.
async fn rest() {
    sleep(Duration::from_millis(200 + 3 * u64::from(random_bytes::<1>()[0]))).await;
}

/// A lost nudge only delays a pull.
async fn nudge(connection: Connection, id: RecordingId) -> Result<()> {
    send(&mut connection.open_uni().await?, &Nudge(id)).await
}

/// Seals what has been sampled. Launched commands are left running. One that is still held just
/// goes with this process, so that the next agent can be armed for it afresh.
async fn wind_up(sessions: &Sessions, patience: Duration) {
    let begun: Vec<_> = sessions.all().into_iter().filter(|session| session.has_begun()).collect();
    let has_successor = matches!(sessions.settings.tenure, Tenure::Standing);
    begun.iter().for_each(|session| session.stop_with_agent(has_successor));
    wait_until(patience, || begun.iter().all(|session| session.is_handed_over())).await;
}

/// Commands go on writing whether or not there is a coordinator to take their output.
async fn keep_tidy(sessions: Arc<Sessions>) {
    let mut used = machine::process_cpu();
    loop {
        sleep(TIDY_EVERY).await;
        let all = sessions.all();
        if all.is_empty() && machine::process_cpu() > used + WORK_BETWEEN_TRIMS {
            machine::give_back_memory();
            used = machine::process_cpu();
        }
        for session in all {
            let _ = tokio::task::spawn_blocking(move || session.spool.tidy()).await;
        }
    }
}

async fn wait_until(patience: Duration, holds: impl Fn() -> bool) {
    let deadline = Instant::now() + patience;
    while Instant::now() < deadline && !holds() {
        sleep(Duration::from_millis(20)).await;
    }
}
