//! What a runner leaves in the result folder: the tables, or nothing, and the manifest.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use fleetprof_results::layout::{logs_folder, raw_folder};
use fleetprof_results::manifest::{Manifest, State};
use fleetprof_shared::files::{is_out_of_space, remove_folder};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::blocking;
use tokio::time::sleep;

use super::Runner;

const RETRY: Duration = Duration::from_secs(1);

/// Each attempt replays the whole log.
const REST_PER_ATTEMPT: u32 = 4;

impl Runner {
    /// A full disk is waited out.
    pub(super) async fn wrap_up(self: Arc<Self>, publish: bool) {
        let outcome = loop {
            let (began, publish) =
                (Instant::now(), publish && !self.look(|machine, _| machine.cancelled));
            if !publish || self.synced().await.is_ok() {
                match self.write_out(publish).await {
                    Err(error) if publish && is_out_of_space(&error) => {
                        self.change(|machine, _| {
                            machine.table_blockage = Some(format!("{error:#}"))
                        });
                    }
                    outcome => break outcome.map_err(Problem::from),
                }
            }
            sleep(RETRY.max(began.elapsed() * REST_PER_ATTEMPT)).await;
        };
        self.change(|machine, _| {
            machine.table_blockage = None;
            machine.wrapped_up(outcome);
        });
    }

    async fn write_out(&self, publish: bool) -> Result<()> {
        if publish {
            self.finalizer.publish().await?;
        }
        self.discard_if_unwanted().await?;
        self.save_manifest(true).await
    }

    /// A failed recording keeps its raw log, unless it never started.
    pub(super) async fn discard_if_unwanted(&self) -> Result<()> {
        let (state, started) = self
            .look(|machine, now| (machine.final_state(), machine.overview(now).start.is_some()));
        if state == State::Cancelled || (state == State::Failed && !started) {
            self.finalizer.stop().await;
            let result = self.courier.result.clone();
            // A launcher's output says why its job never started.
            let logs = (state == State::Cancelled).then(|| logs_folder(&result));
            let unwanted = logs.into_iter().chain([raw_folder(&result)]);
            blocking(move || unwanted.into_iter().try_for_each(|data| remove_folder(&data)))
                .await?;
        }
        Ok(())
    }

    /// `is_over` is for when the tables are in place, which the machine hears only afterwards.
    pub(super) async fn save_manifest(&self, is_over: bool) -> Result<()> {
        let mut saved = self.manifest.lock().await;
        let (overview, final_state, kept_from) = self.look(|machine, now| {
            let kept_from = machine.timeline.as_ref().map(|it| machine.plan.timing.kept_from(it));
            (machine.overview(now), machine.final_state(), kept_from)
        });
        let manifest = Manifest {
            state: if is_over || saved.state.is_over() { final_state } else { overview.state },
            error: overview.failure.map(|problem| problem.message),
            nodes: overview.nodes,
            start_ns: kept_from.map(|time| time.0),
            end_ns: overview.end.map(|time| time.0),
            exit_status: overview.exit_status,
            ..saved.clone()
        };
        if manifest != *saved {
            let (result, written) = (self.courier.result.clone(), manifest.clone());
            blocking(move || written.write(&result)).await?;
            *saved = manifest;
        }
        Ok(())
    }
}
