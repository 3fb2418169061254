//! Fixing the start, which happens only once the nodes are armed.

use std::time::Duration;

use fleetprof_results::render::{by_message, duration};
use fleetprof_shared::collection::{EventInfo, absences};
use fleetprof_shared::plan::When;
use fleetprof_shared::problem::{Kind, Problem};
use fleetprof_shared::time::FleetTime;
use rustc_hash::FxHashSet;

use super::Recording;
use super::member::Member;
use crate::api::Created;
use crate::raw_log::Record;

/// Nodes that are connected but not ready by then are left to join late.
const ARMING_LIMIT: Duration = Duration::from_secs(10);

/// Events are enabled already, so the start needs only the time for a message to arrive.
const START_LEAD: Duration = Duration::from_millis(25);

/// The nodes are told one after another.
const TELLING_A_NODE: Duration = Duration::from_micros(200);

impl Recording {
    pub(super) fn try_to_start(&mut self, now: FleetTime) {
        let is_job = self.plan.target.is_job();
        if !(if is_job { self.has_first_host(now) } else { self.has_enough_nodes(now) }) {
            return;
        }
        if let Some(problem) = self.unmeasurable() {
            return self.fail(now, problem);
        }
        let start = self.earliest_start().max(now + START_LEAD + self.travel_time());
        self.commit(Record::Started(self.plan.timing.resolve(start)));
    }

    pub fn earliest_start(&self) -> FleetTime {
        self.plan.timing.start.resolve(self.created)
    }

    /// Fails the recording if there never will be.
    fn has_enough_nodes(&mut self, now: FleetTime) -> bool {
        let is_arming = |member: &Member| {
            member.is_online() && !member.is_ready() && member.outcome.refusal.is_none()
        };
        if now < self.created + ARMING_LIMIT && self.members.iter().any(is_arming) {
            return false;
        }
        let absent: Vec<_> = self.absent_members().collect();
        if absent.len() == self.members.len() || (self.plan.require_all && !absent.is_empty()) {
            let kind = absent
                .iter()
                .find_map(|member| member.outcome.refusal.as_ref())
                .map_or(Kind::Failure, |p| p.kind);
            let mut lines =
                by_message(absent.iter().map(|member| (member.name.as_str(), absence(member))));
            if absent.len() < self.members.len() {
                lines.push("nothing was launched or sampled, because of --require-all".into());
            }
            self.fail(now, Problem::new(kind, lines.join("\n  ")));
            return false;
        }
        true
    }

    /// An event that was asked for by name must exist somewhere, and so must something at all.
    fn unmeasurable(&self) -> Option<Problem> {
        let ready = self.members.iter().filter(|member| member.is_ready());
        let events = || {
            ready.clone().flat_map(|member| {
                member
                    .armed
                    .iter()
                    .flat_map(|armed| &armed.events)
                    .map(|event| (member.name.as_str(), event))
            })
        };
        let present: FxHashSet<_> = events()
            .filter(|(_, it)| it.absence.is_none())
            .map(|(_, it)| (&it.asked, it.method))
            .collect();
        let is_fatal = |event: &EventInfo| {
            present.is_empty()
                || (event.asked.is_some() && !present.contains(&(&event.asked, event.method)))
        };
        let kind = events().find(|(_, event)| is_fatal(event))?.1.absence.as_ref()?.kind;
        let lines = ready.clone().flat_map(|member| {
            let fatal =
                member.armed.iter().flat_map(|armed| &armed.events).filter(|it| is_fatal(it));
            absences(fatal).into_iter().map(|line| (member.name.as_str(), line))
        });
        Some(Problem::new(kind, by_message(lines).join("\n  ")))
    }

    /// A preset has more groups on some CPUs than on others.
    fn unequal_runs(&self) -> Vec<(&str, String)> {
        let runs_of =
            |member: &Member| member.armed.as_ref()?.events.iter().map(|it| it.run + 1).max();
        let all = || self.members.iter().filter_map(|it| Some((it.name.as_str(), runs_of(it)?)));
        let most = all().map(|(_, runs)| runs).max().unwrap_or(0);
        let warning = |runs| {
            format!(
                "makes only {runs} of the {most} runs that other nodes make, so a command that waits \
                 for its peers would hang; if it does, select nodes of one CPU model"
            )
        };
        all().filter(|(_, runs)| *runs < most).map(|(node, runs)| (node, warning(runs))).collect()
    }

    /// For news to reach every node. It has two round trips to the furthest, since one may be lost.
    pub(super) fn travel_time(&self) -> Duration {
        let online = self.members.iter().filter(|member| member.is_online());
        let furthest = online.clone().map(|member| member.round_trip).max().unwrap_or_default();
        furthest * 2 + TELLING_A_NODE * online.count() as u32
    }

    fn absent_members(&self) -> impl Iterator<Item = &Member> {
        // A command can be over, and its node released, by the time that anyone asks.
        self.members.iter().filter(|member| !member.is_ready() && !member.outcome.all_stored)
    }

    /// What to tell whoever ordered the recording, or `None` while it is still arming. A job has
    /// yet to be launched, so its timeline is as it would be if a rank came at once.
    pub fn creation(&self, now: FleetTime) -> Option<Result<Created, Problem>> {
        if self.plan.target.is_job() && self.timeline.is_none() {
            let timeline = self.plan.timing.resolve(self.earliest_start());
            return Some(Ok(Created { now, timeline, nodes: 0, warnings: Vec::new() }));
        }
        let Some(timeline) = self.timeline.clone() else {
            let cancelled = || Problem::failure("the recording was cancelled before it started");
            return self
                .has_wrapped_up()
                .then(|| Err(self.failure.clone().unwrap_or_else(cancelled)));
        };
        let left_out = self
            .absent_members()
            .map(|m| (m.name.as_str(), format!("{} (going on without it)", absence(m))));
        let differences = self.members.iter().flat_map(|member| {
            let warnings = member.armed.iter().flat_map(|armed| &armed.warnings);
            let unmatched = member.armed.iter().flat_map(|armed| &armed.unmatched);
            let waiting =
                unmatched.map(|absence| format!("{absence} so far; it is sampled once it starts"));
            warnings.cloned().chain(waiting).map(|warning| (member.name.as_str(), warning))
        });
        let mut warnings = by_message(left_out.chain(differences).chain(self.unequal_runs()));
        if let When::At(asked) = self.plan.timing.start
            && asked < timeline.start()
        {
            let late = duration(timeline.start().0 - asked.0);
            warnings.push(format!(
                "the nodes were not armed in time, so the start is {late} later than asked"
            ));
        }
        Some(Ok(Created { now, timeline, nodes: self.members.len(), warnings }))
    }
}

fn absence(member: &Member) -> String {
    match &member.outcome.refusal {
        Some(problem) => problem.message.clone(),
        None if member.is_online() => {
            format!("not armed within {} s; see its agent's log", ARMING_LIMIT.as_secs())
        }
        None => "offline; start its agent, or leave it out with --exclude".into(),
    }
}
