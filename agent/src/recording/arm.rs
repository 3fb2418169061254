//! Arming: everything that can fail is done here, before the start is fixed.

use std::sync::{Arc, Mutex, mpsc};
use std::{mem, thread};

use anyhow::{Context, Result, bail, ensure};
use fleetprof_core::batch::Tid;
use fleetprof_core::clock::{boot_id, node_now};
use fleetprof_core::collection::{Collection, Collector, absence_messages};
use fleetprof_core::plan::{Attach, StackMode, Target};
use fleetprof_core::sync::lock;
use fleetprof_shared::protocol::messages::{Armed, Assignment, CommandState};
use fleetprof_stacks::{ChildPolicy, START_TIME_SLACK, StackScope, TargetOrigin};

use super::launcher::Launcher;
use super::node_recording::NodeRecording;
use super::settings::{AgentMode, AgentSettings};
use super::supervisor::{RankAdmitter, Supervisor};
use crate::collect::markers::{IttHandshake, IttReaders};
use crate::collect::metrics::Metrics;
use crate::collect::polled_waits::PolledWaits;
use crate::collect::switches::ContextSwitchHandler;
use crate::collect::{EventPlan, EventScope};
use crate::host::machine::{online_cpus, present_cpus, process_cpu};
use crate::perf::{OpenEvents, Rings, SampleWeigher, explain_open_error};
use crate::pipeline::{
    Collectors, CpuAccounting, CpuBudget, DataBudget, PipelineHandle, RingReader, UnwinderThread,
};
use crate::spool::{Spool, StartNote};
use crate::target::{
    HeldCommand, ProcessTree, ScanReport, TargetBinaries, TargetFinder, finder_for,
};

enum PreparedTarget {
    /// One forked and held command for each run.
    Launch(Vec<HeldCommand>),
    Attach(Box<dyn TargetFinder>),
    Job(RankAdmitter),
}

