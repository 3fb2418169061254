//! `record`: an ordinary client, of a standing coordinator or of one that it starts for itself.

use std::cell::Cell;
use std::ops::ControlFlow;
use std::pin::pin;

use anyhow::{Result, bail, ensure};
use fleetprof_agent::StopSignals;
use fleetprof_results::ResultFolder;
use fleetprof_results::layout::logs_folder;
use fleetprof_results::manifest::{MANIFEST, State};
use fleetprof_results::render::{abridged, counted};
use fleetprof_results::tables::NodeRow;
use fleetprof_shared::names::RecordingId;
use fleetprof_shared::plan::When;
use fleetprof_shared::problem::OWN_FAILURE;
use tokio::time::{Duration, sleep};

use super::coordinator::{reach_standing, start_own};
use super::output::{emit, say};
use super::progress::{Progress, describe_timeline};
use super::record_args::RecordArgs;
use super::report::summarize;
use super::{detach, terminal};
use crate::api::{Control, Created, Order, Overview, Receipts, Request, ResultFile};
use crate::client::Client;
use crate::local::Embedded;
use crate::local::result_folder::ClaimedFolder;

const CTRL_C_STATUS: u8 = 130;
const CANCEL_PATIENCE: Duration = Duration::from_secs(10);

pub async fn run(args: RecordArgs) -> Result<u8> {
    let mut order = args.to_order()?;
    let mut signals = StopSignals::install()?;
    let standing = args.standing_ticket();
    let stays_on_coordinator = standing.is_some() && args.detach;
    let mut folder = (!stays_on_coordinator)
        .then(|| ClaimedFolder::claim(args.result_dir.as_deref()))
        .transpose()?;
    if args.detached {
        rustix::process::setsid()?;
    }
    let (client, embedded) = match (&standing, &folder) {
        (None, Some(folder)) => {
            match start_own(&args, &mut order, &folder.path, &mut signals).await? {
                ControlFlow::Continue((client, embedded)) => (client, Some(embedded)),
                ControlFlow::Break(signal) => return Ok(128 + signal as u8),
            }
        }
        (ticket, _) => {
            (reach_standing(&args, &mut order, &ticket.clone().unwrap_or_default()).await?, None)
        }
    };

    let target = &order.plan.target;
    let shares_terminal = embedded.is_some() && !args.place.ssh && target.has_command();
    let progress = Progress::new(args.quiet, shares_terminal);
    let mut run = Run {
        id: order.id.clone(),
        client,
        embedded,
        signals,
        progress,
        copied: Vec::new(),
        is_kept: false,
        interrupted_by: None,
        warnings: Vec::new(),
        launches: target.has_command(),
        is_job: target.is_job(),
    };
    let outcome = run.record(order, &args, folder.as_ref()).await;
    run.client.close().await;
    if let Some(embedded) = run.embedded {
        embedded.finish(run.is_kept).await;
    }
    folder.iter_mut().for_each(|folder| folder.set_kept(run.is_kept));
    drop((folder, run.progress));
    if run.interrupted_by == Some(CTRL_C_STATUS) && matches!(outcome, Ok(CTRL_C_STATUS)) {
        terminal::die_of_interrupt_under_a_shell();
    }
    outcome
}

struct Run {
    id: RecordingId,
    client: Client,
    embedded: Option<Embedded>,
    signals: StopSignals,
    progress: Progress,
    /// What has been fetched from a standing coordinator.
    copied: Vec<ResultFile>,
    /// Whether the result folder holds anything worth leaving.
    is_kept: bool,
    /// 128 plus the last signal received.
    interrupted_by: Option<u8>,
    /// Those given at the start.
    warnings: Vec<String>,
    launches: bool,
    is_job: bool,
}

