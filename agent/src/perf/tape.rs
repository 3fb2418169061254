//! The bytes of rings, kept as they were, for the benchmark that replays them.

use std::io;

use fleetprof_shared::threads::lock;

use super::records::{self, Parsed, RECORD_SAMPLE, Record};
use super::rings::{Layouts, Rings};

/// A record's kind, flags, CPU and body.
pub(super) type Raw = (u32, u16, u16, Vec<u8>);

pub struct Tape {
    samples: Vec<Raw>,
    layouts: Layouts,
}

impl Tape {
    /// Waits for at least so many samples.
    pub fn record(
        rings: &mut Rings,
        count: usize,
        mut wait: impl FnMut(&Rings) -> io::Result<()>,
    ) -> io::Result<Self> {
        let mut samples = Vec::new();
        while samples.len() < count {
            wait(rings)?;
            samples.extend(rings.take_raw().filter(|(kind, ..)| *kind == RECORD_SAMPLE));
        }
        Ok(Self { samples, layouts: rings.layouts() })
    }

    pub fn bytes(&self) -> usize {
        self.samples.iter().map(|(.., body)| body.len()).sum()
    }

    /// Parses them afresh, again and again.
    pub fn play(&self) -> impl Iterator<Item = Record> {
        let layouts = lock(&self.layouts).clone();
        self.samples.iter().cycle().map_while(move |(kind, misc, cpu, body)| match records::parse(
            *kind,
            *misc,
            body,
            *cpu,
            |id| layouts.get(&id).copied(),
        )? {
            Parsed::Record(record) => Some(record),
            _ => None,
        })
    }
}
