//! Gives a schedule's timer a real clock, fleet and disk.

use std::sync::Arc;
use std::time::Duration;

use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::plan::When;
use fleetprof_shared::threads::{blocking, lock};
use fleetprof_shared::time::FleetTime;

use super::history::{Entry, Outcome};
use super::schedule::Schedule;
use super::timer::{Step, WAS_DOWN};
use super::verdict::verdict;
use super::wall_clock;
use crate::api::{Control, Selection};
use crate::fleet::Presence;
use crate::recording::Recording;
use crate::server::Coordinator;

/// The wall clock may be set at any time, so no sleep is long.
const IDLE_PERIOD: Duration = Duration::from_secs(1);
const BUSY_PERIOD: Duration = Duration::from_millis(100);

/// A recording whose start is not fixed by this long after its instant is called off.
const TOLERANCE: Duration = Duration::from_secs(1);

struct Firing {
    coordinator: Arc<Coordinator>,
    schedule: Arc<Schedule>,
    /// Recordings under way that an earlier schedule of this name may have made.
    inherited: Vec<RecordingId>,
    /// The current recording was called off for being late.
    was_late: bool,
}

pub async fn keep_firing(coordinator: Arc<Coordinator>, schedule: Arc<Schedule>) {
    let (all, name) = (coordinator.clone(), Some(schedule.definition.name.to_string()));
    let inherited = blocking(move || {
        let mut ids: Vec<_> = lock(&all.active).keys().cloned().collect();
        ids.retain(|id| all.store.find(id).is_ok_and(|(_, manifest)| manifest.schedule == name));
        Ok(ids)
    });
    let inherited = inherited.await.unwrap_or_default();
    let mut firing = Firing { coordinator, schedule: schedule.clone(), inherited, was_late: false };
    while let Some(turn) = schedule.turn().await {
        firing.follow().await;
        let pause = firing.step().await;
        drop(turn);
        tokio::time::sleep(pause).await;
    }
}

impl Firing {
    /// Returns how long to sleep.
    async fn step(&mut self) -> Duration {
        let (schedule, now) = (self.schedule.clone(), wall_clock());
        let step = blocking(move || Ok(lock(&schedule.progress).timer.step(now))).await;
        match step.unwrap_or(Step::Wait(FleetTime::NEVER)) {
            Step::Wait(until) => {
                let is_busy = self.schedule.current().is_some();
                return until.since(now).min(if is_busy { BUSY_PERIOD } else { IDLE_PERIOD });
            }
            Step::Missed(entry) => {
                let (name, reason) = (&self.schedule.definition.name, entry.reason.as_deref());
                let reason = reason.unwrap_or_default();
                tracing::warn!(schedule = %name, firings = entry.firings, "missed: {reason}");
                lock(&self.schedule.progress).history.add(entry);
                self.save().await;
            }
            Step::Arm(due) => match self.choose_nodes().await {
                Ok(names) => self.arm(due, names).await,
                Err(obstacle) => {
                    lock(&self.schedule.progress).timer.blocked(obstacle);
                    return BUSY_PERIOD;
                }
            },
        }
        Duration::ZERO
    }

    async fn choose_nodes(&self) -> Result<Vec<NodeName>, String> {
        let Self { coordinator, schedule, inherited, .. } = self;
        // A node that has just returned may be reopening a recording whose command it still runs.
        let _opening = coordinator.opening.lock().await;
        let is_earlier = |id: &RecordingId| schedule.made(id) || inherited.contains(id);
        if schedule.current().is_some() || lock(&coordinator.active).keys().any(is_earlier) {
            return Err("the previous recording, or its command, was still running".into());
        }
        let selection = Selection {
            skips_unknown: !schedule.definition.plan.require_all,
            ..schedule.definition.selection.clone()
        };
        let selected = coordinator.fleet.select(&selection).map_err(|problem| problem.message)?;
        let with_presence = |(name, _)| {
            let is_online = matches!(coordinator.fleet.presence(&name), Presence::Online(_));
            (name, is_online)
        };
        let selected = selected.into_iter().map(with_presence).collect();
        Ok(schedule.definition.draw(selected, &mut fastrand::Rng::new())?)
    }

    async fn arm(&mut self, due: FleetTime, names: Vec<NodeName>) {
        let id = self.schedule.new_recording_id();
        {
            let mut progress = lock(&self.schedule.progress);
            progress.timer.armed(due);
            let recording = Some(id.clone());
            progress.history.add(Entry { recording, ..Entry::new(due, Outcome::Running, None) });
        }
        // Saved first, so that no restart can fire this instant again.
        let create = async {
            self.schedule.save().await?;
            self.coordinator
                .create(self.schedule.definition.order(id, due, names), &Default::default())
                .await
        };
        match create.await {
            Ok(_) => {}
            Err(_) if wall_clock() >= due => {
                let reason = "the coordinator was too slow to arm it".into();
                self.conclude(Outcome::Missed, Some(reason), false).await
            }
            Err(error) => self.conclude(Outcome::Failed, Some(format!("{error:#}")), false).await,
        }
    }

    /// Calls off the current recording if it is late, and settles it once it is over.
    async fn follow(&mut self) {
        let Some((due, id)) = self.schedule.current() else { return };
        if let Some(runner) = self.coordinator.runner(&id) {
            let is_late = |machine: &Recording, now| {
                now > due + TOLERANCE && machine.overview(now).start.is_none()
            };
            if runner.look(is_late) {
                self.was_late |= runner.change(|machine, now| {
                    is_late(machine, now)
                        && machine.control(now, Control::Cancel, When::Now).is_ok()
                });
            }
            return;
        }
        let (coordinator, was_late) = (self.coordinator.clone(), self.was_late);
        let found = blocking(move || {
            let (folder, manifest) = coordinator.store.find(&id)?;
            Ok(verdict(&folder, &manifest, was_late))
        });
        match found.await {
            Ok((outcome, reason)) => self.conclude(outcome, reason, true).await,
            Err(_) => {
                let reason = format!("{WAS_DOWN}, or the result was deleted");
                self.conclude(Outcome::Missed, Some(reason), false).await
            }
        }
    }

    async fn conclude(&mut self, outcome: Outcome, reason: Option<String>, has_recording: bool) {
        if let Some(reason) = &reason {
            tracing::warn!(schedule = %self.schedule.definition.name, "{reason}");
        }
        lock(&self.schedule.progress).history.conclude(outcome, reason, has_recording);
        self.was_late = false;
        self.save().await;
        self.schedule.concluded.notify_one();
    }

    async fn save(&self) {
        if let Err(error) = self.schedule.save().await {
            tracing::warn!(schedule = %self.schedule.definition.name, "{error:#}");
        }
    }
}
