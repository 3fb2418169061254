//! `exec`: joins the job if there is one, and becomes the program whatever happens.

use std::io::ErrorKind;
use std::process::Command;

use fleetprof_agent::{
    Joined, LIBRARY_VARIABLE, become_program, install_library, is_invited, join_job,
};

use super::args::ExecArgs;
use super::output::say;

/// Returns only if the command cannot be run, with the status that a shell would give.
pub fn run(args: &ExecArgs) -> u8 {
    let mut command = Command::new(&args.command[0]);
    command.args(&args.command[1..]);
    match join_job(&args.command) {
        Joined::Yes(variables) => {
            if std::process::id() == 1 {
                say(
                    "warning: this rank is its container's process 1, so its exit kills the agent and \
                     loses the last samples; put `fleetprof exec` outside the container, or give it an init",
                );
            }
            command.envs(variables);
        }
        Joined::No(warning) => {
            warning.iter().for_each(|warning| say(format!("warning: {warning}")));
            offer_library(&mut command);
        }
    }
    let error = become_program(&mut command);
    let (status, fix) = match error.kind() {
        ErrorKind::NotFound => (127, "check its name and PATH"),
        _ => (126, "check that it is a program, and executable"),
    };
    say(format!("error: cannot run {:?}: {error}; {fix}", args.command[0]));
    status
}

/// For a recording that attaches later.
fn offer_library(command: &mut Command) {
    if !is_invited() {
        match install_library(None) {
            Ok(path) => drop(command.env(LIBRARY_VARIABLE, path)),
            Err(error) => say(format!("warning: calls to ITT will be ignored: {error:#}")),
        }
    }
}
