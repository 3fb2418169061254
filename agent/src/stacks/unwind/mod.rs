//! Walks a sample's stack from its innermost frame outwards.

// Both architectures are compiled everywhere, so that any machine checks them.
#[cfg_attr(not(target_arch = "aarch64"), expect(dead_code))]
mod aarch64;
mod depth;
mod rule;
mod shortcuts;
mod tables;
mod undescribed;
#[cfg_attr(not(target_arch = "x86_64"), expect(dead_code))]
mod x86_64;

use fleetprof_shared::batch::{StackStatus, Tid};
use fleetprof_shared::plan::StackMode;

pub use depth::{StackTops, ThreadStarts};
pub use tables::UnwindTables;

use super::address_space::Place;
use super::modules::{ANONYMOUS, KERNEL, Modules, UNKNOWN};
use super::names::{KernelNames, Notes};
use super::process::Process;
use crate::perf::{Registers, StackSample};
#[cfg(target_arch = "aarch64")]
use aarch64 as arch;
use rule::{Failure, Rule, StackCopy, Step};
use shortcuts::Shortcuts;
#[cfg(target_arch = "x86_64")]
use x86_64 as arch;

/// More than fit in the largest stack copy, so only a loop in corrupt tables gets here.
const MOST_FRAMES: usize = 8192;

/// An address further than this above the stack pointer is taken for garbage.
const LARGEST_STACK: u64 = 1 << 30;

/// An interrupted frame further than this from its handler is on another stack.
const LARGEST_SIGNAL_FRAME: u64 = 32 << 10;

pub struct Unwinder {
    mode: StackMode,
    /// Innermost first. There is always at least one.
    pub places: Vec<Place>,
    /// A frame pointer was followed through a file's code that has no tables.
    has_guessed: bool,
    kernel: KernelNames,
    steps: OtherSteps,
    shortcuts: Shortcuts,
}

/// The steps that are in no binary's tables.
struct OtherSteps {
    frame_pointer: Rule,
    trampolines: arch::Trampolines,
}

/// What one walk has to hand.
pub struct Walk<'a> {
    pub sample: &'a StackSample,
    pub tid: Tid,
    pub process: &'a mut Process,
    pub modules: &'a mut Modules,
    pub notes: &'a mut Notes,
}

impl Unwinder {
    pub fn new(mode: StackMode) -> Self {
        let steps = OtherSteps {
            frame_pointer: arch::frame_pointer_rule(),
            trampolines: arch::Trampolines::new(),
        };
        let (places, kernel, shortcuts) = Default::default();
        Self { mode, places, has_guessed: false, kernel, steps, shortcuts }
    }

    pub fn unwind(&mut self, mut walk: Walk<'_>) -> StackStatus {
        let sample = walk.sample;
        self.places.clear();
        self.has_guessed = false;
        for address in call_sites(&sample.kernel_chain) {
            let place = self.kernel.place(address, walk.modules, &mut walk.notes.warnings);
            if place != KERNEL || self.places.last() != Some(&KERNEL) {
                self.places.push(place);
            }
        }
        let status = match (self.mode, sample.registers) {
            (StackMode::None, _) => {
                self.follow_chain(&mut walk);
                StackStatus::LeafOnly
            }
            // A kernel thread has no user side.
            _ if sample.user_chain.is_empty() && walk.process.is_kernel_thread => {
                StackStatus::Complete
            }
            // Inside `exec` the registers are still those of the program before.
            _ if walk.process.is_starting(sample) => StackStatus::Broken,
            (StackMode::Dwarf, Some(registers)) => match self.follow_tables(registers, &mut walk) {
                StackStatus::Complete if self.has_guessed => StackStatus::Doubtful,
                status => status,
            },
            _ if self.follow_chain(&mut walk) => StackStatus::Doubtful,
            _ => StackStatus::Broken,
        };
        if self.places.is_empty() {
            self.places.push(UNKNOWN);
        }
        status
    }

    /// Returns whether there was any user frame.
    fn follow_chain(&mut self, walk: &mut Walk<'_>) -> bool {
        let before = self.places.len();
        let found = call_sites(&walk.sample.user_chain).map_while(|address| walk.locate(address));
        self.places.extend(found.map(|(place, _)| place));
        self.places.len() > before
    }

