//! Proves from a loop's instructions that its thread cannot leave it, or that it moves data. A long
//! computation and an endless loop give the same stacks, as do a long copy and a spinning wait. In
//! doubt, it proves nothing.

use fleetprof_core::batch::LoopKind;
use iced_x86::{FlowControl, Instruction, Mnemonic, Register, UsedMemory};
use rustc_hash::{FxHashMap, FxHashSet};

use super::effects::{Effects, is_local, may_overlap};
use super::instructions::{Flow, MAX_INSTRUCTIONS, decode};
use crate::rules::code::CodeReader;

/// How far before a branch its condition may be computed.
const MAX_CONDITION_STEPS: usize = 32;

const PRESERVED: [Register; 7] = {
    use Register::*;
    [RBX, RBP, RSP, R12, R13, R14, R15]
};

const STEPS: [Mnemonic; 4] = [Mnemonic::Add, Mnemonic::Sub, Mnemonic::Inc, Mnemonic::Lea];

/// Instructions whose result does not follow from their operands.
const UNPREDICTABLE: [Mnemonic; 6] = {
    use Mnemonic::*;
    [Rdtsc, Rdtscp, Rdrand, Rdseed, Rdpmc, Rdpid]
};

struct Node {
    instruction: Instruction,
    flow: Flow,
    next: Vec<u64>,
    effects: Effects,
    /// It calls a function that has a loop of its own.
    calls_loop: bool,
}

#[derive(Default)]
struct Callee {
    /// Those outside its own frame.
    stores: Vec<UsedMemory>,
    has_loop: bool,
}

pub struct LoopProver<'a, 'c> {
    pub code: &'a mut CodeReader<'c>,
    /// Whether the call with this return address can only compute or sleep, though it is indirect.
    pub is_harmless: &'a dyn Fn(&mut CodeReader<'_>, u64) -> bool,
}

/// A proven loop, with the addresses of its instructions.
pub struct ProvenLoop {
    pub kind: LoopKind,
    pub addresses: FxHashSet<u64>,
}

impl LoopProver<'_, '_> {
    /// Examines the loop around the instruction at `start`.
    pub fn prove(&mut self, start: u64) -> Option<ProvenLoop> {
        let (first, _) = decode(self.code, start);
        if first.has_rep_prefix() && first.is_string_instruction() {
            return Some(ProvenLoop {
                kind: LoopKind::Sweep,
                addresses: FxHashSet::from_iter([start]),
            });
        }
        let mut nodes = self.explore(start)?;
        let mut before = FxHashMap::<u64, Vec<u64>>::default();
        for (address, node) in &nodes {
            node.next.iter().for_each(|next| before.entry(*next).or_default().push(*address));
        }
        let (mut addresses, mut waiting) = (FxHashSet::default(), before.get(&start)?.clone());
        while let Some(address) = waiting.pop() {
            waiting.extend(
                before.get(&address).filter(|_| addresses.insert(address)).into_iter().flatten(),
            );
        }
        nodes.retain(|address, _| addresses.contains(address));
        before.values_mut().for_each(|all| all.retain(|address| addresses.contains(address)));
        let body = LoopBody { nodes: &nodes, before: &before };
        let leaves = |node: &&Node| node.next.iter().any(|next| !addresses.contains(next));
        let mut kind = LoopKind::Endless;
        for exit in nodes.values().filter(leaves) {
            match body.condition_reads_memory(exit).filter(|_| body.passes_each_turn(exit)) {
                Some(true) => kind = LoopKind::OnFlag,
                Some(false) => {}
                None => {
                    return body.is_sweep().then(|| ProvenLoop {
                        kind: LoopKind::Sweep,
                        addresses: addresses.clone(),
                    });
                }
            }
        }
        Some(ProvenLoop { kind, addresses })
    }

    /// The instructions that follow `start`. Whatever could act on the outside has no successor.
    fn explore(&mut self, start: u64) -> Option<FxHashMap<u64, Node>> {
        let (mut nodes, mut waiting) = (FxHashMap::default(), vec![start]);
        while let Some(address) = waiting.pop() {
            if nodes.contains_key(&address) {
                continue;
            }
            (nodes.len() < MAX_INSTRUCTIONS).then_some(())?;
            let (instruction, flow) = decode(self.code, address);
            let (mut next, mut effects) =
                (successors(&instruction, flow), Effects::of(&instruction));
            let mut calls_loop = false;
            if flow == Flow::Call {
                let callee = self.examine_call(&instruction);
                next.retain(|_| callee.is_some());
                let Callee { stores, has_loop } = callee.unwrap_or_default();
                (effects, calls_loop) = (Effects { stores, ..Effects::default() }, has_loop);
            }
            waiting.extend(&next);
            nodes.insert(address, Node { instruction, flow, next, effects, calls_loop });
        }
        Some(nodes)
    }

