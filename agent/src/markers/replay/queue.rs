//! Merges the threads' calls by time.

use std::cmp::Reverse;
use std::collections::BinaryHeap;

use fleetprof_shared::batch::{Pid, Tid};
use fleetprof_shared::time::NodeTime;

use crate::markers::News;

pub struct Waiting {
    pub news: News,
    /// How many of its words have been replayed, and whose they turned out to be.
    pub done: usize,
    pub thread: Option<(Pid, Tid)>,
}

/// The heap holds only small keys, since threads that call at once change places at every call.
#[derive(Default)]
pub struct Queue {
    /// The time, the order of arrival, and the place in `waiting`.
    order: BinaryHeap<Reverse<(NodeTime, u64, usize)>>,
    waiting: Vec<Option<Waiting>>,
    free: Vec<usize>,
    arrivals: u64,
}

impl Queue {
    pub fn add(&mut self, news: News) {
        let place = self.free.pop().unwrap_or_else(|| {
            self.waiting.push(None);
            self.waiting.len() - 1
        });
        self.order.push(Reverse((news.time, self.arrivals, place)));
        self.waiting[place] = Some(Waiting { news, done: 0, thread: None });
        self.arrivals += 1;
    }

    /// Hands out each that is due by `horizon`, with the time up to which it has the floor. `take`
    /// returns when it is due again, if it is.
    pub fn each_until(
        &mut self,
        horizon: NodeTime,
        mut take: impl FnMut(&mut Waiting, NodeTime) -> Option<NodeTime>,
    ) {
        while let Some(&Reverse((due, arrival, place))) = self.order.peek()
            && due <= horizon
        {
            self.order.pop();
            let floor = self.order.peek().map_or(horizon, |Reverse((next, ..))| horizon.min(*next));
            match self.waiting[place].as_mut().and_then(|waiting| take(waiting, floor)) {
                Some(due) => self.order.push(Reverse((due, arrival, place))),
                None => {
                    self.waiting[place] = None;
                    self.free.push(place);
                }
            }
        }
    }
}
