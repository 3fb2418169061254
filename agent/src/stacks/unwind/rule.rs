//! How to get from one frame to its caller.

use fleetprof_shared::elf::{Bytes, CallFrames, FrameSection};
use gimli::{
    CfaRule, Encoding, EvaluationResult, Expression, Location, RegisterRule, UnwindContext,
    UnwindExpression, Value,
};

use crate::perf::{Register, Registers};

/// Real expressions take a dozen steps. Only a corrupt one loops.
const MOST_STEPS: u32 = 100;

const ENCODING: Encoding = Encoding { address_size: 8, format: gimli::Format::Dwarf32, version: 4 };

/// The part of the stack that was copied.
#[derive(Clone, Copy)]
pub struct StackCopy<'a> {
    pub start: u64,
    pub bytes: &'a [u8],
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Failure {
    /// This address is not in the copy.
    Unreadable(u64),
    Nonsense,
}

impl StackCopy<'_> {
    pub fn word(&self, address: u64) -> Result<u64, Failure> {
        let rest = self.bytes.get(address.wrapping_sub(self.start) as usize..);
        let word = rest.and_then(<[u8]>::first_chunk).ok_or(Failure::Unreadable(address))?;
        Ok(u64::from_ne_bytes(*word))
    }
}

#[derive(Clone, Debug, PartialEq)]
enum Base {
    Offset(Register, i64),
    Computed(Expression<Bytes>),
}

/// Where a caller's register is. Offsets are from the frame's base.
#[derive(Clone, Debug, PartialEq)]
enum Saved {
    At(i64),
    Is(i64),
    In(Register),
    AtComputed(Expression<Bytes>),
    IsComputed(Expression<Bytes>),
}

#[derive(Clone, Debug, PartialEq)]
pub struct Rule {
    base: Base,
    saved: Box<[(Register, Saved)]>,
    /// The caller was interrupted, so its address is not that after a call.
    pub is_signal: bool,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Step {
    /// A thread begins here.
    Outermost,
    By(Rule),
    /// No table describes it, but the code around it keeps frame pointers.
    ByFramePointer,
    Unknown,
}

impl Rule {
    /// The caller's stack pointer is `base` plus `offset`, with the return address just below it.
    pub fn simple(base: Register, offset: i64, has_pushed_frame_pointer: bool) -> Self {
        let frame_pointer = has_pushed_frame_pointer.then_some((Registers::FRAME, Saved::At(-16)));
        let saved = [(Registers::INSTRUCTION, Saved::At(-8))].into_iter().chain(frame_pointer);
        Self { base: Base::Offset(base, offset), saved: saved.collect(), is_signal: false }
    }

    pub fn frame_pointer() -> Self {
        Self::simple(Registers::FRAME, 16, true)
    }

    /// The kernel has put these registers one after another, this far above the stack pointer.
    pub fn signal_frame(offset: i64, registers: &[u16]) -> Self {
        let saved =
            registers.iter().zip(0..).map(|(&at, slot)| (Register(at), Saved::At(8 * slot)));
        Self {
            base: Base::Offset(Registers::STACK, offset),
            saved: saved.collect(),
            is_signal: true,
        }
    }

    pub fn keeps_frame_pointer(&self) -> bool {
        self.base == Base::Offset(Registers::FRAME, 16)
    }

    pub fn caller(
        &self,
        registers: &Registers,
        stack: StackCopy<'_>,
    ) -> Result<Registers, Failure> {
        let own = |register| registers.get(register).ok_or(Failure::Nonsense);
        let base = match &self.base {
            Base::Offset(register, offset) => own(*register)?.wrapping_add_signed(*offset),
            Base::Computed(expression) => evaluate(expression, None, registers, stack)?,
        };
        let mut caller = *registers;
        caller.set(Registers::STACK, base);
        for (register, saved) in &self.saved {
            let computed = |expression| evaluate(expression, Some(base), registers, stack);
            let value = match saved {
                Saved::At(offset) => stack.word(base.wrapping_add_signed(*offset)),
                Saved::Is(offset) => Ok(base.wrapping_add_signed(*offset)),
                Saved::In(other) => own(*other),
                Saved::AtComputed(expression) => computed(expression).and_then(|at| stack.word(at)),
                Saved::IsComputed(expression) => computed(expression),
            };
            match value {
                Ok(value) => caller.set(*register, value),
                Err(failure) if *register == Registers::INSTRUCTION => return Err(failure),
                // In an epilogue the tables still say that a popped register is on the stack.
                Err(_) => {}
            }
        }
        Ok(caller)
    }
}

impl Step {
    /// `None` if the tables do not cover the address.
    pub fn from_tables(frames: &CallFrames, address: u64) -> Option<Self> {
        let (entry, mut context) = (frames.entry_for(address)?, UnwindContext::new());
        let row = match &frames.section {
            FrameSection::Eh(section) => {
                entry.unwind_info_for_address(section, &frames.bases, &mut context, address)
            }
            FrameSection::Debug(section) => {
                entry.unwind_info_for_address(section, &frames.bases, &mut context, address)
            }
        };
        let row = row.ok()?;
        if matches!(row.register(Registers::INSTRUCTION), None | Some(RegisterRule::Undefined)) {
            return Some(Self::Outermost);
        }
        let load = |expression: &UnwindExpression<usize>| match &frames.section {
            FrameSection::Eh(section) => expression.get(section).ok(),
            FrameSection::Debug(section) => expression.get(section).ok(),
        };
        let saved = row.registers().filter_map(|(register, rule)| {
            let saved = match rule {
                RegisterRule::Offset(offset) => Saved::At(*offset),
                RegisterRule::ValOffset(offset) => Saved::Is(*offset),
                RegisterRule::Register(other) => Saved::In(*other),
                RegisterRule::Expression(expression) => Saved::AtComputed(load(expression)?),
                RegisterRule::ValExpression(expression) => Saved::IsComputed(load(expression)?),
                _ => return None,
            };
            Some((*register, saved))
        });
        let base = match row.cfa() {
            CfaRule::RegisterAndOffset { register, offset } => Base::Offset(*register, *offset),
            CfaRule::Expression(expression) => Base::Computed(load(expression)?),
        };
        Some(Self::By(Rule {
            base,
            saved: saved.collect(),
            is_signal: entry.is_signal_trampoline(),
        }))
    }
}

fn evaluate(
    expression: &Expression<Bytes>,
    base: Option<u64>,
    registers: &Registers,
    stack: StackCopy<'_>,
) -> Result<u64, Failure> {
    let mut evaluation = expression.clone().evaluation(ENCODING);
    evaluation.set_max_iterations(MOST_STEPS);
    base.into_iter().for_each(|base| evaluation.set_initial_value(base));
    let mut state = evaluation.evaluate();
    loop {
        state = match state.map_err(|_| Failure::Nonsense)? {
            EvaluationResult::Complete => break,
            EvaluationResult::RequiresRegister { register, .. } => {
                let value = registers.get(register).ok_or(Failure::Nonsense)?;
                evaluation.resume_with_register(Value::Generic(value))
            }
            EvaluationResult::RequiresMemory { address, size: 8, .. } => {
                evaluation.resume_with_memory(Value::Generic(stack.word(address)?))
            }
            _ => return Err(Failure::Nonsense),
        };
    }
    match evaluation.as_result().first().map(|piece| &piece.location) {
        Some(Location::Address { address }) => Ok(*address),
        _ => Err(Failure::Nonsense),
    }
}