/// Opens the events and starts the threads. `resumed` is the note of an earlier agent, if any.
pub fn arm(
    assignment: &Assignment,
    settings: &AgentSettings,
    spool: Spool,
    pipeline: Arc<PipelineHandle>,
    resumed: Option<StartNote>,
) -> Result<Arc<NodeRecording>> {
    let &Assignment { sampling, limits, keep_last, .. } = assignment;
    let event_scope = match assignment.target {
        Target::Attach(Attach::SystemWide) => EventScope::Machine,
        Target::Attach(Attach::Cgroup(_) | Attach::Container(_) | Attach::Pod(_)) => {
            EventScope::Cgroup
        }
        Target::Attach(
            Attach::Pids(_) | Attach::Processes(_) | Attach::SlurmJob(_) | Attach::Recording(_),
        )
        | Target::Launch { .. }
        | Target::Job { .. } => EventScope::Threads,
    };
    let folder =
        if let AgentMode::Remote(folder) = &settings.mode { Some(&**folder) } else { None };
    let is_itt_wanted = assignment.target.has_command() && !sampling.no_markers;
    let handshake = is_itt_wanted.then(|| IttHandshake::new(folder)).transpose();
    let itt_error = handshake.as_ref().err().map(|error| format!("{error:#}"));
    let handshake = handshake.unwrap_or_default();
    let (mut target, mut plan) =
        prepare(&pipeline, assignment, settings, &spool, event_scope, handshake.as_ref())?;
    plan.warnings.extend(itt_error.map(|error| format!("calls to ITT are ignored: {error}")));
    let clock = plan.cpu_clock_index();
    let mut armed = Armed {
        boot_id: boot_id(),
        kernel_visible: plan.sees_kernel,
        frequency_hz: clock.and_then(|index| plan.events[index].frequency_hz).unwrap_or(0),
        warnings: [absence_messages(&plan.events), mem::take(&mut plan.warnings)].concat(),
        events: plan.events.clone(),
        unmatched: None,
    };

    let cpus = if event_scope == EventScope::Threads { online_cpus() } else { present_cpus() }?;
    let mut rings = Rings::open(plan.demand, &cpus, settings.siblings, &mut armed.warnings)?;
    let (groups, resources) = (mem::take(&mut plan.groups), mem::take(&mut plan.resources));
    let events = OpenEvents::new(groups, resources, &rings, !sampling.no_follow_children);
    let mut events = events.map_err(explain_open_error)?;
    if event_scope == EventScope::Threads {
        rings.weigher = Some(SampleWeigher::new(plan.clocks));
        events.add_node_wide(&cpus).map_err(explain_open_error)?;
    }
    let children = match (sampling.no_follow_children, events.reaches_children) {
        (false, _) => ChildPolicy::Followed,
        (true, false) => ChildPolicy::Unseen,
        (true, true) => ChildPolicy::Ignored,
    };
    if children == ChildPolicy::Ignored && events.has_counters() {
        armed.warnings.push(
            "counts include child processes, since Linux before 5.13 cannot leave them out".into(),
        );
    }
    let (events, mut scan) = (Arc::new(Mutex::new(events)), ScanReport::default());
    let origin = target.open_events(&events, event_scope, &mut scan, &mut armed)?;
    lock(&events).resources.trial_events.clear();

    let launched = if let TargetOrigin::Launched(pid) = origin { Some(pid) } else { None };
    let armed_at = node_now() + START_TIME_SLACK;
    let new_note = StartNote { armed, command: CommandState::Running, launched, armed_at };
    // A restart does not change what the coordinator was told.
    let note = match &resumed {
        Some(note) => check_same_events(&note.armed, &new_note.armed).map(|()| note.clone()),
        None => spool.stage_note(&new_note).map(|()| new_note),
    }?;
    let budget = DataBudget::new(limits, assignment.received.bytes + spool.bytes());
    let incarnation =
        settings.incarnation.max(assignment.next_incarnation).max(spool.next_incarnation());
    let mut recording = NodeRecording::new(note.armed, spool, pipeline.clone());
    recording.retains_batches = keep_last.is_some();
    let recording = Arc::new(recording);
    recording.target().no_match_reason = recording.armed.unmatched.clone();
    recording.target().launched = note.launched;
    if resumed.is_some() {
        let command = note.launched.map_or(CommandState::Attached, |_| CommandState::Running);
        recording.target().command = command;
    }

    let to_wake = pipeline.clone();
    let itt = (!sampling.no_markers)
        .then(|| IttReaders::new(handshake, &scan.found, move || to_wake.wake()))
        .transpose()?;
    let (announce_start, started) = mpsc::channel();
    let supervisor = Supervisor { recording: recording.clone(), events: events.clone(), started };
    supervisor.report_scan(scan);
    let scope = StackScope {
        events: plan.events.iter().map(|event| event.name.clone()).collect(),
        clock: clock.and_then(|index| Some((index as u32, plan.events[index].period?))),
        stacks: if assignment.collection.takes_samples() {
            sampling.stacks
        } else {
            StackMode::None
        },
        origin,
        children,
        is_made_of_ranks: assignment.target.has_ranks(),
        can_be_absent: matches!(target, PreparedTarget::Attach(_))
            && event_scope != EventScope::Machine,
    };
    let counts_idle =
        matches!(&target, PreparedTarget::Attach(finder) if finder.counts_idle_time());
    let accounting = CpuAccounting::new(&pipeline, &events, &scope, counts_idle)?;
    if matches!(settings.mode, AgentMode::Embedded) {
        // Under autogroup scheduling, a session of its own gives the agent its own CPU share. The
        // command is forked already, so it stays in the terminal's. Only a group leader can fail.
        let _ = rustix::process::setsid();
    }
    let asked = [settings.cpu_budget, limits.cpu_budget];
    let cpu_budget = CpuBudget::new(asked, cpus.len(), node_now(), process_cpu());
    let (reader, rounds) =
        RingReader::new(pipeline, assignment, &plan, (rings, events), itt, accounting, cpu_budget)?;

    let named = |name: &str| thread::Builder::new().name(name.to_owned());
    if sampling.no_follow_children {
        recording.pipeline.node_files.search_for_processes(&recording.pipeline.id);
    }
    named("supervisor").spawn(move || {
        let command = match target {
            PreparedTarget::Launch(runs) => supervisor.run_command(runs),
            PreparedTarget::Attach(finder) => supervisor.keep_scanning(finder, resumed),
            PreparedTarget::Job(admitter) => admitter.run(&supervisor),
        };
        supervisor.recording.pipeline.node_files.end_search();
        supervisor.recording.conclude(command)
    })?;
    let start_collectors = collectors_of(&plan, &assignment.collection, cpus.len());
    let owner = recording.clone();
    named("unwinder").spawn(move || {
        let (handle, spool, collectors) =
            (owner.pipeline.clone(), owner.spool.clone(), start_collectors());
        let mut unwinder =
            UnwinderThread::new(handle, spool, incarnation, scope, collectors, budget, keep_last);
        unwinder.run(rounds);
        owner.pipeline.node_files.search_for_processes(&owner.pipeline.id);
        note_survivors(&owner, &unwinder);
    })?;
    named("ring-reader").spawn(move || reader.run(announce_start))?;
    Ok(recording)
}

