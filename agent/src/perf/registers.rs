//! The user registers of a sample, by their DWARF numbers.

pub use gimli::Register;

/// The general registers and rip. Any of them may hold a frame's base, as in hand-written code.
pub const SAMPLED_MASK: u64 = 0x00ff_01ff;

/// The DWARF number of each register, in the order that the kernel writes them.
pub const KERNEL_ORDER: [usize; 17] = [0, 3, 2, 1, 4, 5, 6, 7, 16, 8, 9, 10, 11, 12, 13, 14, 15];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers(pub [u64; KERNEL_ORDER.len()]);

impl Registers {
    pub const FRAME: Register = gimli::X86_64::RBP;
    pub const STACK: Register = gimli::X86_64::RSP;
    pub const INSTRUCTION: Register = gimli::X86_64::RA;

    pub fn get(&self, register: Register) -> Option<u64> {
        self.0.get(usize::from(register.0)).copied()
    }

    /// A register that is not sampled is not kept.
    pub fn set(&mut self, register: Register, value: u64) {
        if let Some(slot) = self.0.get_mut(usize::from(register.0)) {
            *slot = value;
        }
    }

    pub fn frame_pointer(&self) -> u64 {
        self.0[usize::from(Self::FRAME.0)]
    }

    pub fn stack_pointer(&self) -> u64 {
        self.0[usize::from(Self::STACK.0)]
    }

    pub fn instruction_pointer(&self) -> u64 {
        self.0[usize::from(Self::INSTRUCTION.0)]
    }
}
