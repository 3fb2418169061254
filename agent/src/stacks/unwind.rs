//! Walks a copied stack from its innermost frame outwards.

use fleetprof_shared::batch::StackStatus;
use framehop::x86_64::{CacheX86_64, UnwindRegsX86_64, UnwinderX86_64};
use framehop::{Error, FrameAddress, Unwinder as _};

use super::address_space::{AddressSpace, Place};
use super::binaries::{ANONYMOUS, Binaries, KERNEL, UNKNOWN};
use super::unwind_tables::FrameKind;
use crate::perf::{Registers, StackSample};

/// More than fit in the largest stack copy, so only a loop in corrupt tables gets here.
const MOST_FRAMES: usize = 8192;

/// An address further than this above the stack pointer is taken for garbage.
const LARGEST_STACK: u64 = 1 << 30;

#[derive(Default)]
pub struct Unwinder {
    places: Vec<Place>,
    /// It has no modules, and so follows frame pointers through code that has no tables.
    fallback: UnwinderX86_64<Vec<u8>>,
    fallback_cache: CacheX86_64,
}

impl Unwinder {
    /// The frames, innermost first. There is always at least one.
    pub fn unwind(
        &mut self,
        sample: &StackSample,
        space: Option<&AddressSpace>,
        binaries: &mut Binaries,
    ) -> (&[Place], StackStatus) {
        self.places.clear();
        if sample.in_kernel {
            self.places.push(KERNEL);
        }
        let status = match sample.registers.zip(space) {
            Some((registers, space)) => self.walk(sample, registers, space, binaries),
            None => StackStatus::Broken,
        };
        if self.places.is_empty() {
            self.places.push(UNKNOWN);
        }
        (&self.places, status)
    }

    fn walk(
        &mut self,
        sample: &StackSample,
        start: Registers,
        space: &AddressSpace,
        binaries: &mut Binaries,
    ) -> StackStatus {
        let mut registers = UnwindRegsX86_64::new(
            start.instruction_pointer,
            start.stack_pointer,
            start.frame_pointer,
        );
        let mut read_stack = |address: u64| {
            let offset = address.checked_sub(start.stack_pointer).ok_or(())? as usize;
            let word = sample.stack.get(offset..).and_then(|rest| rest.first_chunk()).ok_or(())?;
            Ok(u64::from_ne_bytes(*word))
        };
        let (mut address, mut is_caller) = (start.instruction_pointer, false);
        while let Some(place) = space.find(address).filter(|_| self.places.len() < MOST_FRAMES) {
            self.places.push(if place.binary == ANONYMOUS.binary { ANONYMOUS } else { place });
            let frame_at =
                |address: u64| match FrameAddress::from_return_address(address.wrapping_add(1)) {
                    Some(return_address) if is_caller => return_address,
                    _ => FrameAddress::from_instruction_pointer(address),
                };
            let tables = binaries.tables(place.binary);
            let mut located =
                tables.and_then(|tables| Some((tables.address_of(place.offset)?, tables)));
            let stepped = match &mut located {
                Some((own, tables)) => tables.step(frame_at(*own), &mut registers, &mut read_stack),
                None => self.fallback.unwind_frame(
                    frame_at(address),
                    &mut registers,
                    &mut self.fallback_cache,
                    &mut read_stack,
                ),
            };
            let Ok(Some(return_address)) = stepped else {
                let kind =
                    located.map_or(FrameKind::Undescribed, |(own, tables)| tables.kind_of(own));
                return status_at_end(kind, stepped, sample, start.stack_pointer);
            };
            // The return address may be the first byte of the next function.
            (address, is_caller) = (return_address.wrapping_sub(1), true);
        }
        StackStatus::Broken
    }
}

fn status_at_end(
    kind: FrameKind,
    stepped: Result<Option<u64>, Error>,
    sample: &StackSample,
    stack_pointer: u64,
) -> StackStatus {
    let is_further_up = match stepped {
        Err(Error::CouldNotReadStack(wanted)) => wanted.wrapping_sub(stack_pointer) < LARGEST_STACK,
        _ => false,
    };
    match kind {
        FrameKind::Outermost => StackStatus::Complete,
        // The kernel's copy also ends at a page that was never touched, as in a large local array.
        FrameKind::Described if is_further_up => StackStatus::Truncated,
        FrameKind::Undescribed if is_further_up && sample.stack_is_cut => StackStatus::Truncated,
        _ => StackStatus::Broken,
    }
}
