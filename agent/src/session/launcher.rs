//! A recording's command, with its folder and environment on this node.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetprof_shared::messages::Assignment;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::plan::OsText;

use super::{Settings, Tenure};
use crate::markers::Invitation;
use crate::spool::Spool;
use crate::target::{HeldCommand, Launch, LaunchUser};

pub struct Launcher<'a> {
    pub command: Vec<OsString>,
    pub folder: PathBuf,
    variables: Vec<(OsString, OsString)>,
    /// Nobody would greet a later run, which is only counted.
    for_first_run: Vec<(OsString, OsString)>,
    numbers_runs: bool,
    settings: &'a Settings,
}

impl<'a> Launcher<'a> {
    pub fn new(
        id: &RecordingId,
        assignment: &Assignment,
        settings: &'a Settings,
        command: &[OsText],
        folder: Option<&OsText>,
        invitation: Option<&Invitation>,
    ) -> Self {
        let folder = folder.map(Path::new).filter(|folder| folder.is_dir());
        let of_user = settings.launch_as.as_ref().map(|user| user.folder(folder));
        let folder = of_user.as_deref().or(folder);
        let mut variables = vec![
            ("FLEETPROF_NODE".into(), settings.node.as_str().into()),
            ("FLEETPROF_NODE_INDEX".into(), assignment.node_index.to_string().into()),
            ("FLEETPROF_RECORDING".into(), id.as_str().into()),
        ];
        variables.extend(folder.map(|folder| ("PWD".into(), folder.into())));
        let parent = assignment.sampling.no_follow_children.then(|| std::process::id() as i32);
        let invited = invitation.into_iter().flat_map(|it| it.variables().for_children_of(parent));
        Self {
            command: command.iter().map(|argument| argument.0.clone()).collect(),
            folder: folder
                .map_or_else(|| std::env::current_dir().unwrap_or(".".into()), PathBuf::from),
            variables,
            for_first_run: invited.collect(),
            numbers_runs: assignment.collection.multiple_runs,
            settings,
        }
    }

    pub fn hold(&self, spool: &Spool, run: u32) -> Result<HeldCommand> {
        let mut ours = self.variables.clone();
        ours.extend(self.for_first_run.iter().filter(|_| run == 0).cloned());
        ours.extend(self.numbers_runs.then(|| ("FLEETPROF_RUN".into(), run.to_string().into())));
        // A standing agent's ticket is no business of the commands that it runs.
        let is_standing = matches!(self.settings.tenure, Tenure::Standing);
        let is_private = |name: &OsString| is_standing && name == "FLEETPROF_TICKET";
        let is_ours = |name: &OsString| ours.iter().any(|(ours, _)| ours == name);
        let user = self.settings.launch_as.clone();
        let mut inherited =
            user.as_ref().map_or_else(|| std::env::vars_os().collect(), LaunchUser::environment);
        inherited.retain(|(name, _)| !is_private(name) && !is_ours(name));
        Launch {
            command: self.command.clone(),
            folder: self.folder.clone(),
            environment: [inherited, ours].concat(),
            streams: (!self.settings.share_terminal)
                .then(|| spool.command_streams())
                .transpose()?,
            file_limit: self.settings.file_limit,
            user,
        }
        .fork()
    }
}
