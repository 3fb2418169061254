//! The user registers of a sample, by their DWARF numbers.

#[cfg_attr(not(target_arch = "aarch64"), expect(dead_code))]
mod aarch64;
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
mod x86_64;

#[cfg(target_arch = "aarch64")]
use aarch64 as arch;
#[cfg(target_arch = "x86_64")]
use x86_64 as arch;

pub use arch::{KERNEL_ORDER, SAMPLED_MASK};
pub use gimli::Register;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Registers(pub [u64; KERNEL_ORDER.len()]);

impl Default for Registers {
    fn default() -> Self {
        Self([0; KERNEL_ORDER.len()])
    }
}

impl Registers {
    pub const FRAME: Register = arch::FRAME;
    pub const STACK: Register = arch::STACK;
    pub const INSTRUCTION: Register = arch::INSTRUCTION;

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