    /// `None` if the callee may do more than compute.
    fn examine_call(&mut self, call: &Instruction) -> Option<Callee> {
        let (mut callee, mut seen) = (Callee::default(), FxHashSet::default());
        let (mut waiting, mut calls) = (Vec::new(), vec![*call]);
        while let Some(call) = calls.pop() {
            if !(self.is_harmless)(self.code, call.next_ip()) {
                waiting.push(call.is_call_near().then(|| call.near_branch_target())?);
            }
            while let Some(address) = waiting.pop() {
                if !seen.insert(address) {
                    // Paths that only join count too, and so does recursion.
                    callee.has_loop = true;
                    continue;
                }
                let (instruction, flow) = decode(self.code, address);
                let next = successors(&instruction, flow);
                (seen.len() < MAX_INSTRUCTIONS / 10 && (!next.is_empty() || flow == Flow::Return))
                    .then_some(())?;
                calls.extend((flow == Flow::Call).then_some(instruction));
                callee
                    .stores
                    .extend(Effects::of(&instruction).stores.iter().filter(|at| !is_local(at)));
                waiting.extend(next);
            }
        }
        Some(callee)
    }
}

fn successors(instruction: &Instruction, flow: Flow) -> Vec<u64> {
    // A system call is a call to the decoder, and no `Flow::Call`.
    let enters_kernel =
        matches!(instruction.flow_control(), FlowControl::Call | FlowControl::Interrupt);
    match flow {
        Flow::Next if enters_kernel => Vec::new(),
        Flow::Next | Flow::Call => vec![instruction.next_ip()],
        Flow::Jump(target) => vec![target],
        Flow::Branch(target) => vec![instruction.next_ip(), target],
        Flow::IndirectJump | Flow::Return | Flow::Stop => Vec::new(),
    }
}

struct LoopBody<'a> {
    nodes: &'a FxHashMap<u64, Node>,
    before: &'a FxHashMap<u64, Vec<u64>>,
}

impl LoopBody<'_> {
    fn is_written(&self, register: Register) -> bool {
        let writes = |node: &Node| {
            node.effects.writes.contains(&register)
                || (node.flow == Flow::Call && !PRESERVED.contains(&register))
        };
        self.nodes.values().any(writes)
    }

    /// Whether no cycle avoids `exit`. Otherwise the thread may only not have come to it yet.
    fn passes_each_turn(&self, exit: &Node) -> bool {
        let mut entries = FxHashMap::from_iter(
            self.nodes.keys().map(|address| (*address, self.before[address].len())),
        );
        entries.remove(&exit.instruction.ip());
        let mut waiting = exit.next.clone();
        while let Some(address) = waiting.pop() {
            let Some(count) = entries.get_mut(&address) else { continue };
            *count -= 1;
            if *count == 0 {
                entries.remove(&address);
                waiting.extend(&self.nodes[&address].next);
            }
        }
        entries.is_empty() && self.nodes.values().all(|node| !node.calls_loop)
    }

    /// Whether it makes no call, and stores through a register that it only ever advances.
    fn is_sweep(&self) -> bool {
        let advances = |register: &Register| {
            let mut writers = self
                .nodes
                .values()
                .filter(|node| node.effects.writes.contains(register))
                .peekable();
            writers.peek().is_some()
                && writers.all(|node| {
                    STEPS.contains(&node.instruction.mnemonic())
                        && node.effects.loads.is_empty()
                        && node.effects.reads.contains(register)
                })
        };
        let stores = self
            .nodes
            .values()
            .flat_map(|node| &node.effects.stores)
            .filter(|at| at.base() != Register::RSP);
        let mut registers =
            stores.flat_map(|at| [at.base(), at.index()].map(Register::full_register));
        self.nodes.values().all(|node| node.flow != Flow::Call)
            && registers.any(|register| advances(&register))
    }

    /// Follows a branch's condition back to its inputs. `None` if the loop may change any of them.
    fn condition_reads_memory(&self, branch: &Node) -> Option<bool> {
        let (mut registers, mut flags) =
            (branch.effects.reads.clone(), branch.instruction.rflags_read());
        let (mut node, mut reads_memory) = (branch, false);
        for _ in 0..MAX_CONDITION_STEPS {
            registers.retain(|register| self.is_written(*register));
            if flags == 0 && registers.is_empty() {
                return Some(reads_memory);
            }
            let [previous] = self.before.get(&node.instruction.ip())?[..] else { return None };
            node = self.nodes.get(&previous).filter(|node| node.flow != Flow::Call)?;
            let Node { instruction, effects, .. } = node;
            let is_input = instruction.rflags_modified() & flags != 0
                || effects.writes.iter().any(|written| registers.contains(written));
            if !is_input {
                continue;
            }
            let mut stores = self.nodes.values().flat_map(|node| &node.effects.stores);
            let is_stored =
                stores.any(|store| effects.loads.iter().any(|load| may_overlap(load, store)));
            // The decoder does not follow values through the x87 stack.
            let is_x87 = effects.reads.iter().any(|register| register.is_st());
            (!is_stored && !is_x87 && !UNPREDICTABLE.contains(&instruction.mnemonic()))
                .then_some(())?;
            registers.retain(|register| !effects.writes.contains(register));
            registers.extend(&effects.reads);
            flags = flags & !instruction.rflags_modified() | instruction.rflags_read();
            reads_memory |= !effects.loads.is_empty();
        }
        None
    }
}
