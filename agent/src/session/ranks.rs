//! The thread that lets a job's ranks in. It stands in for `command`.

use std::sync::atomic::Ordering;
use std::sync::mpsc::{Receiver, TryRecvError};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::clock::node_now;
use fleetprof_shared::messages::CommandState;
use fleetprof_shared::plan::OsText;
use fleetprof_shared::threads::lock;

use super::Session;
use crate::job::{Answer, Caller, Door};
use crate::machine::lacks_descriptors;
use crate::markers::Variables;
use crate::perf::{Marker, Record, Sources, Subject, explain};
use crate::proc::{lineage, living};
use crate::target::rank_of;

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// While ranks are held for the start.
const HURRIED_LOOK: Duration = Duration::from_millis(1);

pub struct Doorman {
    door: Arc<Door>,
    itt: Option<Variables>,
    follows_children: bool,
    /// With their start times. Some may have exited.
    ranks: Vec<(Pid, u64)>,
    has_had_callers: bool,
    last_refusal: Option<String>,
}

impl Doorman {
    pub fn new(door: Arc<Door>, itt: Option<Variables>, follows_children: bool) -> Self {
        Self {
            door,
            itt,
            follows_children,
            ranks: Vec::new(),
            has_had_callers: false,
            last_refusal: None,
        }
    }

    /// `go` has a message at the start, and is dropped when sampling ends.
    pub fn run(mut self, session: &Session, sources: &Mutex<Sources>, go: &Receiver<()>) {
        let (mut has_begun, mut held) = (false, Vec::new());
        session.state().warnings.extend(self.door.warning.clone());
        loop {
            match go.try_recv() {
                Ok(()) => {
                    (session.state().progress.command, has_begun) = (CommandState::Attached, true)
                }
                Err(TryRecvError::Empty) => {}
                Err(TryRecvError::Disconnected) => break,
            }
            held.extract_if(.., |_| has_begun).for_each(|rank| self.let_go(session, rank));
            for caller in self.door.callers(if has_begun { LOOK_EVERY } else { HURRIED_LOOK }) {
                self.has_had_callers = true;
                match self.admit(caller.pid, session, sources) {
                    Ok(()) => held.push(caller),
                    Err(cause) => {
                        self.refuse(session, caller, format!("a rank was left out: {cause}"))
                    }
                }
            }
            if has_begun && held.is_empty() && self.is_vacant(sources) {
                let mut state = session.state();
                (state.halted, state.vacated_at) = (true, Some(node_now()));
                session.wake_drain();
                break;
            }
        }
        // Those that are still held find the connection closed, and ask again.
        session.state().progress.command =
            if has_begun { CommandState::Detached } else { CommandState::NeverRan };
        session.nudge();
    }

    fn admit(
        &mut self,
        pid: Pid,
        session: &Session,
        sources: &Mutex<Sources>,
    ) -> Result<(), String> {
        let identity = |pid| Some((pid, living(pid)?.starttime));
        let (own, rank) = (identity(pid).ok_or("it has exited")?, rank_of(pid).flatten());
        // An `exec` inside a rank has inherited that rank's events.
        let mut line = lineage(pid).take(if self.follows_children { usize::MAX } else { 1 });
        let has_events = line.any(|pid| identity(pid).is_some_and(|it| self.ranks.contains(&it)));
        let each = lock(sources).descriptors_each();
        if !has_events && let Some((_, limit)) = lacks_descriptors(each) {
            return Err(format!(
                "each needs {each} open files in the agent, whose limit is {limit}; raise `ulimit -Hn`"
            ));
        }
        session.state().markers.push(Record::marker(node_now(), Marker::Arrived(pid, rank)));
        if !has_events {
            let opened =
                lock(sources).add(Subject::Command(Tid(pid.0), 0), rank.map(|it| it.number));
            opened.map_err(|error| format!("cannot open perf events: {}", explain(&error)))?;
        }
        self.ranks.push(own);
        Ok(())
    }

    /// One warning is enough for a host.
    fn refuse(&mut self, session: &Session, rank: Caller, cause: String) {
        let news =
            (self.last_refusal.replace(cause.clone()) != Some(cause.clone())).then_some(cause);
        session.state().warnings.extend(news.clone());
        rank.answer(&Answer::Refused(news));
    }

    fn let_go(&self, session: &Session, rank: Caller) {
        let parent = living(rank.pid).map(|stat| stat.ppid).filter(|_| !self.follows_children);
        let invited = self.itt.iter().flat_map(|itt| itt.for_children_of(parent));
        let all = invited.chain([("FLEETPROF_RECORDING".into(), session.id.as_str().into())]);
        rank.answer(&Answer::Go(all.map(|(name, value)| (OsText(name), OsText(value))).collect()));
    }

    /// What the ranks have left running keeps the agent here.
    fn is_vacant(&mut self, sources: &Mutex<Sources>) -> bool {
        let has_exited = |(pid, started): &mut (Pid, u64)| {
            living(*pid).is_none_or(|stat| stat.starttime != *started)
        };
        while self.ranks.pop_if(has_exited).is_some() {}
        if !self.ranks.is_empty() || !self.has_had_callers {
            return false;
        }
        let mut sources = lock(sources);
        sources.close_finished();
        !sources.follows_threads() && !self.door.awaits_more_steps.load(Ordering::Relaxed)
    }
}
