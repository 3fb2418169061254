//! One binary's unwind tables. They work in the binary's own addresses, so all processes share
//! them, and a change of mappings invalidates nothing.

use fleetprof_shared::batch::FileOffset;
use fleetprof_shared::elf::{CallFrames, Elf};
use rustc_hash::FxHashMap;

use super::rule::Step;
use super::undescribed;

/// Kept of one binary. They can all be worked out again.
const MOST_STEPS: usize = 200_000;

pub struct UnwindTables {
    elf: Elf,
    separate_debug_file: Option<Elf>,
    eh_frame: Option<CallFrames>,
    /// Read only if `.eh_frame` lacks an address.
    debug_frame: Option<Option<CallFrames>>,
    steps: FxHashMap<FileOffset, Step>,
}

impl UnwindTables {
    pub fn read(elf: Elf, separate_debug_file: Option<Elf>) -> Self {
        let eh_frame = CallFrames::eh_frame(&elf);
        Self { elf, separate_debug_file, eh_frame, debug_frame: None, steps: FxHashMap::default() }
    }

    pub fn step_at(&mut self, offset: FileOffset) -> &Step {
        let Self { elf, separate_debug_file, eh_frame, debug_frame, steps } = self;
        if steps.len() >= MOST_STEPS {
            steps.clear();
        }
        steps.entry(offset).or_insert_with(|| {
            let Some(address) = elf.identity.address_of(offset) else { return Step::Unknown };
            if let Some(step) =
                eh_frame.as_ref().and_then(|frames| Step::from_tables(elf, frames, address))
            {
                return step;
            }
            let debug_frame = debug_frame.get_or_insert_with(|| {
                [&*elf].into_iter().chain(&*separate_debug_file).find_map(CallFrames::debug_frame)
            });
            let all = || eh_frame.iter().chain(&*debug_frame);
            let described =
                |address| all().find_map(|frames| Step::from_tables(elf, frames, address));
            described(address).unwrap_or_else(|| {
                let ends = all().filter_map(|frames| frames.nearest_extent(address));
                let gap_start = ends.map(|extent| extent.end).max().unwrap_or(0);
                undescribed::step(elf, address, gap_start, described)
            })
        })
    }
}
