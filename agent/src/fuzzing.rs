//! The agent's parsers, for the fuzz targets. No input may make one panic.

use fleetprof_shared::plan::StackMode;

pub use crate::markers::read_hostile_arena as marker_ring;
use crate::perf::{Change, Layout, Parsed, Purpose, parse};

/// The first four bytes choose the kind of record and its layout.
pub fn perf_record(bytes: &[u8]) {
    let Some((&[kind, low, high, shape], body)) = bytes.split_first_chunk() else { return };
    let layout = Layout {
        purpose: if shape & 1 == 0 { Purpose::Event(0) } else { Purpose::Wakeup(high.into()) },
        weight: (shape & 2 == 0).then_some(1),
        is_precise: shape & 4 != 0,
        stacks: [StackMode::Dwarf, StackMode::Fp, StackMode::None][usize::from(shape >> 3) % 3],
    };
    let parsed = parse(kind.into(), u16::from_le_bytes([low, high]), body, 0, |_| Some(layout));
    if let Some(Parsed::Record(record)) = parsed
        && let Change::Sampled(sample) = record.change
    {
        let words = sample.kernel_chain.len() + sample.user_chain.len();
        assert!(words > 0 && words * 8 + sample.stack.len() <= body.len());
    }
}
