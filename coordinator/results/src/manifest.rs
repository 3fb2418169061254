//! `manifest.json`: what a result is, and whether its tables are ready.

use std::fmt;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

pub const FORMAT: u32 = 1;
pub const MANIFEST: &str = "manifest.json";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    Scheduled,
    Running,
    Paused,
    Finalizing,
    Finished,
    Failed,
    Cancelled,
}

impl State {
    pub fn is_over(self) -> bool {
        matches!(self, Self::Finished | Self::Failed | Self::Cancelled)
    }
}

impl fmt::Display for State {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Manifest {
    pub format: u32,
    pub recording: String,
    pub fleetprof_version: String,
    pub command_line: Vec<String>,
    pub plan: serde_json::Value,
    pub state: State,
    /// Why the recording failed.
    pub error: Option<String>,
    pub nodes: usize,
    pub created_ns: i64,
    pub start_ns: Option<i64>,
    pub end_ns: Option<i64>,
    /// What `record` exits with, once the commands have ended.
    pub exit_status: Option<u8>,
    /// False if a finished recording's tables are still to be made, by `fleetprof finalize`.
    #[serde(default = "yes")]
    pub finalized: bool,
    /// The length of a raw log that was cut short, and that `finalize` has made the best of.
    pub cut_at: Option<u64>,
    /// Those given to `finalize`. The plan has those given to `record`.
    #[serde(default)]
    pub search_dirs: Vec<String>,
    /// The schedule that made it.
    #[serde(default)]
    pub schedule: Option<String>,
    /// The `--keep-last` recording that it is a snapshot of.
    #[serde(default)]
    pub snapshot_of: Option<String>,
}

fn yes() -> bool {
    true
}

impl Manifest {
    /// A coordinator deletes such a log only once the commands have ended. One that was killed
    /// first has left it for good.
    pub fn raw_log_is_unwanted(&self) -> bool {
        self.plan["output"]["discard_raw"] == true
            && self.state == State::Finished
            && self.cut_at.is_none()
    }

    pub fn read(result: &Path) -> Result<Self> {
        #[derive(Deserialize)]
        struct Version {
            format: u32,
        }
        let path = result.join(MANIFEST);
        let bytes = std::fs::read(&path).with_context(|| {
            format!(
                "{} is not a result folder made by `fleetprof record`: cannot read its {MANIFEST}",
                result.display()
            )
        })?;
        let damaged = || format!("{} is not a fleetprof manifest, or is damaged", path.display());
        let Version { format } = serde_json::from_slice(&bytes).with_context(damaged)?;
        ensure!(
            format <= FORMAT,
            "{} is in format {format} and this fleetprof reads up to format {FORMAT}; upgrade it",
            result.display()
        );
        serde_json::from_slice(&bytes).with_context(damaged)
    }

    /// Readers see the old manifest or the new one, never a part.
    pub fn write(&self, result: &Path) -> Result<()> {
        let write = || -> Result<()> {
            let mut file = tempfile::NamedTempFile::new_in(result)?;
            file.write_all((serde_json::to_string_pretty(self)? + "\n").as_bytes())?;
            file.as_file().sync_data()?;
            file.persist(result.join(MANIFEST))?;
            Ok(())
        };
        write().with_context(|| format!("cannot write {}", result.join(MANIFEST).display()))
    }
}
