//! The thread of a stack dump, which follows the timeline and seals a single batch.

use std::sync::mpsc;
use std::thread::sleep;
use std::time::Duration;

use fleetprof_core::batch::{BatchStats, Pid};
use fleetprof_core::clock::node_now;
use fleetprof_core::node_timeline::ABANDON_TIMEOUT;
use fleetprof_core::time::{NodeTime, Span};
use fleetprof_stacks::TargetOrigin;

use super::handle::PipelineHandle;
use crate::collect::dump::StackDump;
use crate::host::machine::thread_cpu_ns;
use crate::host::priority;
use crate::spool::{SealError, Sealer, Spool};

/// The mean pause between passes. Each is random, so that no loop stays in step with them.
const PASS_INTERVAL: Duration = Duration::from_millis(30);

/// A pause is at least this many times the CPU time of a pass, and a long dump has no more passes
/// than this.
const REST_FACTOR: u32 = 4;
const MAX_PASSES: u32 = 300;
const MIN_PASSES: u32 = 4;
const MAX_PAUSE: Duration = Duration::from_secs(1);

const TIMELINE_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// A node that begins this late, or whose clock is this far off, still covers the whole window.
const MARGIN: Duration = Duration::from_millis(400);

const NOTABLE_DELAY: Duration = Duration::from_secs(1);

pub struct DumpThread<'a> {
    pub handle: &'a PipelineHandle,
    pub spool: &'a Spool,
    pub incarnation: u32,
}

impl DumpThread<'_> {
    /// `ready` is dropped once the target's binaries are read. Returns whether the dump began.
    pub fn run(
        &self,
        origin: TargetOrigin,
        find: impl Fn() -> Vec<Pid>,
        ready: mpsc::Sender<()>,
    ) -> bool {
        priority::raise();
        let mut dump = StackDump::new(origin);
        dump.restart(&find());
        dump.pass();
        dump.pass();
        drop(ready);
        if !self.wait_for_start() {
            return false;
        }
        dump.restart(&find());
        dump.start_traffic_meter();
        if let Some((watched, planned)) = self.watch(&mut dump) {
            self.seal(dump, watched, planned);
        }
        true
    }

    /// Returns the watched and the planned time. A node that begins late also ends late.
    fn watch(&self, dump: &mut StackDump) -> Option<(Span<NodeTime>, Span<NodeTime>)> {
        let (start, mut passes) = (node_now(), 0);
        loop {
            let cpu_before = thread_cpu_ns();
            dump.pass();
            passes += 1;
            let (now, planned) = (node_now(), self.window()?);
            let slack = MARGIN.min(planned.end.since(planned.start) / 4);
            let end = planned.end + start.since(planned.start + slack);
            if now >= end && passes >= MIN_PASSES {
                dump.stop();
                return (end > start).then(|| (Span::new(start, end), planned));
            }
            let rest = Duration::from_nanos(thread_cpu_ns() - cpu_before) * REST_FACTOR;
            let pause = rest.max(PASS_INTERVAL).max(end.since(start) / MAX_PASSES).min(MAX_PAUSE);
            sleep(pause.mul_f64(0.5 + fastrand::f64()).min(end.since(now)));
        }
    }

    /// The timeline's start and end on the node's clock. `None` until it comes, and after a halt.
    fn window(&self) -> Option<Span<NodeTime>> {
        let control = self.handle.control();
        let node = control.timeline.filter(|_| !control.is_halted)?;
        let [start, end] =
            [node.timeline.start(), node.timeline.end()?].map(|at| node.sync_point.to_node(at));
        Some(Span::new(start, end))
    }

    /// Returns false if the dump has ended without one.
    fn wait_for_start(&self) -> bool {
        let armed_at = node_now();
        while node_now().since(armed_at) < ABANDON_TIMEOUT {
            match self.window() {
                Some(window) if window.start <= node_now() && window.start < window.end => {
                    return true;
                }
                _ if self.handle.control().has_ended() => break,
                _ => sleep(TIMELINE_POLL_INTERVAL),
            }
        }
        false
    }

    /// Rows are kept only within the planned time, so those of a late node are moved there.
    fn seal(&self, dump: StackDump, watched: Span<NodeTime>, planned: Span<NodeTime>) {
        let delay = watched.end.since(planned.end);
        let span = Span::new(watched.start - delay, watched.end - delay);
        let mut stats = BatchStats { until: node_now(), ..BatchStats::default() };
        let (mut batch, files) = dump.finish(span, &mut stats);
        stats.warnings.extend(
            (delay > NOTABLE_DELAY)
                .then(|| "its stacks were taken late, since its CPUs are overloaded".into()),
        );
        stats.covered = vec![Span::new(span.start - MARGIN, span.end + MARGIN)];
        batch.stats = BatchStats { agent_cpu_ns: thread_cpu_ns(), ..stats };
        let (mut sealer, rows) = (Sealer::new(self.incarnation), batch.samples.len() as u64);
        self.spool.offers.add(sealer.next_key(), &batch.modules, files);
        match sealer.seal(self.spool, batch, u64::MAX) {
            Err(SealError::Lost(error)) => self.handle.mark_incomplete(format!("{error:#}")),
            _ => self.handle.status_mut().samples = rows,
        }
    }
}

impl Drop for DumpThread<'_> {
    fn drop(&mut self) {
        self.handle.finish();
    }
}
