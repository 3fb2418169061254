//! When to arm a firing, and when to give it up. It is told the time, and does no I/O.

use std::time::Duration;

use fleetprof_shared::time::FleetTime;

use super::cadence::Instants;
use super::history::{Entry, Outcome};

/// Long enough for a recording to give up on a stalled node, and still start on its instant.
const LEAD: Duration = Duration::from_secs(12);

/// With less time than this there is no use in arming.
const LEAST_LEAD: Duration = Duration::from_millis(100);

/// Agents need a while to find a restarted coordinator, so until then firings are armed late.
const REJOINING: Duration = Duration::from_secs(30);
const LEAD_WHILE_REJOINING: Duration = Duration::from_secs(1);

/// A clock that goes back by more is taken to have been wrong, and is not waited for.
const CORRECTION: Duration = Duration::from_secs(3 * 3600);

pub const WAS_DOWN: &str = "the coordinator was not running";
const WAS_ABSENT: &str = "the coordinator was held up, or its clock was set forward";

#[derive(Debug, PartialEq, Eq)]
pub enum Step {
    /// Nothing is to be done before then.
    Wait(FleetTime),
    /// Answer with [`Timer::armed`] or [`Timer::blocked`].
    Arm(FleetTime),
    Missed(Entry),
}

pub struct Timer {
    instants: Instants,
    /// Every instant up to this has been dealt with. It is all that a restart needs.
    done_until: FleetTime,
    next: Option<FleetTime>,
    started: FleetTime,
    /// Why `next` could not be armed when that was last tried.
    obstacle: Option<String>,
}

impl Timer {
    /// `started` is when the coordinator did.
    pub fn new(instants: Instants, done_until: FleetTime, started: FleetTime) -> Self {
        Self {
            next: instants.next_after(done_until),
            instants,
            done_until,
            started,
            obstacle: None,
        }
    }

    pub fn done_until(&self) -> FleetTime {
        self.done_until
    }

    pub fn next(&self) -> Option<FleetTime> {
        self.next
    }

    pub fn step(&mut self, now: FleetTime) -> Step {
        if self.done_until > now + CORRECTION {
            self.started = self.started.min(now);
            self.pass(now);
        }
        let Some(due) = self.next else { return Step::Wait(FleetTime::NEVER) };
        if due <= now + LEAST_LEAD {
            return Step::Missed(self.miss(due, now + LEAST_LEAD));
        }
        let rejoined = (self.started + REJOINING).min(due - LEAD_WHILE_REJOINING);
        // One instant at a time, or a firing that fails at once would use up all within the lead.
        let arming = (due - LEAD).max(rejoined).max(self.done_until);
        if now < arming { Step::Wait(arming) } else { Step::Arm(due) }
    }

    pub fn armed(&mut self, due: FleetTime) {
        self.pass(due);
    }

    /// It is tried again for as long as it could still start on time.
    pub fn blocked(&mut self, obstacle: String) {
        self.obstacle = Some(obstacle);
    }

    fn miss(&mut self, due: FleetTime, limit: FleetTime) -> Entry {
        let back = self.started + LEAST_LEAD;
        let (reason, limit) = match self.obstacle.take() {
            Some(obstacle) => (obstacle, due),
            None if due <= back => (WAS_DOWN.into(), limit.min(back)),
            None => (WAS_ABSENT.into(), limit),
        };
        let (last_due_ns, firings) = self.instants.run_until(due, limit);
        self.pass(last_due_ns);
        Entry { last_due_ns, firings, ..Entry::new(due, Outcome::Missed, Some(reason)) }
    }

    fn pass(&mut self, instant: FleetTime) {
        (self.done_until, self.obstacle) = (instant, None);
        self.next = self.instants.next_after(instant);
    }
}

#[cfg(test)]
mod tests {
    use super::super::cadence::Cadence;
    use super::*;

