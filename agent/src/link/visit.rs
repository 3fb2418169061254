//! The connection of an agent that came for one recording, and must not outstay it.

use std::time::Duration;

use anyhow::{Result, bail};
use fleetprof_shared::net::{DialError, Dialled, is_vacated};
use fleetprof_shared::problem::Kind;
use quinn::ConnectionError;
use tokio::time::Instant;

use super::{HAND_OVER, Link, keep_tidy, rest, wait_until, wind_up};
use crate::StopSignals;
use crate::session::Sessions;

/// How long an agent that has finished sampling keeps dialling a coordinator that is silent.
const PATIENCE: Duration = Duration::from_secs(30);

/// A little less than Slurm's usual time from SIGTERM to SIGKILL.
const SLURM_GRACE: Duration = Duration::from_secs(28);

/// Each takes 5 s. A large job's hosts all dial at once, while its ranks compete with `record`.
const FIRST_DIALS: u32 = 3;

/// Agents of one job that share a host name, as containers may.
const MOST_NAMESAKES: u32 = 256;

impl Link {
    /// Returns when the coordinator has gone for good, at a signal, or on `dismissal`. Fails if it
    /// never gets through. With `may_rename`, a name that is taken gets a number.
    pub async fn visit(
        mut self,
        may_rename: bool,
        dismissal: impl Future<Output = ()>,
    ) -> Result<()> {
        let (mut signals, sessions) = (StopSignals::install()?, self.sessions.clone());
        let mut dialled = self.introduce(may_rename).await?;
        tokio::spawn(keep_tidy(sessions.clone()));
        let told_to_go = async {
            let in_slurm = std::env::var_os("SLURM_JOB_ID").is_some();
            let grace = if in_slurm { SLURM_GRACE / 2 } else { HAND_OVER };
            tokio::select! {
                _ = signals.next() => {
                    let_target_end(&sessions, grace).await;
                    wind_up(&sessions, grace).await;
                }
                () = dismissal => wind_up(&sessions, HAND_OVER).await,
            }
        };
        tokio::select! {
            () = self.stay(&mut dialled) => sessions.ids().iter().for_each(|id| sessions.release(id)),
            () = told_to_go => {}
        }
        dialled.close().await;
        Ok(())
    }

    async fn introduce(&mut self, may_rename: bool) -> Result<Dialled> {
        let (name, mut number, mut dials) = (self.hello.name.clone(), 1, 1);
        loop {
            match self.dial().await {
                Err(DialError::Refused(problem))
                    if may_rename && problem.kind == Kind::Usage && number < MOST_NAMESAKES =>
                {
                    number += 1;
                    self.hello.name = format!("{name}-{number}").parse().map_err(|_| problem)?;
                }
                Err(DialError::Unreachable { .. }) if dials < FIRST_DIALS => dials += 1,
                Err(DialError::Unreachable { addresses, cause }) => bail!(
                    "UDP from here to `record` at {addresses} is blocked or has no route ({cause:#}); \
                     give `record` an open port with --listen, or a reachable address with --advertise"
                ),
                outcome => return Ok(outcome?),
            }
        }
    }

    async fn stay(&mut self, dialled: &mut Dialled) {
        loop {
            if let ConnectionError::ApplicationClosed(_) = self.serve(&dialled.connection).await {
                return;
            }
            let mut needed_at = Instant::now();
            *dialled = loop {
                if self.sessions.all().iter().any(|session| !session.is_drained()) {
                    needed_at = Instant::now();
                }
                // A `record` that was killed never comes back.
                if is_vacated(dialled.connection.remote_address()).await {
                    return;
                }
                match self.dial().await {
                    Ok(dialled) => break dialled,
                    Err(DialError::Unreachable { .. }) if needed_at.elapsed() < PATIENCE => {
                        rest().await
                    }
                    Err(_) => return,
                }
            };
        }
    }
}

/// A batch system signals the agent along with its job, and a job that ends by itself has no gap.
async fn let_target_end(sessions: &Sessions, patience: Duration) {
    sessions.await_no_more_steps();
    wait_until(patience, || sessions.all().iter().all(|session| session.is_drained())).await;
}
