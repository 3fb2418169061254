//! `record --on-stall`: dumps the job's stacks once it has made no progress for a while.
//!
//! A job that exchanges data is making progress. One that does not may only be computing, which a
//! stack dump then shows.

use std::convert::Infallible;
use std::path::Path;

use anyhow::Result;
use fleetprof_analysis::detect::hang::HangStatus;
use fleetprof_core::ids::RecordingId;
use fleetprof_core::text::format_duration;
use fleetprof_core::time::nanos;
use fleetprof_results::manifest::RecordingState;
use fleetprof_shared::os::threads::blocking;
use tokio::time::{Duration, Instant, sleep};

use crate::api::OperatorRequest;
use crate::cli::common::{DUMP_DURATION, read_stack_report, say, terminal, warn};
use crate::store::claimed_folder::ClaimedFolder;
use crate::transport::client::Client;

const POLL_INTERVAL: Duration = Duration::from_millis(200);

/// Traffic is read about once a second, and reported a little later.
const MIN_QUIET: Duration = Duration::from_secs(2);

/// Never returns, so that the recording decides when the command ends.
pub async fn watch_for_stalls(
    connect: impl Future<Output = Result<Client>>,
    id: RecordingId,
    limit: Option<Duration>,
    result: &Path,
) -> Infallible {
    if let Some(limit) = limit {
        let watch = async {
            StallWatch { client: connect.await?, id, limit, result, saved: 0 }.run().await
        };
        watch
            .await
            .unwrap_or_else(|error| warn(format!("--on-stall has stopped watching: {error:#}")));
    }
    std::future::pending().await
}

struct StallWatch<'a> {
    client: Client,
    id: RecordingId,
    limit: Duration,
    result: &'a Path,
    saved: u32,
}

impl StallWatch<'_> {
    async fn run(mut self) -> Result<()> {
        let (mut progress_at, mut dumped_at, mut is_reported) =
            (Instant::now(), Instant::now(), false);
        loop {
            sleep(POLL_INTERVAL).await;
            let overview = self.client.watch(&self.id, None).await?;
            match overview.state {
                RecordingState::Running => {}
                RecordingState::Scheduled | RecordingState::Paused => progress_at = Instant::now(),
                _ => break,
            }
            if let Some(quiet) = overview.quiet_ns.map(Duration::from_nanos)
                && quiet + MIN_QUIET < progress_at.elapsed()
            {
                (progress_at, is_reported) = (Instant::now() - quiet, false);
            }
            // A dump halfway shows whether a quiet job is still computing then.
            let is_overdue = progress_at.elapsed() >= self.limit.max(MIN_QUIET);
            let is_due = is_overdue && dumped_at < progress_at + self.limit.max(MIN_QUIET);
            let is_moving =
                overview.quiet_ns.is_some_and(|ns| Duration::from_nanos(ns) < MIN_QUIET);
            let is_halfway =
                progress_at.max(dumped_at).elapsed() >= (self.limit / 2).max(2 * MIN_QUIET);
            // After a report, a dump only shows whether the job has gone on.
            let is_wanted = if is_reported {
                dumped_at.elapsed() >= self.limit.max(2 * MIN_QUIET)
            } else {
                is_due || is_halfway
            };
            if is_moving || !is_wanted {
                continue;
            }
            dumped_at = Instant::now();
            match self.dump((is_overdue && !is_reported).then(|| progress_at.elapsed())).await {
                Ok(HangStatus::Progressing) => (progress_at, is_reported) = (Instant::now(), false),
                Ok(_) => is_reported = is_overdue,
                Err(_)
                    if self.client.watch(&self.id, None).await?.state
                        != RecordingState::Running => {}
                Err(error) => warn(format!("--on-stall could not take the stacks: {error:#}")),
            }
        }
        self.client.close().await;
        Ok(())
    }

    /// Keeps and prints the dump if the job has been `stalled` for long enough, and still is.
    async fn dump(&mut self, stalled: Option<Duration>) -> Result<HangStatus> {
        let mut folder =
            ClaimedFolder::claim(Some(&self.result.join(format!("stall-{}", self.saved + 1))))?;
        let request =
            OperatorRequest::DumpStacks { recording: self.id.clone(), duration: DUMP_DURATION };
        self.client.take_and_copy(request, &folder.path).await?;
        let path = folder.path.clone();
        let report = blocking(move || read_stack_report(&path, false)).await?;
        if let Some(stalled) = stalled.filter(|_| report.status != HangStatus::Progressing) {
            folder.set_kept(true);
            self.saved += 1;
            let text = report.to_text(false, terminal::width(std::io::stderr()));
            let (time, saved) = (format_duration(nanos(stalled)), folder.path.display());
            say(format!("\nThe job has made no progress for {time}.\n\n{text}Stacks: {saved}\n"));
        }
        Ok(report.status)
    }
}
