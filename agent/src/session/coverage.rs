//! When the events were really enabled, for one purpose.

use fleetprof_shared::time::{NodeTime, Span, push_merged};

#[derive(Default)]
pub struct Coverage {
    /// While they are: the start of the part that no round has reported yet.
    pub since: Option<NodeTime>,
    /// Spans that have ended, but that no round has reported yet.
    ended: Vec<Span<NodeTime>>,
}

impl Coverage {
    pub fn from(since: NodeTime) -> Self {
        Self { since: Some(since), ..Self::default() }
    }

    pub fn is_on(&self) -> bool {
        self.since.is_some()
    }

    pub fn end(&mut self, now: NodeTime) {
        self.ended.extend(self.since.take().map(|since| Span::new(since, now)));
    }

    pub fn take_until(&mut self, until: NodeTime) -> Vec<Span<NodeTime>> {
        let mut spans = std::mem::take(&mut self.ended);
        if let Some(since) = &mut self.since {
            push_merged(&mut spans, Span::new(*since, until));
            *since = until.max(*since);
        }
        spans
    }

    /// Until the start there is nothing to have covered.
    pub fn forget_ended(&mut self) {
        self.ended.clear();
    }
}
