//! The way from the drain to the pipeline. The scout's thread sits in between.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};
use std::{io, thread};

use fleetprof_shared::batch::{Account, Pid, Reading};
use fleetprof_shared::time::{NodeTime, Span};

use crate::machine::CpuMeter;
use crate::markers::News;
use crate::perf::{Change, Record};
use crate::stacks::{Catch, Scout};

/// Samples are dropped, and counted, while this much waits for the pipeline.
pub const QUEUE_BYTES: usize = 128 << 20;

/// Small rings are emptied hundreds of times a second, and the pipeline need not wake for each.
const GATHER_FOR: Duration = Duration::from_millis(100);
const GATHER_BYTES: usize = 1 << 20;

/// One pass over all the rings.
#[derive(Default)]
pub struct Round {
    pub records: Vec<Record>,
    /// Processes that were running before their events were opened.
    pub found: Vec<Pid>,
    pub readings: Vec<Reading>,
    pub throttled: Vec<Span<NodeTime>>,
    pub catches: Vec<Catch>,
    pub news: Vec<News>,
    /// When the events were enabled for the sake of standby.
    pub standby: Vec<Span<NodeTime>>,
    /// When a ring that lost sideband was emptied. That is after the round's own end, and long
    /// after it if the agent was stopped in between.
    pub gap_end: Option<NodeTime>,
    pub account: Account,
    pub bytes: usize,
    /// How far its samples were thinned.
    pub one_in: u32,
}

impl Round {
    fn absorb(&mut self, next: Self) {
        self.records.extend(next.records);
        self.found.extend(next.found);
        self.throttled.extend(next.throttled);
        self.readings.extend(next.readings);
        self.catches.extend(next.catches);
        self.news.extend(next.news);
        self.standby.extend(next.standby);
        self.gap_end = next.gap_end.or(self.gap_end);
        self.account.absorb(next.account);
        self.bytes += next.bytes;
        self.one_in = next.one_in;
    }

    fn can_wait(&self) -> bool {
        let is_sample = |record: &Record| matches!(record.change, Change::Sampled(_));
        self.found.is_empty() && self.news.is_empty() && self.records.iter().all(is_sample)
    }
}

pub struct RoundSender {
    gathered: Option<Round>,
    sent_at: Instant,
    to_scout: mpsc::Sender<Round>,
    to_pipeline: mpsc::Sender<Round>,
    /// How many rounds the scout has yet to pass on.
    with_scout: Arc<AtomicUsize>,
    queued_bytes: Arc<AtomicUsize>,
}

pub struct RoundReceiver(mpsc::Receiver<Round>, Arc<AtomicUsize>);

pub fn queue() -> io::Result<(RoundSender, RoundReceiver)> {
    let ((to_scout, arriving), (leaving, receiver)) = (mpsc::channel::<Round>(), mpsc::channel());
    let [with_scout, queued_bytes] = <[Arc<AtomicUsize>; 2]>::default();
    let (to_pipeline, waiting) = (leaving.clone(), with_scout.clone());
    thread::Builder::new().name("scout".into()).spawn(move || {
        let (mut scout, mut cpu) = (Scout::default(), CpuMeter::default());
        arriving.into_iter().try_for_each(|mut round| {
            round.catches = scout.look_over(&round.records);
            round.account.agent_cpu_ns += cpu.since_last_ns();
            leaving.send(round).ok()?;
            waiting.fetch_sub(1, Ordering::Release);
            Some(())
        })
    })?;
    let receiver = RoundReceiver(receiver, queued_bytes.clone());
    Ok((
        RoundSender {
            gathered: None,
            sent_at: Instant::now(),
            to_scout,
            to_pipeline,
            with_scout,
            queued_bytes,
        },
        receiver,
    ))
}

impl RoundSender {
    pub fn room(&self) -> usize {
        QUEUE_BYTES.saturating_sub(self.queued_bytes.load(Ordering::Relaxed))
    }

    /// When to send the next round, so that those held back for it are not late.
    pub fn due_in(&self) -> Option<Duration> {
        self.gathered.as_ref().map(|_| GATHER_FOR.saturating_sub(self.sent_at.elapsed()))
    }

    /// Returns whether the pipeline is still there.
    pub fn send(&mut self, next: Round, is_urgent: bool) -> bool {
        self.queued_bytes.fetch_add(next.bytes, Ordering::Relaxed);
        let can_wait = !is_urgent && next.can_wait() && self.sent_at.elapsed() < GATHER_FOR;
        let round = match self.gathered.take() {
            Some(mut earlier) => {
                earlier.absorb(next);
                earlier
            }
            None => next,
        };
        if can_wait && round.bytes < GATHER_BYTES {
            self.gathered = Some(round);
            return true;
        }
        self.sent_at = Instant::now();
        // Most rounds have nothing to wake the scout for, but none may overtake one that has.
        let is_scout_idle = self.with_scout.load(Ordering::Acquire) == 0;
        if is_scout_idle && !round.records.iter().any(Record::is_sideband) {
            return self.to_pipeline.send(round).is_ok();
        }
        self.with_scout.fetch_add(1, Ordering::Relaxed);
        self.to_scout.send(round).is_ok()
    }
}

impl Iterator for RoundReceiver {
    type Item = Round;

    /// All the rounds that are waiting, as one. What `/proc` shows now can then be checked against
    /// every record so far.
    fn next(&mut self) -> Option<Round> {
        let mut all = self.0.recv().ok()?;
        self.0.try_iter().for_each(|next| all.absorb(next));
        self.1.fetch_sub(all.bytes, Ordering::Relaxed);
        Some(all)
    }
}

#[cfg(test)]
mod tests {
    use fleetprof_shared::batch::Tid;

    use super::*;

    #[test]
    fn rounds_keep_their_order_whether_they_are_gathered_or_pass_the_scout() {
        let ((mut sender, receiver), mut random) = (queue().unwrap(), fastrand::Rng::with_seed(1));
        for time in 0..2000 {
            let change =
                if random.u8(..10) == 0 { Change::Exited } else { Change::Sampled(Box::default()) };
            let record = Record { time: NodeTime(time), pid: Pid(1), tid: Tid(1), change };
            let round = Round { records: vec![record], bytes: 1, ..Round::default() };
            assert!(sender.send(round, time == 1999 || random.u8(..4) == 0));
        }
        assert_eq!((sender.room(), sender.due_in()), (QUEUE_BYTES - 2000, None));
        drop(sender);
        let times = receiver.flat_map(|round| round.records).map(|record| record.time.0);
        assert!(times.eq(0..2000));
    }
}
