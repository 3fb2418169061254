//! `--job`: runs the launcher, with the ticket where each kind of launcher passes it on to its ranks.

use std::os::unix::process::ExitStatusExt;
use std::path::Path;
use std::process::Stdio;
use std::sync::Arc;

use anyhow::{Context, Result};
use fleetprof_agent::{Family, Signals, find_program, keep_signal_dispositions};
use fleetprof_results::layout::{create_file, create_folder, logs_folder};
use fleetprof_shared::batch::Pid;
use fleetprof_shared::clock::node_now;
use fleetprof_shared::messages::OUTPUT_STREAMS;
use fleetprof_shared::placement::{JOB_VARIABLES, JobTicket};
use fleetprof_shared::plan::OsText;
use fleetprof_shared::problem::{Kind, Problem};
use rustix::process::{self, Signal};
use tokio::process::Command;

use crate::recording::Runner;

pub struct JobLauncher(Command);

impl JobLauncher {
    pub fn new(words: &[OsText], ticket: &JobTicket) -> Result<Self> {
        let mut command = Command::new(find_program(&words[0].0, Path::new("."))?);
        command.arg0(&words[0]).args(&words[1..]);
        command.envs(JOB_VARIABLES.map(|name| (name, ticket.to_variable())));
        keep_signal_dispositions(command.as_std_mut());
        Ok(Self(command))
    }

    /// For a recording that has no terminal.
    pub fn keep_output_in(&mut self, result: &Path) -> Result<()> {
        let logs = logs_folder(result);
        create_folder(&logs)?;
        let [stdout, stderr] = OUTPUT_STREAMS.map(|stream| {
            let path = logs.join(format!("launcher.{stream}"));
            create_file(&path).with_context(|| format!("cannot write {}", path.display()))
        });
        self.0.stdin(Stdio::null()).stdout(stdout?).stderr(stderr?);
        Ok(())
    }

    /// From the start that was asked for, until the launcher has exited.
    pub async fn run(mut self, runner: Arc<Runner>) {
        let is_called_off = runner.wait_until(|machine, now| {
            let has_ended = machine.has_ended(now);
            (has_ended || now >= machine.earliest_start()).then_some(has_ended)
        });
        let outcome = if is_called_off.await { Ok(0) } else { self.supervise(&runner).await };
        runner.change(|machine, now| match outcome {
            Ok(status) => machine.launcher_exited(status),
            Err(error) => {
                let problem =
                    Problem::new(Kind::CannotExecute, format!("cannot run the launcher: {error}"));
                machine.launcher_exited(problem.exit_status());
                machine.fail(now, problem);
            }
        });
    }

    async fn supervise(&mut self, runner: &Runner) -> std::io::Result<u8> {
        // Batch systems warn a job of its time limit with these, and we stand in the launcher's place.
        let mut warnings =
            Signals::unless_ignored(&[Signal::USR1, Signal::USR2].map(Signal::as_raw))?;
        let mut child = self.0.spawn()?;
        let known = child.id().map(|pid| (Pid(pid as i32), node_now()));
        loop {
            // Until it has been waited for, the pid is still its own.
            tokio::select! {
                status = child.wait() => {
                    return status.map(|it| it.code().unwrap_or_else(|| 128 + it.signal().unwrap_or(0)) as u8);
                }
                number = warnings.next() => {
                    let pid = known.and_then(|(pid, _)| process::Pid::from_raw(pid.0));
                    if let Some((pid, signal)) = pid.zip(Signal::from_named_raw(number)) {
                        let _ = process::kill_process(pid, signal);
                    }
                }
                () = runner.wait_until(|machine, _| machine.wants_launcher_ended().then_some(())) => {
                    tokio::task::spawn_blocking(move || Family::of(known.into_iter()).end()).await?;
                    return child.wait().await.map(|_| 0);
                }
            }
        }
    }
}
