//! Arming: everything that can fail is done here, before the start is fixed.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, mpsc};
use std::thread;

use anyhow::{Context, Result};
use fleetprof_shared::batch::Tid;
use fleetprof_shared::clock::boot_id;
use fleetprof_shared::messages::{Armed, Assignment, CommandState};
use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::plan::{Attach, OsText, Target};
use fleetprof_shared::threads::lock;
use rustix::process::Rlimit;
use tokio::sync::mpsc::UnboundedSender;

use super::drain::Drain;
use super::pipeline::Pipeline;
use super::rounds::queue;
use super::{Session, command, watch};
use crate::collect::hotspots;
use crate::machine::{online_cpus, present_cpus};
use crate::perf::{Rings, Sources, Subject};
use crate::spool::{Begun, Spool};
use crate::stacks::{Children, Origin, Scope};
use crate::target::{Finder, Findings, HeldCommand, Launch, finder};

/// What the agent's own options decide for every recording.
pub struct Settings {
    pub node: NodeName,
    pub incarnation: u32,
    pub allow_launch: bool,
    pub embedded: bool,
    pub share_terminal: bool,
    pub siblings: usize,
    pub file_limit: Rlimit,
}

enum Prepared {
    Held(HeldCommand),
    Sought(Box<dyn Finder>),
}

impl Session {
    pub(super) fn arm(
        id: RecordingId,
        assignment: &Assignment,
        settings: &Settings,
        spool: Spool,
        nudges: UnboundedSender<RecordingId>,
    ) -> Result<Arc<Self>> {
        let follow_children = !assignment.sampling.no_follow_children;
        let mut target = match &assignment.target {
            Target::Launch { command, folder } => {
                Prepared::Held(hold(&id, assignment, settings, &spool, command, folder.as_ref())?)
            }
            Target::Attach(target) => Prepared::Sought(finder(target, follow_children)?),
        };
        let is_on_threads = matches!(
            assignment.target,
            Target::Launch { .. } | Target::Attach(Attach::Pids(_) | Attach::Processes(_))
        );
        let cpus = if is_on_threads { online_cpus() } else { present_cpus() }?;

        let mut armed = Armed { boot_id: boot_id(), ..Armed::default() };
        let event = hotspots::event(assignment.sampling, &mut armed.warnings);
        let rings = Rings::open(&event, &cpus, settings.siblings, &mut armed.warnings)?;
        let sources = Sources::new(&event, &rings, follow_children)?;
        (armed.kernel_visible, armed.frequency_hz) = (sources.sees_kernel, event.frequency_hz);
        let children = match (follow_children, sources.reaches_children) {
            (true, _) => Children::Followed,
            (false, false) => Children::Unseen,
            (false, true) => Children::Ignored,
        };
        let sources = Arc::new(Mutex::new(sources));

        let mut findings = Findings::default();
        let origin = match &mut target {
            Prepared::Held(held) => {
                let opened = lock(&sources).add(Subject::Thread(Tid(held.pid().0)));
                opened.context("cannot open perf events on the command")?;
                Origin::Launched(held.pid())
            }
            Prepared::Sought(finder) => {
                finder.look(&sources, &mut findings)?;
                armed.warnings.append(&mut findings.warnings);
                armed.unmatched = (!findings.has_matched).then(|| finder.absence());
                if is_on_threads {
                    Origin::Threads
                } else {
                    Origin::Cpus { container: finder.container() }
                }
            }
        };
        spool.stage_begun(&Begun { armed: armed.clone(), command: CommandState::Running })?;
        let session = Arc::new(Self::new(id, armed, spool, nudges)?);
        session.state().progress.unmatched = session.armed.unmatched.clone();
        session.take_findings(findings);

        let (rounds_in, rounds_out) = queue()?;
        let (go, wait_for_go) = mpsc::channel();
        let counts_idle = matches!(&target, Prepared::Sought(finder) if finder.counts_idle_time());
        let counts_time = children != Children::Ignored && !counts_idle;
        let drain =
            Drain::new(session.clone(), rings, sources.clone(), counts_time, rounds_in, go)?;
        let scope = Scope {
            event: event.name,
            weight: event.weight,
            stacks: event.stacks,
            origin,
            children,
        };
        let incarnation = settings.incarnation;
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        let (for_target, for_pipeline) = (session.clone(), session.clone());
        named("target").spawn(move || match target {
            Prepared::Held(held) => {
                // Open events go on costing the command, which may run long after the end.
                drop(sources);
                command::supervise(&for_target, held, &wait_for_go);
            }
            Prepared::Sought(finder) => {
                watch::keep_looking(&for_target, finder, &sources, &wait_for_go)
            }
        })?;
        named("pipeline")
            .spawn(move || Pipeline::new(for_pipeline, incarnation, scope).run(rounds_out))?;
        named("drain").spawn(move || drain.run())?;
        Ok(session)
    }
}

fn hold(
    id: &RecordingId,
    assignment: &Assignment,
    settings: &Settings,
    spool: &Spool,
    command: &[OsText],
    folder: Option<&OsText>,
) -> Result<HeldCommand> {
    let folder = folder.map(Path::new).filter(|folder| folder.is_dir());
    Launch {
        command: command.iter().map(|argument| argument.0.clone()).collect(),
        folder: folder.map_or_else(own_folder, PathBuf::from),
        environment: environment(id, assignment, settings, folder),
        streams: (!settings.share_terminal).then(|| spool.command_streams()).transpose()?,
        file_limit: settings.file_limit,
    }
    .fork()
}

fn own_folder() -> PathBuf {
    std::env::current_dir().unwrap_or_else(|_| ".".into())
}

fn environment(
    id: &RecordingId,
    assignment: &Assignment,
    settings: &Settings,
    folder: Option<&Path>,
) -> Vec<(OsString, OsString)> {
    let mut ours: Vec<(OsString, OsString)> = vec![
        ("FLEETPROF_NODE".into(), settings.node.as_str().into()),
        ("FLEETPROF_NODE_INDEX".into(), assignment.node_index.to_string().into()),
        ("FLEETPROF_RECORDING".into(), id.as_str().into()),
    ];
    ours.extend(folder.map(|folder| ("PWD".into(), folder.into())));
    // A standing agent's ticket is no business of the commands that it runs.
    let is_private = |name: &OsString| !settings.embedded && name == "FLEETPROF_TICKET";
    let is_ours = |name: &OsString| ours.iter().any(|(ours, _)| ours == name);
    let inherited: Vec<_> =
        std::env::vars_os().filter(|(name, _)| !is_private(name) && !is_ours(name)).collect();
    [inherited, ours].concat()
}
