//! A batch's thread states as rows, in fleet time and clipped to the windows.

use anyhow::Result;
use fleetprof_core::batch::ThreadState;
use fleetprof_core::clock::ClockMap;
use fleetprof_core::time::clip;
use fleetprof_results::Text;
use fleetprof_results::tables::ThreadRow;

use super::coverage::FleetSpan;
use super::tables::StreamingTables;
use super::totals::signed;

pub fn write_thread_states(
    node: &Text,
    threads: &[ThreadState],
    (clock, windows): (&ClockMap, &[FleetSpan]),
    tables: &mut StreamingTables,
) -> Result<()> {
    for ThreadState { pid, tid, parent, span, state, wakeups, call, loop_kind } in threads {
        let call = call.as_ref();
        for kept in clip(windows, clock.span_to_fleet(*span)) {
            tables.threads.push(ThreadRow {
                node: node.clone(),
                pid: pid.0.into(),
                tid: tid.0.into(),
                parent_pid: parent.map(|pid| pid.0.into()),
                start_ns: kept.start.0,
                end_ns: kept.end.0,
                state: state.to_string().into(),
                wakeups: signed(*wakeups),
                system_call: call.map(|call| call.name.as_str().into()),
                file: call.and_then(|call| call.file.as_deref()).map(Text::from),
                awaited_tid: call.and_then(|call| call.awaited).map(|tid| tid.0.into()),
                timeout_ns: call.and_then(|call| call.timeout_ns).map(signed),
                loop_kind: loop_kind.map(|kind| kind.name().into()),
            })?;
        }
    }
    Ok(())
}
