//! `fetch`.

use std::path::Path;

use anyhow::{Result, bail};
use fleetprof_agent::StopSignals;
use fleetprof_results::manifest::State;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::problem::Problem;

use super::args::FetchArgs;
use super::locate::{Located, Place, locate};
use super::output::say;
use super::progress::Progress;
use crate::api::Overview;
use crate::client::Client;
use crate::local::result_folder::ClaimedFolder;
use crate::server::{copy_result, require_finished};

pub async fn run(args: FetchArgs) -> Result<u8> {
    let mut signals = StopSignals::install()?;
    let mut folder = ClaimedFolder::claim(args.result_dir.as_deref())?;
    tokio::select! {
        outcome = fetch(&args, &folder.path) => outcome?,
        signal = signals.next() => {
            say("Nothing was fetched, and the recording is not affected.");
            return Ok(128 + signal as u8);
        }
    }
    folder.set_kept(true);
    if !args.quiet {
        say(format!("Result: {}", folder.path.display()));
    }
    Ok(0)
}

async fn fetch(args: &FetchArgs, to: &Path) -> Result<()> {
    let Located { id, place } = locate(Some(&args.recording), &args.ticket).await?;
    let (mut client, nearby) = match place {
        Place::Standing(client) => (client, None),
        Place::Embedded(client, result) => (client, Some(result)),
        Place::Ended(result, manifest) => {
            return require_finished(&manifest)
                .map_err(Into::into)
                .and_then(|()| copy_result(&result, to));
        }
    };
    let work = async {
        let overview = wait_until_over(&mut client, &id, Progress::new(args.quiet, false)).await?;
        if overview.state == State::Cancelled {
            bail!(Problem::usage(format!("recording {id} was cancelled, so it has no result")));
        }
        if overview.commands_running > 0 {
            say(
                "note: the command is still running, so this copy lacks its exit codes and later output",
            );
        }
        match nearby {
            Some(result) => copy_result(&result, to),
            None => client.copy_result(&id, to, &[]).await.map(drop),
        }
    };
    let outcome = work.await;
    client.close().await;
    outcome
}

/// Returns once it is finished or cancelled. A recording that failed is an error.
pub async fn wait_until_over(
    client: &mut Client,
    id: &RecordingId,
    mut progress: Progress,
) -> Result<Overview> {
    let mut seen = None;
    loop {
        let overview = client.watch(id, seen).await?;
        progress.show(&overview);
        match &overview.failure {
            Some(failure) => bail!("recording {id} failed: {failure}"),
            None if overview.state.is_over() => return Ok(overview),
            None => seen = Some(overview.state),
        }
    }
}
