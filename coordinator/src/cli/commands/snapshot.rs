//! `snapshot`: copies what a flight recorder has retained into a result.

use std::path::{Path, PathBuf};

use anyhow::Result;
use clap::Args;

use crate::api::{OperatorRequest, RecordingOverview};
use crate::cli::common::{
    RESTART_TIMEOUT, RecordingSource, TicketArg, locate, print_summary, receive_result,
    warn_if_failing,
};
use crate::service::snapshots::already_ended;

#[derive(Args)]
pub struct SnapshotArgs {
    /// An ID or a result folder [default: your only running recording on this machine]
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
    let copy = async |to: &Path| save(&args, to).await;
    let report = |result: &Path| print_summary(result, args.quiet, &[]);
    receive_result(args.result_dir.as_deref(), "Nothing was saved", copy, report).await
}

async fn save(args: &SnapshotArgs, to: &Path) -> Result<()> {
    let (id, source) = locate(args.recording.as_deref(), &args.ticket, RESTART_TIMEOUT).await?;
    let RecordingSource::Coordinator { mut client, .. } = source else {
        return Err(already_ended(&id).into());
    };
    let outcome =
        client.take_and_copy(OperatorRequest::TakeSnapshot { recording: id.clone() }, to).await;
    let watch = OperatorRequest::WatchRecording { recording: id.clone(), seen: None };
    if outcome.is_ok()
        && let Ok(overview) = client.call::<RecordingOverview>(watch).await
    {
        warn_if_failing(&id, &overview.health_reason);
    }
    client.close().await;
    outcome
}