    fn follow_tables(&mut self, mut registers: Registers, walk: &mut Walk<'_>) -> StackStatus {
        let stack = StackCopy { start: registers.stack_pointer(), bytes: &walk.sample.stack };
        let mut address = registers.instruction_pointer();
        let mut is_stack_pointer_lost = false;
        while let Some((place, kind)) =
            walk.locate(address).filter(|_| self.places.len() < MOST_FRAMES)
        {
            self.places.push(place);
            let is_in_file = matches!(kind, Kind::File | Kind::FileWithJit);
            if is_in_file
                && !is_stack_pointer_lost
                && self.shortcuts.step(place, &mut registers, stack)
            {
                address = registers.instruction_pointer().wrapping_sub(1);
                continue;
            }
            let (rule, is_guess) = match self.steps.choose(place, kind, &registers, walk.modules) {
                Step::Outermost => {
                    walk.process.stack_tops.note(walk.tid, registers.stack_pointer());
                    if !self.has_guessed {
                        walk.process.thread_starts.note(&self.places);
                    }
                    return StackStatus::Complete;
                }
                Step::By(rule) => (rule, false),
                Step::ByFramePointer => (&self.steps.frame_pointer, true),
                Step::Unknown => return StackStatus::Broken,
            };
            if is_in_file && !is_guess {
                self.shortcuts.note(place, rule);
            }
            self.has_guessed |= is_guess && kind == Kind::File;
            if std::mem::replace(&mut is_stack_pointer_lost, rule.loses_stack_pointer) {
                let Some(found) = rule.find_stack_pointer(&registers) else {
                    return StackStatus::Broken;
                };
                registers.set(Registers::STACK, found);
            }
            let caller = match rule.caller(&registers, stack) {
                Ok(caller) => caller,
                // The kernel's copy also ends at a page that was never touched, as in a large array.
                Err(Failure::Unreadable(wanted))
                    if wanted.wrapping_sub(stack.start) < LARGEST_STACK
                        && (!is_guess || walk.sample.stack_is_cut) =>
                {
                    return match rule.keeps_frame_pointer() {
                        true => self.splice(registers, stack, walk),
                        false => StackStatus::Truncated,
                    };
                }
                Err(_) => return StackStatus::Broken,
            };
            let growth = caller.stack_pointer().wrapping_sub(registers.stack_pointer());
            address = caller.instruction_pointer();
            if rule.is_signal {
                // The handler returns to the trampoline's first byte, which no call precedes.
                if let Some(place) =
                    self.places.last_mut().filter(|_| registers.stack_pointer() != stack.start)
                {
                    place.offset.0 += 1;
                }
                if growth > LARGEST_SIGNAL_FRAME {
                    self.places.extend(walk.locate(address).map(|(place, _)| place));
                    return StackStatus::Broken;
                }
            } else if growth > LARGEST_STACK || (growth == 0 && caller == registers) {
                return StackStatus::Broken;
            } else {
                // The return address may be the first byte of the next function.
                address = address.wrapping_sub(1);
            }
            registers = caller;
        }
        StackStatus::Broken
    }

    /// Goes on past the copy with the kernel's chain, from a frame that keeps a frame pointer and
    /// for as long as the tables say that each caller does too. So no caller is ever skipped.
    fn splice(
        &mut self,
        registers: Registers,
        stack: StackCopy<'_>,
        walk: &mut Walk<'_>,
    ) -> StackStatus {
        let chain = &walk.sample.user_chain;
        let first = walk.sample.registers.map(|start| start.frame_pointer());
        let mut links = std::iter::successors(first, |at| stack.word(*at).ok()).take(chain.len());
        let Some(link) = links.position(|at| at == registers.frame_pointer()) else {
            return StackStatus::Truncated;
        };
        for address in call_sites(chain).skip(link + 1) {
            let Some((place, kind)) = walk.locate(address) else { break };
            self.places.push(place);
            match self.steps.choose(place, kind, &Registers::default(), walk.modules) {
                Step::Outermost => return StackStatus::Complete,
                Step::By(rule) if rule.keeps_frame_pointer() => {}
                Step::ByFramePointer if kind != Kind::Trampoline => {
                    self.has_guessed |= kind == Kind::File
                }
                _ => break,
            }
        }
        match walk.process.thread_starts.complete(&mut self.places) {
            true => StackStatus::Complete,
            false => StackStatus::Truncated,
        }
    }
}

/// For a caller, the last byte of its call.
fn call_sites(chain: &[u64]) -> impl Iterator<Item = u64> {
    chain.iter().enumerate().map(|(depth, address)| address.wrapping_sub(u64::from(depth > 0)))
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Kind {
    File,
    /// In a process with a JIT, whose built-in code keeps frame pointers and has no tables.
    FileWithJit,
    Generated,
    Trampoline,
}

impl Walk<'_> {
    fn locate(&mut self, address: u64) -> Option<(Place, Kind)> {
        let address = arch::without_signature(address);
        let place = self.process.space.find(address)?;
        if place.module != ANONYMOUS {
            return Some((
                place,
                if self.process.has_jit_map() { Kind::FileWithJit } else { Kind::File },
            ));
        }
        let (place, is_trampoline) =
            self.process.generated().borrow_mut().place(address, self.modules);
        Some((place, if is_trampoline { Kind::Trampoline } else { Kind::Generated }))
    }
}

impl OtherSteps {
    fn choose<'a>(
        &'a self,
        place: Place,
        kind: Kind,
        registers: &Registers,
        modules: &'a mut Modules,
    ) -> &'a Step {
        match kind {
            Kind::Generated => &Step::ByFramePointer,
            Kind::Trampoline => self.trampolines.step(place.offset, registers),
            Kind::File | Kind::FileWithJit => {
                match modules.tables(place.module).map(|tables| tables.step_at(place.offset)) {
                    Some(Step::Unknown) if kind == Kind::FileWithJit => &Step::ByFramePointer,
                    step => step.unwrap_or(&Step::Unknown),
                }
            }
        }
    }
}
