//! The registers and memory that an instruction uses.

use iced_x86::{Instruction, InstructionInfoFactory, OpAccess, Register, UsedMemory};

/// What one instruction reads and writes. Registers are the full ones.
#[derive(Default)]
pub struct Effects {
    pub reads: Vec<Register>,
    pub writes: Vec<Register>,
    pub loads: Vec<UsedMemory>,
    pub stores: Vec<UsedMemory>,
}

impl Effects {
    pub fn of(instruction: &Instruction) -> Self {
        let writes = |access| !matches!(access, OpAccess::Read | OpAccess::CondRead);
        let (mut factory, mut this) = (InstructionInfoFactory::new(), Self::default());
        let info = factory.info(instruction);
        for used in info.used_registers() {
            // A write to the low byte or half of a register keeps the rest.
            let (full, is_whole) = (used.register().full_register(), used.register().size() >= 4);
            this.reads.extend((used.access() != OpAccess::Write || !is_whole).then_some(full));
            this.writes.extend(writes(used.access()).then_some(full));
        }
        for used in info.used_memory() {
            this.loads.extend((used.access() != OpAccess::Write).then_some(used));
            this.stores.extend(writes(used.access()).then_some(used));
        }
        this
    }
}

pub fn is_local(at: &UsedMemory) -> bool {
    matches!(at.base(), Register::RSP | Register::RBP) && at.index() == Register::None
}

/// Two accesses are known to be apart only if both are to fixed variables.
pub fn may_overlap(one: &UsedMemory, other: &UsedMemory) -> bool {
    let is_fixed = |at: &UsedMemory| {
        is_local(at) || (at.base(), at.index()) == (Register::None, Register::None)
    };
    let begins_within = |one: &UsedMemory, other: &UsedMemory| {
        one.displacement().wrapping_sub(other.displacement())
            < other.memory_size().size().max(1) as u64
    };
    !is_fixed(one)
        || !is_fixed(other)
        || (is_local(one) && is_local(other) && one.base() != other.base())
        || (one.base() == other.base() && (begins_within(one, other) || begins_within(other, one)))
}
