//! `record --detach` on this machine: the same command again, in the background.

use std::fs::File;
use std::io::{self, Read};
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use fleetprof_agent::keep_signal_dispositions;
use fleetprof_shared::problem::OWN_FAILURE;
use rustix::stdio::{dup2_stderr, dup2_stdout};

use super::output::emit;

pub const DETACHED_FLAG: &str = "--detached";

/// Passes on what the background process says until it is armed, or has failed.
pub fn run() -> Result<u8> {
    let mut words = std::env::args_os().skip(1);
    let mut command = Command::new(std::env::current_exe()?);
    command.args(words.next()).arg(DETACHED_FLAG).args(words);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = keep_signal_dispositions(&mut command)
        .spawn()
        .context("cannot start the background process")?;
    let (mut stdout, mut stderr) =
        child.stdout.take().zip(child.stderr.take()).context("it has no pipes")?;
    io::copy(&mut stderr, &mut io::stderr())?;
    let mut id = String::new();
    stdout.read_to_string(&mut id)?;
    if id.is_empty() {
        return Ok(child.wait()?.code().map_or(OWN_FAILURE, |code| code as u8));
    }
    emit(&id).map(|()| 0)
}

/// Closes the pipes that the foreground process is reading.
pub fn let_parent_go() -> Result<()> {
    let nowhere = File::options().write(true).open("/dev/null")?;
    dup2_stdout(&nowhere)?;
    Ok(dup2_stderr(&nowhere)?)
}