/// The collectors hold stacks that cannot move between threads, so the unwinder must start them.
fn collectors_of(
    plan: &EventPlan,
    collection: &Collection,
    cpus: usize,
) -> impl FnOnce() -> Collectors + use<> {
    let (waits, polled_waits, has_switches) =
        (plan.waits, plan.polled_waits, plan.demand.has_switches);
    let concurrency = collection.has(Collector::Concurrency);
    let has_metrics = collection.has(Collector::Hotspots) || collection.has(Collector::Waits);
    move || Collectors {
        switches: has_switches.then(|| ContextSwitchHandler::new(waits, concurrency)),
        polled_waits: polled_waits.map(|plan| PolledWaits::start(plan, cpus)),
        metrics: has_metrics.then(Metrics::start),
    }
}

/// Runs before the recording counts as all sealed, since its agent may be ended after that.
fn note_survivors(recording: &NodeRecording, unwinder: &UnwinderThread) {
    let Some(launched) = recording.target().launched else { return };
    // The command may be yet to exec, or be a setuid program that the kernel stopped following.
    let command = (!recording.target().command.is_over()).then(|| (launched, node_now()));
    let survivors = ProcessTree::new(unwinder.alive().chain(command));
    recording.target().survivors = Some(survivors);
    recording.kill_survivors_if_asked();
}

fn prepare(
    pipeline: &PipelineHandle,
    assignment: &Assignment,
    settings: &AgentSettings,
    spool: &Spool,
    event_scope: EventScope,
    handshake: Option<&IttHandshake>,
) -> Result<(PreparedTarget, EventPlan)> {
    let Assignment { collection, sampling, .. } = assignment;
    let plan_for = |binaries| EventPlan::build(collection, *sampling, event_scope, &binaries);
    let has_stacks = collection.takes_samples();
    match &assignment.target {
        Target::Launch { command, folder } => {
            let (id, folder) = (&pipeline.id, folder.as_ref());
            let mut launcher = Launcher::new(id, assignment, settings, command, folder, handshake);
            if has_stacks {
                launcher.add_node_options(&pipeline.node_files);
            }
            // A command that cannot be run matters more than any event, so it is forked first.
            let mut runs = vec![launcher.hold(spool, 0)?];
            let (command, user) = (&launcher.command, settings.launch_as.as_ref());
            let plan =
                plan_for(TargetBinaries::OfCommand { command, folder: &launcher.folder, user })?;
            for run in 1..plan.runs {
                runs.push(launcher.hold(spool, run)?);
            }
            Ok((PreparedTarget::Launch(runs), plan))
        }
        Target::Job { .. } => {
            let AgentMode::Job(socket) = &settings.mode else {
                bail!("only an agent that `fleetprof exec` has started can take part in a job");
            };
            let (command, folder) = (&socket.first_command, ".".as_ref());
            let plan = plan_for(TargetBinaries::OfCommand { command, folder, user: None })?;
            let itt = handshake.map(IttHandshake::environment);
            let (socket, follows_children) = (socket.clone(), !sampling.no_follow_children);
            let admitter = RankAdmitter { socket, itt, follows_children, has_stacks };
            Ok((PreparedTarget::Job(admitter), plan))
        }
        Target::Attach(target) => {
            let finder = finder_for(target, !sampling.no_follow_children)?;
            let pids = if collection.calls.is_empty() { Vec::new() } else { finder.running_pids() };
            Ok((PreparedTarget::Attach(finder), plan_for(TargetBinaries::OfProcesses(pids))?))
        }
    }
}

impl PreparedTarget {
    fn open_events(
        &mut self,
        events: &Mutex<OpenEvents>,
        event_scope: EventScope,
        scan: &mut ScanReport,
        armed: &mut Armed,
    ) -> Result<TargetOrigin> {
        match self {
            Self::Launch(runs) => {
                for (held, run) in runs.iter().zip(0..) {
                    let opened = lock(events).add_command(Tid(held.pid.0), run, None);
                    let opened = opened.map_err(explain_open_error);
                    opened.context("cannot open perf events on the command")?;
                }
                Ok(TargetOrigin::Launched(runs[0].pid))
            }
            Self::Job(_) => Ok(TargetOrigin::Job),
            Self::Attach(finder) => {
                finder.scan(events, scan)?;
                scan.warnings.dedup();
                armed.warnings.append(&mut scan.warnings);
                armed.unmatched = (!scan.has_matched).then(|| finder.explain_no_match());
                Ok(match event_scope {
                    EventScope::Threads => TargetOrigin::Threads,
                    _ => TargetOrigin::Cpus { container: finder.container() },
                })
            }
        }
    }
}

/// Counter readings refer to events by index, so a resumed recording needs the same events.
fn check_same_events(before: &Armed, now: &Armed) -> Result<()> {
    let [before, now] = [before, now]
        .map(|armed| armed.events.iter().map(|event| (&event.name, event.method, &event.module)));
    ensure!(before.eq(now), "its events are no longer the same");
    Ok(())
}
