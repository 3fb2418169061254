//! `record`: creates a recording and follows it to its end. It is an ordinary client, either of a
//! standing coordinator or of an embedded one that it starts itself.

pub mod detach;
mod stall;
mod timeline;

use std::cell::Cell;
use std::ops::ControlFlow;
use std::path::Path;
use std::pin::pin;

use anyhow::{Result, bail, ensure};
use fleetprof_core::ids::RecordingId;
use fleetprof_core::plan::{Target, When};
use fleetprof_core::problem::{OWN_FAILURE_STATUS, Problem};
use fleetprof_core::text::{join_first, pluralize};
use fleetprof_results::ResultFolder;
use fleetprof_results::layout::logs_folder;
use fleetprof_results::manifest::{MANIFEST, RecordingState};
use fleetprof_results::tables::NodeRow;
use fleetprof_shared::os::signals::StopSignals;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{FileType, fstat};
use tokio::time::{Duration, sleep};

use self::stall::watch_for_stalls;
use self::timeline::describe_timeline;
use crate::api::{
    ControlAction, ControlReceipts, OperatorRequest, RecordingCreated, RecordingOverview,
    RecordingRequest, ResultFile,
};
use crate::cli::common::{
    ProgressDisplay, RecordArgs, bail_usage, connect_standing, control_request, emit,
    print_summary, say, start_embedded, terminal, warn,
};
use crate::local::EmbeddedCoordinator;
use crate::store::claimed_folder::ClaimedFolder;
use crate::transport::client::Client;

const CTRL_C_STATUS: u8 = 130;
const CANCEL_TIMEOUT: Duration = Duration::from_secs(10);

pub async fn run(args: RecordArgs) -> Result<u8> {
    let mut request = args.to_request()?;
    let mut signals = StopSignals::install()?;
    let standing = args.standing_ticket();
    if request.plan.collection.multiple_runs && standing.is_none() && !args.placement.ssh {
        check_stdin_is_repeatable()?;
    }
    let stays_on_coordinator = standing.is_some() && args.detach;
    let claim = || ClaimedFolder::claim(args.result_dir.as_deref());
    let mut folder = (!stays_on_coordinator).then(claim).transpose()?;
    if args.detached {
        rustix::process::setsid()?;
    }
    let (client, embedded) = match (&standing, &folder) {
        (Some(ticket), _) => (
            connect_standing(args.slurm_job_without_selection(), &mut request, ticket).await?,
            None,
        ),
        (None, None) => unreachable!("only a standing coordinator keeps the result itself"),
        (None, Some(folder)) => {
            let agents = (args.to_placement()?, args.placement.listen_options());
            match start_embedded(agents, !args.detached, &mut request, &folder.path, &mut signals)
                .await?
            {
                ControlFlow::Continue((client, embedded)) => (client, Some(embedded)),
                ControlFlow::Break(signal) => return Ok(128 + signal as u8),
            }
        }
    };

    let target = &request.plan.target;
    let shares_terminal = embedded.is_some() && !args.placement.ssh && target.has_command();
    let progress = ProgressDisplay::new(args.quiet, shares_terminal);
    let mut run = RecordRun {
        id: request.id.clone(),
        client,
        embedded,
        signals,
        progress,
        copied_files: Vec::new(),
        keep_folder: false,
        signal_status: None,
        start_warnings: Vec::new(),
        has_killed: false,
        target: target.clone(),
    };
    let outcome = run.record(request, &args, folder.as_ref()).await;
    run.client.close().await;
    if let Some(embedded) = run.embedded {
        embedded.finish(run.keep_folder).await;
    }
    folder.iter_mut().for_each(|folder| folder.set_kept(run.keep_folder));
    drop((folder, run.progress));
    if run.signal_status == Some(CTRL_C_STATUS) && matches!(outcome, Ok(CTRL_C_STATUS)) {
        terminal::die_of_interrupt_under_a_shell();
    }
    outcome
}

/// The state of one `record` command, once it is connected to its coordinator.
struct RecordRun {
    id: RecordingId,
    client: Client,
    embedded: Option<EmbeddedCoordinator>,
    signals: StopSignals,
    progress: ProgressDisplay,
    /// The files that were already fetched from a standing coordinator.
    copied_files: Vec<ResultFile>,
    /// Whether the result folder has anything worth keeping.
    keep_folder: bool,
    /// 128 plus the last signal received.
    signal_status: Option<u8>,
    /// The warnings printed at the start, which the summary need not repeat.
    start_warnings: Vec<String>,
    /// Whether a signal has asked for the command to be killed.
    has_killed: bool,
    target: Target,
}

