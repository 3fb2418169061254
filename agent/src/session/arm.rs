//! Arming: everything that can fail is done here, before the start is fixed.

use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use anyhow::{Context, Result, bail};
use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::clock::{boot_id, node_now};
use fleetprof_shared::collection::{Collector, absences};
use fleetprof_shared::messages::{Armed, Assignment, CommandState};
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::plan::{Attach, Target};
use fleetprof_shared::threads::lock;
use tokio::sync::mpsc::UnboundedSender;

use super::counted::CountedTime;
use super::cpu_budget::CpuBudget;
use super::data_budget::DataBudget;
use super::drain::{Drain, Instruments};
use super::gearbox::Gearbox;
use super::launcher::Launcher;
use super::pipeline::Pipeline;
use super::ranks::Doorman;
use super::readings::Readings;
use super::rounds::queue;
use super::{Session, Settings, Tenure, command, watch};
use crate::activity::Activity;
use crate::collect::{Binaries, Measures, Reach};
use crate::machine::{online_cpus, present_cpus, process_cpu};
use crate::markers::{Invitation, Taps};
use crate::perf::{Rings, Sources, Subject, explain};
use crate::proc::START_TIME_SLACK;
use crate::spool::{Begun, Spool};
use crate::stacks::{Children, Origin, Scope};
use crate::target::{Finder, Findings, HeldCommand, finder};

enum Prepared {
    /// One for each run.
    Held(Vec<HeldCommand>),
    Sought(Box<dyn Finder>),
    Awaited(Doorman),
}

impl Session {
    /// `before` is the note of an earlier agent to carry on from.
    pub(super) fn arm(
        id: RecordingId,
        assignment: &Assignment,
        settings: &Settings,
        spool: Spool,
        nudges: UnboundedSender<RecordingId>,
        before: Option<Begun>,
    ) -> Result<Arc<Self>> {
        let (collection, sampling) = (&assignment.collection, assignment.sampling);
        let reach = match assignment.target {
            Target::Attach(Attach::SystemWide) => Reach::Machine,
            Target::Attach(Attach::Cgroup(_) | Attach::Container(_) | Attach::Pod(_)) => {
                Reach::Cgroup
            }
            _ => Reach::Threads,
        };
        let library_folder = match &settings.tenure {
            Tenure::Posted(folder) => Some(folder.as_path()),
            _ => None,
        };
        let is_invited = assignment.target.has_command() && !sampling.no_markers;
        let invited = is_invited.then(|| Invitation::new(library_folder));
        let (invitation, refusal) = match invited.transpose() {
            Ok(invitation) => (invitation, None),
            Err(error) => (None, Some(format!("calls to ITT are ignored: {error:#}"))),
        };
        let (mut target, mut measures) =
            prepare(&id, assignment, settings, &spool, reach, invitation.as_ref())?;
        measures.warnings.extend(refusal);
        let mut armed = Armed {
            boot_id: boot_id(),
            kernel_visible: measures.sees_kernel,
            frequency_hz: measures
                .cpu_clock()
                .and_then(|at| measures.events[at].frequency_hz)
                .unwrap_or(0),
            warnings: [absences(&measures.events), std::mem::take(&mut measures.warnings)].concat(),
            events: measures.events.clone(),
            unmatched: None,
        };
        let cpus = if reach == Reach::Threads { online_cpus() } else { present_cpus() }?;
        let rings = Rings::open(measures.demand, &cpus, settings.siblings, &mut armed.warnings)?;
        let (groups, backing) =
            (std::mem::take(&mut measures.groups), std::mem::take(&mut measures.backing));
        let sources = Sources::new(groups, backing, &rings, !sampling.no_follow_children);
        let mut sources = sources.map_err(|error| explain(&error))?;
        if reach == Reach::Threads {
            sources.add_node_wide(&cpus).map_err(|error| explain(&error))?;
        }
        let children = match (sampling.no_follow_children, sources.reaches_children) {
            (false, _) => Children::Followed,
            (true, false) => Children::Unseen,
            (true, true) => Children::Ignored,
        };
        if children == Children::Ignored && sources.has_counters() {
            armed.warnings.push(
                "counts include child processes, since Linux before 5.13 cannot leave them out"
                    .into(),
            );
        }
        let sources = Arc::new(Mutex::new(sources));

        let mut findings = Findings::default();
        let origin = target.open_events(&sources, reach, &mut findings, &mut armed)?;
        lock(&sources).backing.trials.clear();
        let launched = if let Origin::Launched(pid) = origin { Some(pid) } else { None };
        let armed = note_arming(armed, launched, before.as_ref(), &spool)?;
        let budget = DataBudget::new(assignment.limits, assignment.so_far.bytes + spool.bytes());
        let incarnation =
            settings.incarnation.max(assignment.next_incarnation).max(spool.next_incarnation());
        let keep_last = assignment.keep_last;
        let session = Arc::new(Self { keep_last, ..Self::new(id, armed, spool, nudges)? });
        session.state().progress.unmatched = session.armed.unmatched.clone();
        session.state().launched = launched;
        before.iter().for_each(|before| session.take_over(before, assignment));
        let to_wake = Arc::downgrade(&session);
        let wake = move || drop(to_wake.upgrade().inspect(|session| session.wake_drain()));
        let taps = (!sampling.no_markers).then(|| Taps::new(invitation, &findings.found, wake));
        session.take_findings(findings);

        let (rounds_in, rounds_out) = queue()?;
        let (go, wait_for_go) = mpsc::channel();
        let counts_idle = matches!(&target, Prepared::Sought(finder) if finder.counts_idle_time());
        let counts_time = children != Children::Ignored && !counts_idle;
        let instruments = Instruments {
            counted: measures.cpu_clock().filter(|_| counts_time).map(CountedTime::of),
            readings: Readings::new(&measures, collection.interval),
            gearbox: measures
                .demand
                .has_wait_stacks
                .then(|| Gearbox::new(sampling.frequency_hz, node_now())),
            taps: taps.transpose()?,
            cpu_budget: CpuBudget::new(
                [settings.cpu_budget, assignment.limits.cpu_budget],
                cpus.len(),
                node_now(),
                process_cpu(),
            ),
        };
        let is_job = assignment.target.is_job();
        let drain = Drain::new(
            session.clone(),
            rings,
            sources.clone(),
            instruments,
            rounds_in,
            go,
            is_job,
        )?;
        let events = measures.events.iter().map(|event| event.name.clone()).collect();
        let is_made_of_ranks = assignment.target.is_made_of_ranks();
        let scope = Scope { events, stacks: sampling.stacks, origin, children, is_made_of_ranks };
        let (waits, has_switches) = (measures.waits, measures.demand.has_switches);
        let concurrency = collection.has(Collector::Concurrency);
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        let (for_target, for_pipeline) = (session.clone(), session.clone());
        named("target").spawn(move || match target {
            Prepared::Held(held) => command::supervise(&for_target, held, &wait_for_go),
            Prepared::Sought(finder) => {
                watch::keep_looking(&for_target, finder, &sources, &wait_for_go, before)
            }
            Prepared::Awaited(doorman) => doorman.run(&for_target, &sources, &wait_for_go),
        })?;
        named("pipeline").spawn(move || {
            let activity =
                has_switches.then(|| Activity::new(waits, sampling.stack_bytes, concurrency));
            Pipeline::new(for_pipeline, incarnation, budget, scope, activity).run(rounds_out);
        })?;
        named("drain").spawn(move || drain.run())?;
        Ok(session)
    }
}

