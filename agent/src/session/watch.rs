//! The thread that keeps looking for a target that others start. It stands in for `command`.

use std::sync::Mutex;
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::Duration;

use fleetprof_shared::batch::Pid;
use fleetprof_shared::clock::node_now;
use fleetprof_shared::messages::CommandState;
use fleetprof_shared::time::NodeTime;

use super::Session;
use crate::perf::Sources;
use crate::proc::is_alive_since;
use crate::spool::Begun;
use crate::target::{Finder, Findings};

const LOOK_EVERY: Duration = Duration::from_millis(100);

/// `go` has a message at the start, and is dropped when sampling ends. `before` is the note of an
/// earlier agent that this one carries on from.
pub fn keep_looking(
    session: &Session,
    mut finder: Box<dyn Finder>,
    sources: &Mutex<Sources>,
    go: &Receiver<()>,
    before: Option<Begun>,
) {
    let mut has_begun = before.is_some();
    loop {
        match go.recv_timeout(LOOK_EVERY) {
            Ok(()) if has_begun => {}
            Ok(()) => {
                // Without the note, a restarted agent only drops the batches that were waiting.
                let _ = session.spool.commit_begun();
                (session.state().progress.command, has_begun) = (CommandState::Attached, true);
            }
            Err(RecvTimeoutError::Timeout) => {}
            Err(RecvTimeoutError::Disconnected) => break,
        }
        let mut findings = Findings::default();
        if let Err(problem) = finder.look(sources, &mut findings) {
            findings.warnings.push(problem.message);
        }
        let is_over = findings.is_over && has_begun;
        session.take_findings(findings);
        if is_over {
            break;
        }
    }
    let outcome = match before.and_then(|before| Some((before.launched?, before.armed_at))) {
        Some((pid, since)) => outlast(session, pid, since),
        None if has_begun => CommandState::Detached,
        None => CommandState::NeverRan,
    };
    session.conclude(outcome);
}

/// The command of an earlier agent is not our child, so its status goes to another.
pub fn outlast(session: &Session, pid: Pid, since: NodeTime) -> CommandState {
    while is_alive_since(pid, since) && !session.state().released {
        std::thread::sleep(LOOK_EVERY);
    }
    match session.state().killed {
        true => CommandState::Exited { status: 128 + libc::SIGTERM, at: node_now(), killed: true },
        false => CommandState::Unknown,
    }
}
