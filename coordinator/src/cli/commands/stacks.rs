//! `stacks`: takes every thread's stack on every node, and says whether the job is stuck.

use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use fleetprof_analysis::table;
use fleetprof_core::plan::{Attach, Plan, Target, When};
use fleetprof_core::problem::Problem;
use fleetprof_results::manifest::Manifest;
use fleetprof_shared::os::signals::StopSignals;

use crate::api::{
    ControlAction, ControlReceipts, OperatorRequest, RecordingCreated, RecordingRequest,
    new_recording_id,
};
use crate::cli::common::{
    AttachArgs, DUMP_DURATION, PlacementArgs, RecordingSource, SelectionArgs, WidthArg, bail_usage,
    check_conflicts, connect_standing, control_request, emit, locate, read_stack_report, say,
    start_embedded, units,
};
use crate::store::claimed_folder::ClaimedFolder;
use crate::store::local_recordings::LocalRecording;
use crate::transport::client::Client;

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum Format {
    Table,
    Json,
}

#[derive(Args)]
#[command(
    override_usage = "fleetprof stacks [OPTIONS] <--pid|--process|--cgroup|--container|--pod|--slurm-job|--system-wide>\n       \
                      fleetprof stacks [OPTIONS] [RECORDING]",
    after_help = "No thread is stopped or signalled, and none of its calls is interrupted."
)]
pub struct StacksArgs {
    /// A running recording's ID or folder, or a finished result [default: your only running
    /// recording on this machine]
    recording: Option<PathBuf>,
    /// How long to watch the threads [default: 1.5s]
    #[arg(long, value_name = "D", value_parser = units::positive_duration)]
    duration: Option<Duration>,
    /// Also save the stacks as a result, in a new or empty folder
    #[arg(short = 'o', long, value_name = "DIR")]
    result_dir: Option<PathBuf>,
    /// Show every thread and every frame
    #[arg(long)]
    full: bool,
    /// The output format
    #[arg(long, value_enum, default_value_t = Format::Table)]
    format: Format,
    #[command(flatten)]
    width: WidthArg,
    #[command(flatten)]
    target: AttachArgs,
    #[command(flatten)]
    placement: PlacementArgs,
    #[command(flatten)]
    selection: SelectionArgs,
}

/// The signal that interrupted the dump, or else the folder that has it.
type Outcome = ControlFlow<i32, PathBuf>;

pub async fn run(args: StacksArgs) -> Result<u8> {
    let target = args.to_target()?;
    let (mut signals, scratch) = (StopSignals::install()?, tempfile::tempdir()?);
    let mut folder =
        ClaimedFolder::claim(Some(args.result_dir.as_deref().unwrap_or(scratch.path())))?;
    let outcome = match target {
        Some(target) => args.dump_target(target, &folder.path, &mut signals).await?,
        None => tokio::select! {
            result = args.dump_recording(&folder.path) => ControlFlow::Continue(result?),
            signal = signals.next() => ControlFlow::Break(signal),
        },
    };
    let result = match outcome {
        ControlFlow::Continue(result) => result,
        ControlFlow::Break(signal) => return Ok(128 + signal as u8),
    };
    folder.set_kept(true);
    let report = read_stack_report(&result, args.full)?;
    emit(&match args.format {
        Format::Table => report.to_text(args.full, args.width.for_stdout()),
        Format::Json => table::json(&report)?,
    })?;
    args.result_dir.iter().for_each(|folder| say(format!("Result: {}", folder.display())));
    Ok(0)
}

impl StacksArgs {
    /// `None` if the target is a recording.
    fn to_target(&self) -> Result<Option<Attach>, Problem> {
        let (mut targets, has_slurm_job) =
            (self.target.to_targets()?, self.target.slurm_job.is_some());
        let option = |target: &Attach| Target::Attach(target.clone()).to_args().remove(0);
        match (&targets[..], &self.recording) {
            ([first, second, ..], _) => {
                bail_usage!("{} and {} are two targets; give one", option(first), option(second))
            }
            ([target], Some(recording)) => bail_usage!(
                "{} and the recording {} are two targets; give one. To give several pids, use commas",
                option(target),
                recording.display()
            ),
            _ => {}
        }
        let (is_standing, selects) =
            (self.placement.standing_ticket().is_some(), self.selection.chooses_nodes());
        let has_own_agents = self.placement.own_agents_option().is_some();
        self.placement.check(is_standing, has_slurm_job)?;
        check_conflicts(&[
            (
                targets.is_empty() && (selects || has_own_agents),
                "say which processes to look at on those nodes, as with --process NAME",
            ),
            (
                selects && !(is_standing || has_own_agents || has_slurm_job),
                "a selection needs a fleet; give --ticket FILE, set FLEETPROF_TICKET, or use --ssh",
            ),
        ])?;
        Ok(targets.pop())
    }