    const SECOND: i64 = 1_000_000_000;
    const DAY: i64 = 86_400;

    fn at(seconds: i64) -> FleetTime {
        FleetTime(seconds * SECOND)
    }

    fn every(seconds: u64, done_until: i64, started: i64) -> Timer {
        let instants = Cadence::Every(Duration::from_secs(seconds)).instants().unwrap();
        Timer::new(instants, at(done_until), at(started))
    }

    /// Steps through each second, arming whatever is offered.
    fn run(timer: &mut Timer, seconds: std::ops::Range<i64>) -> Vec<String> {
        let mut events = Vec::new();
        for now in seconds {
            loop {
                events.push(match timer.step(at(now)) {
                    Step::Wait(_) => break,
                    Step::Arm(due) => {
                        timer.armed(due);
                        format!("{} armed at {now}", due.0 / SECOND)
                    }
                    Step::Missed(Entry { due_ns, firings, reason, .. }) => {
                        format!("{firings} from {}: {}", due_ns.0 / SECOND, reason.unwrap())
                    }
                });
            }
        }
        events
    }

    #[test]
    fn a_firing_is_armed_ahead_and_one_at_a_time() {
        assert_eq!(run(&mut every(60, 7, 0), 7..121), ["60 armed at 48", "120 armed at 108"]);
        assert_eq!(run(&mut every(2, 101, 0), 101..104), ["102 armed at 101", "104 armed at 102"]);
    }

    #[test]
    fn a_restart_counts_what_was_missed_and_lets_the_agents_rejoin() {
        let events = run(&mut every(60, 60, 350), 350..361);
        assert_eq!(events, [format!("4 from 120: {WAS_DOWN}"), "360 armed at 359".into()]);
    }

    #[test]
    fn a_restart_between_arming_and_the_instant_does_not_arm_again() {
        assert_eq!(run(&mut every(60, 60, 50), 50..110), ["120 armed at 108"]);
    }

    #[test]
    fn an_obstacle_is_waited_out_until_the_instant_and_no_longer() {
        let mut timer = every(60, 0, 0);
        for now in [48, 59] {
            assert_eq!(timer.step(at(now)), Step::Arm(at(60)));
            timer.blocked("busy".into());
        }
        assert_eq!(run(&mut timer, 60..109), ["1 from 60: busy", "120 armed at 108"]);
    }

    #[test]
    fn a_clock_set_forward_misses_rather_than_catches_up() {
        let events = run(&mut every(60, 60, 0), 3650 * DAY..3650 * DAY + 2);
        assert_eq!(events, [format!("{} from 120: {WAS_ABSENT}", 3650 * 1440 - 1)]);
    }

    #[test]
    fn a_clock_set_back_repeats_nothing_unless_it_was_far_out() {
        assert_eq!(run(&mut every(60, 3600, 0), 60..3650), ["3660 armed at 3648"]);
        assert_eq!(run(&mut every(60, 365 * DAY, 365 * DAY), 61..120), ["120 armed at 108"]);
    }

    #[test]
    fn a_restart_in_a_repeated_hour_does_not_fire_it_again() {
        let (expression, time_zone) = ("30 2 * * *".into(), "Europe/Berlin".into());
        let instants = Cadence::Cron { expression, time_zone }.instants().unwrap();
        let fired = "2027-10-31T02:30:00+02:00".parse::<jiff::Timestamp>().unwrap().as_second();
        let mut timer = Timer::new(instants.clone(), at(fired), at(fired + 2400));
        assert_eq!(run(&mut timer, fired + 2400..fired + 7200), [""; 0]);
        assert_eq!(timer.next(), Some(at(fired + DAY + 3600)));

        let back = fired + 10 * DAY;
        let events = run(&mut Timer::new(instants, at(fired), at(back)), back..back + 1);
        assert_eq!(events, [format!("9 from {}: {WAS_DOWN}", fired + DAY + 3600)]);
    }
}
