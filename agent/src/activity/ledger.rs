//! One thread's waits since its last rows, added up by stack.

use std::rc::Rc;

use fleetprof_shared::time::NodeTime;

use crate::stacks::Stack;

pub struct Entry {
    pub event: u32,
    pub stack: Option<Rc<Stack>>,
    pub cpu: u16,
    /// Of the first wait. The others follow it, so the sum from here stays within their window.
    pub start: NodeTime,
    pub ns: u64,
}

#[derive(Default)]
pub struct Ledger(pub Vec<Entry>);

impl Ledger {
    pub fn book(
        &mut self,
        event: u32,
        stack: Option<&Rc<Stack>>,
        cpu: u16,
        start: NodeTime,
        ns: u64,
    ) {
        let address = stack.map(Rc::as_ptr);
        let is_it =
            |it: &&mut Entry| it.event == event && it.stack.as_ref().map(Rc::as_ptr) == address;
        match self.0.iter_mut().find(is_it) {
            Some(entry) => entry.ns += ns,
            None if ns > 0 => self.0.push(Entry { event, stack: stack.cloned(), cpu, start, ns }),
            None => {}
        }
    }
}