impl Run {
    async fn record(
        &mut self,
        order: Order,
        args: &RecordArgs,
        folder: Option<&ClaimedFolder>,
    ) -> Result<u8> {
        let plan = order.plan.clone();
        let created = match self.create(order).await? {
            ControlFlow::Continue(created) => created,
            ControlFlow::Break(signal) => {
                return Ok(*self.interrupted_by.insert(128 + signal as u8));
            }
        };
        let place =
            folder.map(|folder| format!(", into {}", folder.path.display())).unwrap_or_default();
        let nodes = match self.is_job {
            true => "the job's hosts".into(),
            false => counted(created.nodes as u64, "node"),
        };
        self.progress.note(format!(
            "Recording {} on {nodes}{place}\n{}",
            self.id,
            describe_timeline(&created, &plan)
        ));
        created.warnings.iter().for_each(|warning| say(format!("warning: {warning}")));
        self.warnings = created.warnings;

        match (&mut self.embedded, folder) {
            (Some(embedded), _) => {
                self.is_kept = true;
                embedded.announce()?;
                embedded.launch_job();
            }
            // With its manifest, the folder can stand for the recording in other commands.
            (None, Some(folder)) => self.client.copy_file(&self.id, MANIFEST, &folder.path).await?,
            (None, None) => {}
        }
        if args.detach {
            emit(&format!("{}\n", self.id))?;
        }
        if args.detached {
            detach::let_parent_go()?;
        }
        match folder {
            Some(folder) => self.follow(folder, args.quiet || args.detached, plan.grace).await,
            None => Ok(0),
        }
    }

    /// Breaks with the signal, if one comes before the recording is armed.
    async fn create(&mut self, order: Order) -> Result<ControlFlow<i32, Created>> {
        let was_sent = Cell::new(false);
        let mut create = pin!(async {
            was_sent.set(true);
            self.client.call::<Created>(Request::Create(Box::new(order))).await
        });
        let signal = tokio::select! {
            biased;
            signal = self.signals.next() => signal,
            created = &mut create => return created.map(ControlFlow::Continue),
        };
        // A cancel can overtake the order, and must then be given again.
        let cancel = async {
            while self.client.call::<Receipts>(request(&self.id, Control::Cancel)).await.is_err() {
                sleep(Duration::from_millis(5)).await;
            }
        };
        if was_sent.get() {
            tokio::select! {
                () = cancel => {}
                Err(_never_created) = create => {}
                () = sleep(CANCEL_PATIENCE) => {
                    say(format!("warning: could not cancel; try `fleetprof cancel {}`", self.id));
                }
            }
        }
        Ok(ControlFlow::Break(signal))
    }

    /// Until the result is written and the commands have ended.
    async fn follow(&mut self, folder: &ClaimedFolder, quiet: bool, grace: Duration) -> Result<u8> {
        let (mut seen, mut has_killed) = (None::<State>, false);
        let mut unsent = None;
        let (overview, status) = loop {
            let next = async {
                if let Some(control) = unsent.clone() {
                    self.client.insist::<Receipts>(&self.id, request(&self.id, control)).await?;
                    unsent = None;
                }
                self.client.watch(&self.id, seen).await
            };
            let overview = tokio::select! {
                overview = next => overview?,
                () = self.progress.live.tend() => continue,
                signal = self.signals.next() => {
                    // The first signal ends the recording, the next the command, and the next us.
                    let status = 128 + signal as u8;
                    if has_killed || (!self.launches && self.interrupted_by.is_some()) {
                        return Ok(self.leave(status));
                    }
                    let is_second = self.interrupted_by.replace(status).is_some();
                    has_killed = self.launches && (is_second || seen.is_some_and(State::is_over));
                    self.progress.note(match has_killed {
                        _ if !self.launches => "Stopping; Ctrl-C again leaves without waiting.",
                        true => "Ending the command; Ctrl-C again leaves without waiting.",
                        false => "Stopping; Ctrl-C again also ends the command.",
                    });
                    unsent = Some(if has_killed { Control::Kill } else { Control::Stop });
                    continue;
                }
            };
            for name in self.embedded.iter_mut().flat_map(Embedded::reap) {
                say(format!("warning: the agent for {name} has died, and takes no more samples"));
            }
            self.progress.show(&overview);
            if self.embedded.is_some() {
                give_up_on_full_disk(&overview, folder, grace)?;
            }
            if overview.state.is_over() && !seen.is_some_and(State::is_over) {
                self.conclude(&overview, folder, quiet).await?;
            }
            seen = Some(overview.state);
            if let Some(status) = overview.exit_status {
                break (overview, status);
            }
        };
        if let Some(failure) = overview.failure {
            // All that a detached job leaves to explain itself by is its launcher's output.
            self.is_kept &= overview.start.is_some() || logs_folder(&folder.path).exists();
            say(format!("error: {failure}"));
            return Ok(status);
        }
        if overview.state == State::Finished {
            // Commands that outlived the recording have added their output and exit codes.
            self.copy(folder).await?;
            if status == OWN_FAILURE
                && !self.is_job
                && let Ok(result) = ResultFolder::open(&folder.path)
            {
                explain_own_failure(&result)?;
            }
        }
        // A command that a signal made us end, or never begin, did not succeed.
        let cut_short = has_killed || overview.state == State::Cancelled;
        Ok(self.interrupted_by.filter(|_| cut_short && status == 0).unwrap_or(status))
    }

