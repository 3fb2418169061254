//! Arms a stack dump, which needs none of a recording's events or rings.

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use anyhow::{Result, bail};
use fleetprof_core::clock::boot_id;
use fleetprof_core::plan::{Attach, Target};
use fleetprof_shared::protocol::messages::{Armed, Assignment, CommandState};
use fleetprof_stacks::TargetOrigin;

use super::node_recording::NodeRecording;
use super::settings::{AgentMode, AgentSettings};
use crate::collect::dump::dump_events;
use crate::pipeline::{DumpThread, PipelineHandle};
use crate::spool::Spool;
use crate::target::attach::ProcessList;

/// The coordinator goes on without a node that takes much longer.
const READY_TIMEOUT: Duration = Duration::from_secs(8);

/// `watched` is the recording whose processes are the target, if there is one.
pub fn arm_dump(
    assignment: &Assignment,
    settings: &AgentSettings,
    spool: Spool,
    pipeline: Arc<PipelineHandle>,
    watched: Option<Arc<NodeRecording>>,
) -> Result<Arc<NodeRecording>> {
    let Target::Attach(target) = &assignment.target else { bail!("a stack dump launches nothing") };
    let of_recording = move |recording: Arc<NodeRecording>| {
        Attach::Pids(recording.pids().iter().map(|pid| pid.0).collect())
    };
    let is_given = watched.is_none();
    let target = watched.map_or(target.clone(), of_recording);
    let list = ProcessList::new(&target, !assignment.sampling.no_follow_children)?;
    let unmatched = match list.pids()[..] {
        [] if is_given => Some(list.explain_no_match()?),
        [] => Some("its recording has no process at present".into()),
        _ => None,
    };
    let armed = Armed { boot_id: boot_id(), events: dump_events(), unmatched, ..Armed::default() };
    let recording = Arc::new(NodeRecording::new(armed, spool, pipeline));
    recording.target().no_match_reason = recording.armed.unmatched.clone();
    recording.target().command = CommandState::Attached;
    let origin = match settings.mode {
        AgentMode::Job(_) => TargetOrigin::Job,
        _ => TargetOrigin::Threads,
    };
    if matches!(settings.mode, AgentMode::Embedded) {
        // Under autogroup scheduling, a session of its own gives the agent its own CPU share.
        let _ = rustix::process::setsid();
    }
    let ((ready, is_ready), owner) = (mpsc::channel(), recording.clone());
    let incarnation = settings.incarnation.max(assignment.next_incarnation);
    thread::Builder::new().name("dump".into()).spawn(move || {
        let thread = DumpThread { handle: &owner.pipeline, spool: &owner.spool, incarnation };
        let has_begun = thread.run(origin, || list.pids(), ready);
        owner.conclude(if has_begun { CommandState::Detached } else { CommandState::NeverRan });
    })?;
    let _ = is_ready.recv_timeout(READY_TIMEOUT);
    Ok(recording)
}
