//! Code that no unwind table covers. The few kinds that every program has are known by their
//! instructions. Anything else ends the stack, since a guessed caller may be a wrong one.

use fleetprof_shared::elf::Elf;

use super::rule::{Rule, Step};
use crate::perf::Registers;

/// The dynamic loader's start-up code lies this near to its entry point.
const START_UP_BYTES: u64 = 128;

/// glibc's `clone` ends its table at the system call, and returns within this many bytes.
const CLONE_TAIL_BYTES: u64 = 16;

/// How far back to look for a function that sets up a frame pointer.
const PROLOGUE_SEARCH_BYTES: u64 = 16 << 10;

const SYSCALL: &[u8] = b"\x0f\x05";
const RT_SIGRETURN: &[u8] = b"\x48\xc7\xc0\x0f\x00\x00\x00\x0f\x05";
const PROLOGUES: [&[u8]; 2] = [b"\x55\x48\x89\xe5", b"\x55\x48\x8b\xec"];

/// Where `ucontext_t` keeps its registers, and their DWARF numbers.
const CONTEXT_OFFSET: i64 = 40;
const CONTEXT_REGISTERS: [u16; 17] = [8, 9, 10, 11, 12, 13, 14, 15, 5, 4, 6, 3, 1, 0, 2, 7, 16];

/// `gap_start` is where the last described function before `address` ends.
pub fn step(
    elf: &Elf,
    address: u64,
    gap_start: u64,
    described: impl Fn(u64) -> Option<Step>,
) -> Step {
    let code = |start: u64, size: u64| {
        elf.loaded_bytes(start..start.saturating_add(size)).unwrap_or_default()
    };
    if let Some(stubs) = elf.stub_sections().find(|stubs| stubs.addresses.contains(&address)) {
        let in_header = stubs.name == ".plt" && address - stubs.addresses.start < 16;
        return if in_header { Step::Unknown } else { in_stub(&code(address, 2)) };
    }
    // musl's way back from a signal handler. A caller's address is the byte before it.
    let around = code(address.saturating_sub(7), 8 + RT_SIGRETURN.len() as u64);
    if around.windows(RT_SIGRETURN.len()).any(|bytes| bytes == RT_SIGRETURN) {
        return Step::By(Rule::signal_frame(CONTEXT_OFFSET, &CONTEXT_REGISTERS));
    }
    let into_gap = address.saturating_sub(gap_start);
    if into_gap < CLONE_TAIL_BYTES && code(gap_start, 2) == SYSCALL {
        return described(gap_start.wrapping_sub(1)).unwrap_or(Step::Unknown);
    }
    let segment =
        elf.identity.code.iter().map(|code| code.address).filter(|at| *at <= address).max();
    let from = (address - into_gap.min(PROLOGUE_SEARCH_BYTES)).max(segment.unwrap_or(0));
    let is_at_entry = elf.entry != 0 && address.wrapping_sub(elf.entry) < START_UP_BYTES;
    let from = if is_at_entry { from.max(elf.entry) } else { from };
    let before = code(from, address - from);
    if (0..before.len()).any(|at| is_prologue(&before[at..])) {
        Step::ByFramePointer
    } else if is_at_entry && gap_start <= elf.entry {
        Step::Outermost
    } else {
        Step::Unknown
    }
}

/// Not that of crtbegin's `__do_global_dtors_aux`, which comes before any program's own code and
/// goes on with a call and then a `movb`.
fn is_prologue(code: &[u8]) -> bool {
    let rest = PROLOGUES.iter().find_map(|prologue| code.strip_prefix(*prologue));
    rest.is_some_and(|rest| !matches!(rest, [0xe8, _, _, _, _, 0xc6, 0x05, ..]))
}

/// A stub only jumps, except that on its first call it pushes a number and then jumps directly.
fn in_stub(instruction: &[u8]) -> Step {
    let has_pushed = matches!(instruction, [0xe9, _] | [0xf2, 0xe9]);
    Step::By(Rule::simple(Registers::STACK, if has_pushed { 16 } else { 8 }, false))
}
