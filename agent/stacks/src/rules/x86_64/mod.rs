//! Frames on x86-64 and i386, where a call pushes the return address.

mod analysis;
mod effects;
mod instructions;
mod loops;
mod machine;

use fleetprof_core::elf::{Elf, ElfSection, FileOffset};
use gimli::RegisterRule;

use super::code::{code_at, is_i386};
use super::rule::{Cfa, Rule, Saved, Step};
use crate::registers::{Register, Registers};

pub use analysis::{frame_pointer_offset, returning_rule, rules_at};
pub use instructions::{ReturnSite, pointer_called, reaches, return_site};
pub use loops::{LoopProver, ProvenLoop};

pub const HAS_WHOLE_SIGNAL_TABLES: bool = true;

/// glibc's `clone` has no table after its system call, and returns within this many bytes.
const CLONE_TAIL_BYTES: u64 = 16;

/// How far before a thread's first call its frame pointer is cleared.
const THREAD_START_BYTES: u64 = 24;
const CLEAR_FRAME_POINTER: &[u8] = b"\x31\xed";

const SYSCALL: &[u8] = b"\x0f\x05";
const RT_SIGRETURN: &[u8] = b"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05";
const PROLOGUES: [&[u8]; 2] = [b"\x55\x48\x89\xe5", b"\x55\x48\x8b\xec"];

/// The offset of the registers in `ucontext_t`, and their DWARF numbers.
const CONTEXT_OFFSET: i64 = 40;
const CONTEXT_REGISTERS: [u16; 17] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16];

/// The register whose rule gives the return address. `None` in a thread's first frame.
pub fn return_register(
    _declared: Register,
    rule_of: impl Fn(Register) -> Option<RegisterRule<usize>>,
) -> Option<Register> {
    let rule = rule_of(Registers::INSTRUCTION)?;
    (rule != RegisterRule::Undefined).then_some(Registers::INSTRUCTION)
}

/// Adds the frame record, which the tables only imply.
pub fn amend(rule: Rule, _code_before: impl FnOnce() -> Vec<u8>) -> Rule {
    let is_record = |word: &i64| {
        rule.cfa == Cfa::Offset(Registers::FRAME, 2 * word)
            && rule.saved.contains(&(Registers::INSTRUCTION, Saved::At(-word)))
    };
    Rule { frame_record: [8, 4].into_iter().find(is_record).map(|word| -2 * word), ..rule }
}

pub fn frame_pointer_rule() -> Rule {
    Rule::frame_record_at(Registers::FRAME)
}

/// The rule for a function that has pushed `bytes` after its return address.
fn after_pushing(bytes: i64) -> Rule {
    Rule::new(Cfa::Offset(Registers::STACK, bytes + 8), [(Registers::INSTRUCTION, Saved::At(-8))])
}

/// CPython's trampolines move the stack pointer by one word, some by pushing rbp.
pub struct Trampolines {
    outside_frame: Step,
    padded: Step,
}

impl Trampolines {
    pub fn new() -> Self {
        Self { outside_frame: Step::By(after_pushing(0)), padded: Step::By(after_pushing(8)) }
    }

    pub fn step(&self, _offset: FileOffset, registers: &Registers) -> &Step {
        // The stack is aligned only at a call, so an unaligned one lacks the extra word.
        if !registers.stack_pointer().is_multiple_of(16) {
            &self.outside_frame
        } else if registers.frame_pointer() == registers.stack_pointer() {
            &Step::ByFramePointer
        } else {
            &self.padded
        }
    }
}

/// The step in a PLT. A stub only jumps, but for lazy binding pushes an index and jumps directly.
pub fn in_stub(elf: &Elf, stubs: &ElfSection, address: u64) -> Step {
    if stubs.name == ".plt" && address - stubs.addresses.start < 16 {
        return Step::Unknown;
    }
    let has_pushed = matches!(code_at(elf, address, 2)[..], [0xe9, _] | [0xf2, 0xe9]);
    let rule = after_pushing(if has_pushed { 8 } else { 0 });
    Step::By(if is_i386(elf) { rule.narrowed() } else { rule })
}

/// Whether rbp is cleared just before `call`, which is how the ABI marks a thread's first frame.
pub fn begins_thread(elf: &Elf, call: u64) -> bool {
    let before = code_at(elf, call.saturating_sub(THREAD_START_BYTES), THREAD_START_BYTES);
    before.windows(2).any(|bytes| bytes == CLEAR_FRAME_POINTER)
}

/// The rule in a signal trampoline.
pub fn signal_rule() -> Rule {
    Rule::signal_frame(CONTEXT_OFFSET, CONTEXT_REGISTERS)
}

/// Recognizes a signal trampoline, or the end of `clone`, by its instructions.
pub fn recognize(
    elf: &Elf,
    address: u64,
    gap_start: u64,
    described: impl Fn(u64) -> Option<Step>,
) -> Option<Step> {
    // musl's signal trampoline. A caller's address is the byte before the trampoline.
    let around = code_at(elf, address.saturating_sub(7), 8 + RT_SIGRETURN.len() as u64);
    if around.windows(RT_SIGRETURN.len()).any(|bytes| bytes == RT_SIGRETURN) {
        return Some(Step::By(signal_rule()));
    }
    let is_in_clone = address.saturating_sub(gap_start) < CLONE_TAIL_BYTES
        && code_at(elf, gap_start, 2) == SYSCALL;
    is_in_clone.then(|| described(gap_start.wrapping_sub(1)).unwrap_or(Step::Unknown))
}

pub fn sets_frame_pointer(code: &[u8]) -> bool {
    (0..code.len()).any(|at| is_prologue(&code[at..]))
}

/// Whether code begins by setting up a frame pointer. crtbegin's `__do_global_dtors_aux`, known by
/// its call and `movb`, is excluded because it precedes every program's own code.
fn is_prologue(code: &[u8]) -> bool {
    let rest = PROLOGUES.iter().find_map(|prologue| code.strip_prefix(*prologue));
    rest.is_some_and(|rest| !matches!(rest, [0xe8, _, _, _, _, 0xc6, 0x05, ..]))
}
