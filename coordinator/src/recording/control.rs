//! Live commands. Each becomes an edit of the timeline a short lead ahead, never in the past.

use std::time::Duration;

use fleetprof_results::render::duration;
use fleetprof_shared::names::NodeName;
use fleetprof_shared::plan::When;
use fleetprof_shared::problem::Problem;
use fleetprof_shared::time::FleetTime;
use fleetprof_shared::timeline::{Edit, Gate};

use super::Recording;
use super::member::Member;
use crate::api::{Control, Receipt};
use crate::raw_log::Record;

/// A node must enable its events before a resume, even when its CPUs are all busy.
const RESUME_LEAD: Duration = Duration::from_millis(200);

/// Hearing late of a pause or stop does no harm, since the cut is made here.
const CUT_LEAD: Duration = Duration::from_millis(10);

#[derive(Debug)]
pub struct Effect {
    pub at: FleetTime,
    /// Why nothing changed.
    pub remark: Option<String>,
    revision: u64,
    /// Whether a node that hears of it after `at` misses something.
    is_urgent: bool,
}

impl Recording {
    pub fn control(
        &mut self,
        now: FleetTime,
        control: Control,
        when: When,
    ) -> Result<Effect, Problem> {
        if let When::At(at) = when
            && at < now
        {
            let ago = duration(now.0 - at.0);
            return Err(Problem::usage(format!(
                "that time was {ago} ago; give a later --at, or use --in"
            )));
        }
        let lead = match control {
            Control::Mark(_) => Duration::ZERO,
            Control::Resume => RESUME_LEAD + self.travel_time(),
            _ => CUT_LEAD + self.travel_time(),
        };
        let at = when.resolve(now).max(now + lead);
        let is_urgent = control == Control::Resume;
        let remark = self.carry_out(now, control, at, when != When::Now)?.map(str::to_owned);
        Ok(Effect { at, remark, revision: self.revision, is_urgent })
    }

    fn carry_out(
        &mut self,
        now: FleetTime,
        control: Control,
        at: FleetTime,
        is_scheduled: bool,
    ) -> Result<Option<&'static str>, Problem> {
        let Some(timeline) = &self.timeline else {
            // A job may wait long in a queue, and can be given up meanwhile.
            let is_job = self.plan.target.is_job();
            let gives_up =
                is_job && !is_scheduled && matches!(control, Control::Stop | Control::Kill);
            if control != Control::Cancel && !gives_up {
                let awaited = if is_job { "a rank has joined" } else { "its nodes are armed" };
                return Err(Problem::failure(format!(
                    "the recording has not started; try again once {awaited}"
                )));
            }
            self.plan.kill |= control == Control::Kill;
            self.cancelled = self.failure.is_none();
            return Ok(None);
        };
        let (start, gate) = (timeline.start(), timeline.gate_at(at.max(timeline.start())));
        let ends_sooner = timeline.end().filter(|end| *end <= at);
        if let Some(end) = ends_sooner.filter(|end| is_scheduled && now < *end && *end < at) {
            let left = duration(end.0 - now.0);
            return Err(Problem::usage(format!(
                "the recording ends before then, in {left}; give an earlier time"
            )));
        }
        match control {
            Control::Kill | Control::Stop | Control::Cancel => {
                if control == Control::Kill {
                    self.commit(Record::KillOrdered);
                }
                // A recording that is stopped before its start has nothing to keep.
                if control == Control::Cancel || at <= start {
                    if !self.cancelled && !self.can_be_cancelled() {
                        return Err(Problem::usage(
                            "the recording has finished; delete its result instead",
                        ));
                    }
                    self.commit(Record::CancelAt(ends_sooner.map_or(at, |end| end.max(now))));
                } else if ends_sooner.is_some() {
                    return Ok(Some("the recording had already stopped"));
                }
                self.edit(Edit::End(at));
            }
            _ if ends_sooner.is_some() => {
                return Err(Problem::usage("the recording has already stopped"));
            }
            Control::Mark(name) => self.commit(Record::Marked { at, name }),
            Control::Pause if self.plan.collection.multiple_runs => {
                return Err(Problem::usage(
                    "--multiple-runs counts whole runs, and a pause would cut one; let it finish, or stop it",
                ));
            }
            Control::Pause | Control::Resume => {
                let wanted = if control == Control::Pause { Gate::Off } else { Gate::On };
                // Even a switch that changes nothing is kept: an earlier one may be scheduled later.
                self.edit(Edit::Switch(at, wanted));
                if control == Control::Resume {
                    // A fresh knot just before the window keeps its bound tight.
                    self.members.iter_mut().for_each(Member::hurry);
                }
                if !is_scheduled && gate == wanted {
                    return Ok(Some(if gate == Gate::On {
                        "it was not paused"
                    } else {
                        "it was already paused"
                    }));
                }
            }
        }
        Ok(None)
    }

    pub fn receipts(&self, effect: &Effect) -> Vec<(NodeName, Receipt)> {
        let receipt = |member: &Member| match member.heard {
            Some((revision, heard_at)) if revision >= effect.revision => {
                match heard_at.since(effect.at) {
                    late if effect.is_urgent && !late.is_zero() => Receipt::Late(late),
                    _ => Receipt::InTime,
                }
            }
            _ if member.outcome.refusal.is_some() || member.outcome.all_stored => Receipt::Idle,
            _ if member.is_online() => Receipt::Pending,
            _ => Receipt::Offline,
        };
        self.members.iter().map(|member| (member.name.clone(), receipt(member))).collect()
    }
}