    async fn dump_recording(&self, to: &Path) -> Result<PathBuf> {
        let (named, ticket) = (self.recording.as_deref(), &self.placement.ticket);
        if named.is_none()
            && ticket.or_from_environment().is_none()
            && !LocalRecording::list()?.iter().any(LocalRecording::is_running)
        {
            bail_usage!(
                "say which job to look at: --pid with its launcher's pid, --slurm-job ID, --process NAME, or a running recording"
            );
        }
        if let Some(number) =
            named.and_then(|named| named.to_str()?.parse::<u32>().ok().filter(|_| !named.exists()))
        {
            bail_usage!("{number} is no recording; give --pid {number} or --slurm-job {number}");
        }
        match locate(named, ticket, Duration::ZERO).await? {
            (_, RecordingSource::Ended(result, _)) => self.saved(result),
            (_, RecordingSource::Coordinator { result: Some(result), .. })
                if Manifest::read(&result).is_ok_and(|manifest| manifest.state.is_over()) =>
            {
                self.saved(result)
            }
            (recording, RecordingSource::Coordinator { mut client, .. }) => {
                let duration = self.duration.unwrap_or(DUMP_DURATION);
                let copied = client
                    .take_and_copy(OperatorRequest::DumpStacks { recording, duration }, to)
                    .await;
                client.close().await;
                copied.map(|()| to.to_owned())
            }
        }
    }

    fn saved(&self, result: PathBuf) -> Result<PathBuf> {
        if self.result_dir.is_some() || self.duration.is_some() {
            bail_usage!(
                "{} has ended, so no new stacks are taken; drop -o and --duration",
                result.display()
            );
        }
        Ok(result)
    }

    async fn dump_target(
        &self,
        target: Attach,
        to: &Path,
        signals: &mut StopSignals,
    ) -> Result<Outcome> {
        let mut plan = Plan::stack_dump(target, self.duration.unwrap_or(DUMP_DURATION));
        plan.sampling.no_follow_children = self.target.no_follow_children;
        let mut request = RecordingRequest {
            id: new_recording_id(),
            plan,
            selection: self.selection.to_selection()?,
            command_line: std::env::args_os()
                .map(|word| word.to_string_lossy().into_owned())
                .collect(),
            schedule: None,
            absent_nodes: Vec::new(),
        };
        let slurm_job = self.target.slurm_job.as_deref();
        let (mut client, embedded) = match self.placement.standing_ticket() {
            Some(ticket) => {
                let slurm_job = slurm_job.filter(|_| !self.selection.chooses_nodes());
                (connect_standing(slurm_job, &mut request, &ticket).await?, None)
            }
            None => {
                let agents = (
                    self.placement.to_placement(&self.selection, slurm_job)?,
                    self.placement.listen_options(),
                );
                match start_embedded(agents, false, &mut request, to, signals).await? {
                    ControlFlow::Continue((client, embedded)) => (client, Some(embedded)),
                    ControlFlow::Break(signal) => return Ok(ControlFlow::Break(signal)),
                }
            }
        };
        let (id, copy_to) = (request.id.clone(), embedded.is_none().then_some(to));
        let outcome = tokio::select! {
            done = follow(&mut client, request, copy_to) => done.map(|()| ControlFlow::Continue(to.to_owned())),
            signal = signals.next() => Ok(ControlFlow::Break(signal)),
        };
        if let Ok(ControlFlow::Break(_)) = outcome {
            let _ = client
                .call::<ControlReceipts>(control_request(&id, ControlAction::Cancel, When::Now))
                .await;
        }
        client.close().await;
        if let Some(embedded) = embedded {
            embedded.finish(false).await;
        }
        outcome
    }
}

/// `copy_to` is where a standing coordinator's result goes.
async fn follow(
    client: &mut Client,
    request: RecordingRequest,
    copy_to: Option<&Path>,
) -> Result<()> {
    let id = request.id.clone();
    client.call::<RecordingCreated>(OperatorRequest::CreateRecording(Box::new(request))).await?;
    let mut overview = client.watch(&id, None).await?;
    while !overview.state.is_over() {
        overview = client.watch(&id, Some(overview.state)).await?;
    }
    match (overview.failure, copy_to) {
        (Some(failure), _) => bail!(failure),
        (None, Some(folder)) => client.copy_result(&id, folder, &[]).await.map(drop),
        (None, None) => Ok(()),
    }
}
