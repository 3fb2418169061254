//! Arming: everything that can fail is done here, before the start is fixed.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::{Arc, mpsc};
use std::thread;

use anyhow::Result;
use fleetprof_shared::clock::boot_id;
use fleetprof_shared::messages::{Armed, Assignment, CommandState};
use fleetprof_shared::names::{NodeName, RecordingId};
use fleetprof_shared::plan::Target;
use rustix::process::Rlimit;
use tokio::sync::mpsc::UnboundedSender;

use super::drain::{Drain, queue};
use super::pipeline::Pipeline;
use super::{Session, command};
use crate::collect::hotspots;
use crate::perf::Events;
use crate::spool::{Begun, Spool};
use crate::target::Launch;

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

impl Session {
    pub(super) fn arm(
        id: RecordingId,
        assignment: &Assignment,
        settings: &Settings,
        spool: Spool,
        nudges: UnboundedSender<RecordingId>,
    ) -> Result<Arc<Self>> {
        let Target::Launch { command, folder } = &assignment.target;
        let folder = folder.as_ref().map(Path::new).filter(|folder| folder.is_dir());
        let held = Launch {
            command: command.iter().map(|argument| argument.0.clone()).collect(),
            folder: folder.map_or_else(own_folder, PathBuf::from),
            environment: environment(&id, assignment, settings, folder),
            streams: (!settings.share_terminal).then(|| spool.command_streams()).transpose()?,
            file_limit: settings.file_limit,
        }
        .fork()?;

        let mut armed = Armed { boot_id: boot_id(), ..Armed::default() };
        let event = hotspots::event(assignment.sampling, &mut armed.warnings);
        let events = Events::open(held.pid(), &event, settings.siblings, &mut armed)?;
        spool.stage_begun(&Begun { armed: armed.clone(), command: CommandState::Running })?;
        let session = Arc::new(Self::new(id, armed, spool, nudges)?);

        let (rounds_in, rounds_out) = queue();
        let (go, wait_for_go) = mpsc::channel();
        let drain = Drain::new(session.clone(), events, rounds_in, go)?;
        let (pid, incarnation, name, weight) =
            (held.pid(), settings.incarnation, event.name, event.weight);
        let named = |name: &str| thread::Builder::new().name(name.to_owned());
        let (for_command, for_pipeline) = (session.clone(), session.clone());
        named("command").spawn(move || command::supervise(&for_command, held, &wait_for_go))?;
        named("pipeline").spawn(move || {
            Pipeline::new(for_pipeline, pid, incarnation, name, weight).run(rounds_out)
        })?;
        named("drain").spawn(move || drain.run())?;
        Ok(session)
    }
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