/// Returns what the coordinator is to be told, which a restart does not change.
fn note_arming(
    armed: Armed,
    launched: Option<Pid>,
    before: Option<&Begun>,
    spool: &Spool,
) -> Result<Armed> {
    if let Some(before) = before {
        return before.check_events(&armed).map(|()| before.armed.clone());
    }
    let armed_at = node_now() + START_TIME_SLACK;
    let begun = Begun { armed, command: CommandState::Running, launched, armed_at };
    spool.stage_begun(&begun).map(|()| begun.armed)
}

fn prepare(
    id: &RecordingId,
    assignment: &Assignment,
    settings: &Settings,
    spool: &Spool,
    reach: Reach,
    invitation: Option<&Invitation>,
) -> Result<(Prepared, Measures)> {
    let Assignment { collection, sampling, .. } = assignment;
    match &assignment.target {
        Target::Launch { command, folder } => {
            let launcher =
                Launcher::new(id, assignment, settings, command, folder.as_ref(), invitation);
            // A command that cannot be run matters more than any event.
            let mut held = vec![launcher.hold(spool, 0)?];
            let (command, user) = (&launcher.command, settings.launch_as.as_ref());
            let binaries = Binaries::OfCommand { command, folder: &launcher.folder, user };
            let measures = Measures::plan(collection, *sampling, reach, &binaries)?;
            for run in 1..measures.runs {
                held.push(launcher.hold(spool, run)?);
            }
            Ok((Prepared::Held(held), measures))
        }
        Target::Job { .. } => {
            let Tenure::Job(door) = &settings.tenure else {
                bail!("only an agent that `fleetprof exec` has started can take part in a job");
            };
            let binaries = Binaries::OfCommand {
                command: &door.first_command,
                folder: ".".as_ref(),
                user: None,
            };
            let measures = Measures::plan(collection, *sampling, reach, &binaries)?;
            let variables = invitation.map(Invitation::variables);
            let doorman = Doorman::new(door.clone(), variables, !sampling.no_follow_children);
            Ok((Prepared::Awaited(doorman), measures))
        }
        Target::Attach(target) => {
            let finder = finder(target, !sampling.no_follow_children)?;
            let running = if collection.calls.is_empty() { Vec::new() } else { finder.running() };
            let measures =
                Measures::plan(collection, *sampling, reach, &Binaries::OfProcesses(running))?;
            Ok((Prepared::Sought(finder), measures))
        }
    }
}

impl Prepared {
    fn open_events(
        &mut self,
        sources: &Mutex<Sources>,
        reach: Reach,
        findings: &mut Findings,
        armed: &mut Armed,
    ) -> Result<Origin> {
        match self {
            Self::Held(runs) => {
                for (held, run) in runs.iter().zip(0..) {
                    let opened = lock(sources).add(Subject::Command(Tid(held.pid().0), run), None);
                    opened
                        .map_err(|error| explain(&error))
                        .context("cannot open perf events on the command")?;
                }
                Ok(Origin::Launched(runs[0].pid()))
            }
            Self::Awaited(_) => Ok(Origin::Job),
            Self::Sought(finder) => {
                finder.look(sources, findings)?;
                findings.warnings.dedup();
                armed.warnings.append(&mut findings.warnings);
                armed.unmatched = (!findings.has_matched).then(|| finder.absence());
                Ok(match reach {
                    Reach::Threads => Origin::Threads,
                    _ => Origin::Cpus { container: finder.container() },
                })
            }
        }
    }
}
