//! The thread that lets the command go and waits for it.

use std::sync::mpsc::Receiver;

use fleetprof_shared::clock::node_now;
use fleetprof_shared::messages::CommandState;

use super::Session;
use crate::lock;
use crate::spool::Begun;
use crate::target::HeldCommand;

pub fn supervise(session: &Session, held: HeldCommand, go: &Receiver<()>) {
    let save = |command| {
        if let Err(error) =
            session.spool.save_begun(&Begun { armed: session.armed.clone(), command })
        {
            tracing::debug!("cannot note the command's state: {error:#}");
        }
    };
    let outcome = if go.recv().is_ok() {
        save(CommandState::Running);
        session.state().progress.command = CommandState::Running;
        let (status, at) = (held.run(), node_now());
        let killed = session.state().killed;
        let outcome = status.map_or(CommandState::Unknown, |status| CommandState::Exited {
            status,
            at,
            killed,
        });
        save(outcome);
        outcome
    } else {
        CommandState::NeverRan
    };
    // The exit may end this agent, so it is not announced while children are still being ended.
    let _ending = lock(&session.ending);
    session.state().progress.command = outcome;
    session.nudge();
}
