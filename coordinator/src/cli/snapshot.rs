//! `snapshot`.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;
use fleetprof_agent::StopSignals;

use super::args::TicketArg;
use super::locate::{Located, Place, locate};
use super::output::say;
use super::report::summarize;
use crate::local::result_folder::ClaimedFolder;
use crate::server::snapshots::ended;

#[derive(Args)]
pub struct SnapshotArgs {
    /// An ID or a result folder [default: your one recording that is running here]
    recording: Option<PathBuf>,
    /// A new or empty folder [default: a new fleetprof-NNN here]
    #[arg(short = 'o', long, value_name = "DIR")]
    result_dir: Option<PathBuf>,
    /// Print only warnings and errors
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    ticket: TicketArg,
}

pub async fn run(args: SnapshotArgs) -> Result<u8> {
    let mut signals = StopSignals::install()?;
    let mut folder = ClaimedFolder::claim(args.result_dir.as_deref())?;
    tokio::select! {
        outcome = save(&args, &folder.path) => outcome?,
        signal = signals.next() => {
            say("Nothing was saved, and the recording is not affected.");
            return Ok(128 + signal as u8);
        }
    }
    folder.set_kept(true);
    summarize(&folder.path, args.quiet, &[]).map(|()| 0)
}

async fn save(args: &SnapshotArgs, to: &Path) -> Result<()> {
    let Located { id, place } = locate(args.recording.as_deref(), &args.ticket).await?;
    let (Place::Standing(client) | Place::Embedded(client, _)) = place else {
        return Err(ended(&id).into());
    };
    let outcome = client.copy_snapshot(&id, to).await;
    client.close().await;
    outcome
}