    fn leave(&self, status: u8) -> u8 {
        if self.embedded.is_none() {
            say(format!(
                "warning: the recording may go on; end it with `fleetprof stop {}`",
                self.id
            ));
        }
        status
    }

    async fn conclude(
        &mut self,
        overview: &Overview,
        folder: &ClaimedFolder,
        quiet: bool,
    ) -> Result<()> {
        match overview.state {
            State::Finished => {
                self.copy(folder).await?;
                self.is_kept = true;
                summarize(&folder.path, quiet, &self.warnings)?;
            }
            State::Cancelled => {
                self.is_kept = false;
                say(format!("Recording {} was cancelled, and there is no result.", self.id));
            }
            _ => {}
        }
        if overview.commands_running > 0 && self.is_job {
            self.progress.note("Waiting for the job, which is still running; Ctrl-C ends it.");
        } else if overview.commands_running > 0 {
            let nodes = counted(overview.commands_running as u64, "node");
            self.progress.note(format!(
                "Waiting for the command, which is still running on {nodes}; Ctrl-C ends it."
            ));
        }
        Ok(())
    }

    async fn copy(&mut self, folder: &ClaimedFolder) -> Result<()> {
        if self.embedded.is_none() {
            self.copied = self.client.copy_result(&self.id, &folder.path, &self.copied).await?;
        }
        Ok(())
    }
}

/// A batch job must not be kept waiting for ever.
fn give_up_on_full_disk(
    overview: &Overview,
    folder: &ClaimedFolder,
    grace: Duration,
) -> Result<()> {
    let is_overdue = overview.end.is_some_and(|end| overview.now > end + grace);
    match overview.blockage.as_ref().filter(|_| is_overdue && overview.commands_running == 0) {
        Some(cause) => bail!(
            "{cause}; free some space, or move the folder, and run `fleetprof finalize {}`",
            folder.path.display()
        ),
        None => Ok(()),
    }
}

fn request(id: &RecordingId, control: Control) -> Request {
    Request::Control(id.clone(), control, When::Now)
}

/// A command can exit with 125 too, and then there is nothing to add.
fn explain_own_failure(result: &ResultFolder) -> Result<()> {
    let nodes = result.rows::<NodeRow>()?;
    let unknown: Vec<_> =
        nodes.iter().filter(|node| node.exit_code.is_none()).map(|node| &node.node).collect();
    ensure!(
        nodes.iter().any(|node| node.exit_code == Some(OWN_FAILURE.into())),
        "the result is kept, but the command has no exit status from {}, where it never ran, may \
         still be running, or outlived its agent",
        abridged(&unknown, 4)
    );
    Ok(())
}
