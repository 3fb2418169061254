//! The thread that lets the command go and waits for it.

use std::sync::mpsc::Receiver;

use fleetprof_shared::clock::node_now;
use fleetprof_shared::messages::CommandState;

use super::Session;
use crate::spool::Begun;
use crate::target::HeldCommand;

/// There is one command for each run.
pub fn supervise(session: &Session, held: Vec<HeldCommand>, go: &Receiver<()>) {
    let outcome = match go.recv().map(|()| session.spool.commit_begun()) {
        Ok(Ok(())) => run(session, held),
        Ok(Err(error)) => {
            session.halt(&format!("its spool could not note the launch: {error:#}"));
            CommandState::NeverRan
        }
        Err(_never_told_to) => CommandState::NeverRan,
    };
    session.conclude(outcome);
}

fn run(session: &Session, runs: Vec<HeldCommand>) -> CommandState {
    session.state().progress.command = CommandState::Running;
    let (mut status, count) = (Some(0), runs.len());
    for (done, held) in runs.into_iter().enumerate() {
        if done > 0 && (status != Some(0) || session.has_ended()) {
            let warning = format!("run {done} of {count} failed, so the later ones were not made");
            session.state().warnings.extend((status != Some(0)).then_some(warning));
            break;
        }
        session.state().launched = Some(held.pid());
        status = held.run();
    }
    let at = node_now();
    let killed = session.state().killed;
    let command =
        status.map_or(CommandState::Unknown, |status| CommandState::Exited { status, at, killed });
    // Only a restarted agent reads this, and without it says that the status is unknown.
    let begun = Begun { armed: session.armed.clone(), command, ..Begun::default() };
    let _ = session.spool.stage_begun(&begun).and_then(|()| session.spool.commit_begun());
    command
}
