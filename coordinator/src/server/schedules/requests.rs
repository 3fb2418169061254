//! Adding, listing and removing schedules.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use fleetprof_results::manifest::State;
use fleetprof_results::render::{abridged, duration};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::plan::When;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::{FleetTime, nanos};
use quinn::SendStream;
use serde::{Deserialize, Serialize};

use super::schedule::{Progress, Schedule};
use super::{Cadence, Definition, Entry, ScheduleName, Scheduler, wall_clock};
use crate::api::Control;
use crate::server::Coordinator;
use crate::server::operator::reply;

/// A new schedule does not begin with an instant that is too near to be armed for.
const NOTICE: Duration = Duration::from_millis(500);

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum ScheduleRequest {
    /// Answered with [`Added`].
    Add(Box<Definition>),
    /// Answered with a list of [`Summary`].
    List,
    /// Answered with a list of [`Entry`].
    Show(ScheduleName),
    /// Answered with the recording that is left to finish, if there is one.
    Remove(ScheduleName),
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Added {
    pub first: FleetTime,
    pub warnings: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Summary {
    pub name: String,
    pub every_ns: Option<i64>,
    pub cron: Option<String>,
    pub time_zone: Option<String>,
    /// `None` if it will never fire again.
    pub next_ns: Option<i64>,
    /// The recording that is armed or under way, and so in no count yet.
    pub recording: Option<RecordingId>,
    pub fired: u64,
    pub missed: u64,
    pub failed: u64,
    pub pruned: u64,
    pub share_percent: Option<f64>,
    pub keep_for_ns: Option<i64>,
    pub keep_bytes: Option<u64>,
    pub command: String,
    /// What added it.
    pub command_line: Vec<String>,
}

impl Summary {
    pub(super) fn of(schedule: &Schedule) -> Self {
        let (definition, current) = (&schedule.definition, schedule.current());
        let (every_ns, cron, time_zone) = match definition.cadence.clone() {
            Cadence::Every(interval) => (Some(nanos(interval)), None, None),
            Cadence::Cron { expression, time_zone } => (None, Some(expression), Some(time_zone)),
        };
        let armed = current.as_ref().map(|(due, _)| *due).filter(|due| *due > wall_clock());
        let words = definition.plan.target.words();
        let Progress { timer, history } = &*lock(&schedule.progress);
        Self {
            name: definition.name.to_string(),
            every_ns,
            cron,
            time_zone,
            next_ns: armed.or(timer.next()).map(|time| time.0),
            recording: current.map(|(_, id)| id),
            fired: history.fired,
            missed: history.missed,
            failed: history.failed,
            pruned: history.pruned,
            share_percent: definition.share_percent,
            keep_for_ns: definition.retention.age.map(nanos),
            keep_bytes: definition.retention.bytes,
            command: shlex::try_join(words.iter().map(AsRef::as_ref)).unwrap_or_default(),
            command_line: definition.command_line.clone(),
        }
    }
}

pub async fn respond(
    coordinator: Arc<Coordinator>,
    request: ScheduleRequest,
    out: &mut SendStream,
) -> Result<()> {
    let Some(scheduler) = coordinator.scheduler.get() else {
        let problem = "this coordinator keeps no schedules; give the ticket of a `fleetprof serve`";
        return reply::<()>(out, Err(Problem::usage(problem).into())).await;
    };
    match request {
        ScheduleRequest::Add(new) => reply(out, scheduler.add(&coordinator, *new).await).await,
        ScheduleRequest::List => reply(out, Ok(scheduler.summaries())).await,
        ScheduleRequest::Show(name) => reply(out, scheduler.history(&name)).await,
        ScheduleRequest::Remove(name) => {
            reply(out, scheduler.remove(&coordinator, &name).await).await
        }
    }
}

impl Scheduler {
    async fn add(&self, coordinator: &Arc<Coordinator>, definition: Definition) -> Result<Added> {
        let (_changing, name) = (self.changing.lock().await, definition.name.clone());
        ensure!(
            self.find(&name).is_err(),
            Problem::usage(format!(
                "there is already a schedule {name}; choose another name, or first run \
                 `fleetprof schedule remove {name}`"
            ))
        );
        let (instants, from) = (definition.check()?, wall_clock() + NOTICE);
        let first = instants.next_after(from).ok_or_else(|| {
            Problem::usage("that cron expression matches no time to come; check its day and month")
        })?;
        let mut warnings = Vec::new();
        if coordinator.fleet.select(&definition.selection)?.is_empty() {
            let members = coordinator.fleet.describe_members();
            warnings
                .push(format!("firings are missed until the selection matches a node; {members}"));
        }
        if let Some((length, second)) = definition.planned_length().zip(instants.next_after(first))
            && first + length >= second
        {
            warnings.push(format!(
                "a recording takes {} and the next is due after {}, so firings will be missed",
                duration(nanos(length)),
                duration(second.0 - first.0)
            ));
        }
        let schedule = Schedule::new(&self.folder, definition, from, self.started)?;
        schedule.save().await?;
        tracing::info!(schedule = %name, "added");
        self.run(coordinator, schedule);
        Ok(Added { first, warnings })
    }

    fn history(&self, name: &ScheduleName) -> Result<Vec<Entry>> {
        Ok(lock(&self.find(name)?.progress).history.entries())
    }

    async fn remove(
        &self,
        coordinator: &Coordinator,
        name: &ScheduleName,
    ) -> Result<Option<RecordingId>> {
        let _changing = self.changing.lock().await;
        let schedule = self.find(name)?;
        schedule.remove().await?;
        lock(&self.schedules).remove(name);
        tracing::info!(schedule = %name, "removed");
        let runner = schedule.current().and_then(|(_, id)| coordinator.runner(&id));
        let goes_on = runner.filter(|runner| {
            runner.change(|machine, now| {
                machine.state(now) != State::Scheduled
                    || machine.control(now, Control::Cancel, When::Now).is_err()
            })
        });
        Ok(goes_on.map(|runner| runner.id().clone()))
    }

    fn find(&self, name: &ScheduleName) -> Result<Arc<Schedule>, Problem> {
        let schedules = lock(&self.schedules);
        schedules.get(name).cloned().ok_or_else(|| {
            let names: Vec<_> = schedules.keys().map(ToString::to_string).collect();
            Problem::usage(match names.is_empty() {
                true => format!("there is no schedule {name}, nor any other"),
                false => format!("there is no schedule {name}; there are {}", abridged(&names, 8)),
            })
        })
    }
}