impl RecordRun {
    async fn record(
        &mut self,
        request: RecordingRequest,
        args: &RecordArgs,
        folder: Option<&ClaimedFolder>,
    ) -> Result<u8> {
        let plan = request.plan.clone();
        let created = match self.create(request).await? {
            ControlFlow::Continue(created) => created,
            ControlFlow::Break(status) => return Ok(*self.signal_status.insert(status)),
        };
        let destination =
            folder.map(|folder| format!(", into {}", folder.path.display())).unwrap_or_default();
        let count = pluralize(created.nodes as u64, "node");
        let nodes = if self.target.is_job() { "the job's hosts" } else { &count };
        let timeline = describe_timeline(&created, &plan);
        self.progress.note(format!("Recording {} on {nodes}{destination}\n{timeline}", self.id));
        created.warnings.iter().for_each(warn);
        self.start_warnings = created.warnings;

        match (&mut self.embedded, folder) {
            (Some(embedded), Some(folder)) => {
                self.keep_folder = true;
                embedded.announce(folder)?;
                embedded.launch_job();
            }
            // With a manifest in it, other commands accept the folder in place of the ID.
            (None, Some(folder)) => self.client.copy_file(&self.id, MANIFEST, &folder.path).await?,
            (_, None) => {}
        }
        if args.detach {
            emit(&format!("{}\n", self.id))?;
        }
        if args.detached {
            detach::release_parent()?;
        }
        let Some(folder) = folder else { return Ok(0) };
        let stalls =
            watch_for_stalls(self.client.redial(), self.id.clone(), args.on_stall, &folder.path);
        tokio::select! {
            status = self.follow(folder, args.quiet || args.detached, plan.grace) => status,
            never = stalls => match never {},
        }
    }

    /// Creates the recording. If a signal arrives before it is armed, cancels it and breaks with
    /// the exit status.
    async fn create(
        &mut self,
        request: RecordingRequest,
    ) -> Result<ControlFlow<u8, RecordingCreated>> {
        let was_sent = Cell::new(false);
        let mut create = pin!(async {
            was_sent.set(true);
            self.client.call(OperatorRequest::CreateRecording(Box::new(request))).await
        });
        let signal = tokio::select! {
            biased;
            signal = self.signals.next() => signal,
            created = &mut create => return created.map(ControlFlow::Continue),
        };
        // The cancel can overtake the request to create, so repeat it until it succeeds.
        let cancel = async {
            let request = || control_request(&self.id, ControlAction::Cancel, When::Now);
            while self.client.call::<ControlReceipts>(request()).await.is_err() {
                sleep(Duration::from_millis(5)).await;
            }
        };
        if was_sent.get() {
            tokio::select! {
                () = cancel => {}
                Err(_never_created) = create => {}
                () = sleep(CANCEL_TIMEOUT) => {
                    warn(format!("could not cancel; try `fleetprof cancel {}`", self.id));
                }
            }
        }
        Ok(ControlFlow::Break(128 + signal as u8))
    }

    /// Shows progress until the result is written and the commands have ended. Returns the status.
    async fn follow(&mut self, folder: &ClaimedFolder, quiet: bool, grace: Duration) -> Result<u8> {
        let (mut last_state, mut pending_control) = (None, None::<ControlAction>);
        let (overview, status) = loop {
            let next = async {
                if let Some(control) = pending_control.clone() {
                    let request = control_request(&self.id, control, When::Now);
                    self.client.call_with_retry::<ControlReceipts>(&self.id, request).await?;
                    pending_control = None;
                }
                self.client.watch(&self.id, last_state).await
            };
            let overview = tokio::select! {
                overview = next => overview?,
                () = self.progress.live_line.handle_signals() => continue,
                signal = self.signals.next() => {
                    let status = 128 + signal as u8;
                    pending_control = self.escalate(status, last_state);
                    match pending_control {
                        Some(_) => continue,
                        None => return Ok(status),
                    }
                }
            };
            for name in self.embedded.iter_mut().flat_map(EmbeddedCoordinator::reap) {
                warn(format!("the agent for {name} has died, and takes no more samples"));
            }
            self.progress.show(&overview);
            if self.embedded.is_some() {
                fail_on_full_disk(&overview, &folder.path, grace)?;
            }
            if overview.state.is_over() && !last_state.is_some_and(RecordingState::is_over) {
                self.handle_end(&overview, folder, quiet).await?;
            }
            last_state = Some(overview.state);
            if let Some(status) = overview.exit_status {
                break (overview, status);
            }
        };
        // Commands that outlived the recording have added their output and exit codes.
        if overview.state == RecordingState::Finished {
            self.copy_result(folder).await?;
        }
        if let Some(failure) = overview.failure {
            // If a detached job never started, only its launcher's output says why.
            self.keep_folder &= overview.start.is_some() || logs_folder(&folder.path).exists();
            say(format!("error: {failure}"));
            return Ok(status);
        }
        if overview.state == RecordingState::Finished
            && status == OWN_FAILURE_STATUS
            && !self.target.is_job()
            && let Ok(result) = ResultFolder::open(&folder.path)
        {
            explain_own_failure(&result)?;
        }
        // Do not report success if a signal killed the command or prevented its start.
        let cut_short = self.has_killed || overview.state == RecordingState::Cancelled;
        Ok(self.signal_status.filter(|_| cut_short && status == 0).unwrap_or(status))
    }

