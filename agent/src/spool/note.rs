//! The note that a recording has begun here.

use std::fs;
use std::io::Write;

use anyhow::{Context, Result};
use fleetprof_shared::batch::Pid;
use fleetprof_shared::files::read_if_present;
use fleetprof_shared::messages::{Armed, CommandState};
use fleetprof_shared::time::NodeTime;
use serde::{Deserialize, Serialize};

use super::{Spool, create_private_file};

const BEGUN: &str = "begun.json";
const STAGED: &str = "begun.staged";

/// Written before the command is let go, so that a restarted agent never runs it again.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Begun {
    pub armed: Armed,
    pub command: CommandState,
    #[serde(default)]
    pub launched: Option<Pid>,
    /// A process that is younger than this is not the target, whatever its pid.
    #[serde(default)]
    pub armed_at: NodeTime,
}

impl Spool {
    /// Writes the note, for [`Self::commit_begun`] to put in place.
    pub(crate) fn stage_begun(&self, begun: &Begun) -> Result<()> {
        let note = serde_json::to_vec(begun)?;
        let staged = create_private_file(&self.folder.join(STAGED))
            .and_then(|mut file| file.write_all(&note));
        staged.with_context(|| format!("{}; free some space there", self.cannot_write()))
    }

    /// Needs no free space, and hardly any time.
    pub(crate) fn commit_begun(&self) -> Result<()> {
        Ok(fs::rename(self.folder.join(STAGED), self.folder.join(BEGUN))?)
    }

    /// `None` if the command never began.
    pub(crate) fn load_begun(&self) -> Result<Option<Begun>> {
        // After a power cut the note may be empty, but it still shows that the command began.
        let damaged = || Begun { command: CommandState::Unknown, ..Begun::default() };
        let note = read_if_present(&self.folder.join(BEGUN))?;
        Ok(note.map(|bytes| serde_json::from_slice(&bytes).unwrap_or_else(|_| damaged())))
    }
}