    /// Returns what a signal asks of the coordinator, or `None` to exit at once. The first signal
    /// stops the recording, the next kills the command if there is one, and the next exits.
    fn escalate(&mut self, status: u8, state: Option<RecordingState>) -> Option<ControlAction> {
        let is_repeated = self.signal_status.is_some();
        if self.has_killed || (is_repeated && !self.target.has_command()) {
            if self.embedded.is_none() {
                warn(format!("the recording may go on; end it with `fleetprof stop {}`", self.id));
            }
            return None;
        }
        self.signal_status = Some(status);
        self.has_killed = self.target.has_command()
            && (is_repeated || state.is_some_and(RecordingState::is_over));
        self.progress.note(match self.has_killed {
            _ if !self.target.has_command() => "Stopping; Ctrl-C again leaves without waiting.",
            true => "Ending the command; Ctrl-C again leaves without waiting.",
            false => "Stopping; Ctrl-C again also ends the command.",
        });
        Some(if self.has_killed { ControlAction::Kill } else { ControlAction::Stop })
    }

    async fn handle_end(
        &mut self,
        overview: &RecordingOverview,
        folder: &ClaimedFolder,
        quiet: bool,
    ) -> Result<()> {
        match overview.state {
            RecordingState::Finished => {
                self.copy_result(folder).await?;
                self.keep_folder = true;
                print_summary(&folder.path, quiet, &self.start_warnings)?;
            }
            RecordingState::Cancelled => {
                self.keep_folder = false;
                folder.contents.remove();
                say(format!("Recording {} was cancelled, and there is no result.", self.id));
            }
            _ => {}
        }
        if overview.commands_running > 0 && self.target.is_job() {
            self.progress.note("Waiting for the job, which is still running; Ctrl-C ends it.");
        } else if overview.commands_running > 0 {
            let nodes = pluralize(overview.commands_running as u64, "node");
            self.progress.note(format!(
                "Waiting for the command, which is still running on {nodes}; Ctrl-C ends it."
            ));
        }
        Ok(())
    }

    async fn copy_result(&mut self, folder: &ClaimedFolder) -> Result<()> {
        if self.embedded.is_none() {
            self.copied_files =
                self.client.copy_result(&self.id, &folder.path, &self.copied_files).await?;
        }
        Ok(())
    }
}

/// Fails once a full disk has outlasted the grace period, so that a batch job cannot hang.
fn fail_on_full_disk(overview: &RecordingOverview, folder: &Path, grace: Duration) -> Result<()> {
    let is_overdue = overview.end.is_some_and(|end| overview.now > end + grace);
    let is_stuck = is_overdue && overview.commands_running == 0;
    let Some(cause) = overview.storage_error.as_ref().filter(|_| is_stuck) else { return Ok(()) };
    let result = folder.display();
    bail!("{cause}; free some space, or move the folder, and run `fleetprof finalize {result}`")
}

/// Explains an exit status of 125, unless the command itself exited with that.
fn explain_own_failure(result: &ResultFolder) -> Result<()> {
    let nodes = result.rows::<NodeRow>()?;
    let unknown: Vec<_> =
        nodes.iter().filter(|node| node.exit_code.is_none()).map(|node| &node.node).collect();
    ensure!(
        nodes.iter().any(|node| node.exit_code == Some(OWN_FAILURE_STATUS.into())),
        "the result is kept, but the command has no exit status from {}, where it never ran, may \
         still be running, or outlived its agent",
        join_first(&unknown, 4)
    );
    Ok(())
}

/// Refuses a pipe or socket, which the first run would consume. Each run reads a file from the same
/// offset, and a terminal asks its user again.
fn check_stdin_is_repeatable() -> Result<(), Problem> {
    let stdin = std::io::stdin();
    let kind = fstat(&stdin).map(|stat| FileType::from_raw_mode(stat.st_mode));
    let mut polled = [PollFd::new(&stdin, PollFlags::IN)];
    let mut is_closed_and_empty = || {
        poll(&mut polled, Some(&Timespec::default())).is_ok()
            && polled[0].revents().contains(PollFlags::HUP)
            && rustix::io::ioctl_fionread(&stdin) == Ok(0)
    };
    if matches!(kind, Ok(FileType::Fifo | FileType::Socket)) && !is_closed_and_empty() {
        bail_usage!(
            "--multiple-runs must give each run the same input, and stdin is a pipe, which only the \
             first could read; save the input and give `< FILE`, or `< /dev/null` if there is none"
        );
    }
    Ok(())
}
