//! Finds out whether a thread's stacks lie in a loop of a known kind.

use std::os::unix::fs::FileExt;

use fleetprof_core::batch::{LoopKind, Pid, Tid};

use super::{StackBuilder, UnwoundStack};
use crate::itt::IttHooks;
use crate::registers::IS_X86;
use crate::rules::CodeReader;
use crate::rules::x86_64::{LoopProver, ProvenLoop, pointer_called};

/// How many frames are tried, from the innermost.
const MAX_DEPTH: usize = 6;

impl<I: IttHooks> StackBuilder<I> {
    /// `stacks` has each sighting, with a usual one first. `sleeps` says that this one is a sleep.
    pub fn loop_kind(
        &mut self,
        (pid, tid): (Pid, Tid),
        stacks: &[&UnwoundStack],
        sleeps: bool,
    ) -> Option<LoopKind> {
        let memory = IS_X86.then(|| self.host.open_memory(pid, tid))??;
        let space = &self.processes.find(pid)?.space;
        // The address at which each frame goes on. A caller's location is in its call.
        let addresses = |stack: &UnwoundStack| {
            let found = stack.locations.iter().filter_map(|at| space.address_of(*at));
            Vec::from_iter(found.enumerate().map(|(depth, at)| at + u64::from(depth > 0)))
        };
        let all = Vec::from_iter(stacks.iter().map(|stack| addresses(stack)));
        let (first, module_of) =
            (all.first()?, |address: u64| space.find(address).map(|at| at.module));
        let sleep = first.iter().find(|at| sleeps && module_of(**at) != module_of(first[0]));
        let regions = self.host.memory_map(pid, tid)?.regions;
        let is_mathematics = |address: u64| {
            let mut mappings = regions.iter().map(|region| &region.mapping);
            let mapping = mappings.find(|mapping| (mapping.start..mapping.end).contains(&address));
            let name = mapping.and_then(|mapping| mapping.path.file_name()?.to_str());
            name.is_some_and(|name| name.starts_with("libm.") || name.starts_with("libm-"))
        };
        let is_harmless = |code: &mut CodeReader<'_>, after: u64| {
            let mut word = [0; 8];
            sleep == Some(&after)
                || pointer_called(code, after).is_some_and(|pointer| {
                    memory.read_exact_at(&mut word, pointer).is_ok()
                        && is_mathematics(u64::from_ne_bytes(word))
                })
        };
        let code = &mut CodeReader::of_memory(&memory, false);
        let mut prover = LoopProver { code, is_harmless: &is_harmless };
        let stays_in = |found: &ProvenLoop, depth: usize| {
            all.iter()
                .filter(|stack| stack.iter().take(depth).any(|at| found.addresses.contains(at)))
                .count()
        };
        // A flag may have been set and cleared again, which any stack outside the loop shows.
        let holds = |found: &ProvenLoop| match found.kind {
            LoopKind::Endless => true,
            LoopKind::OnFlag => stays_in(found, usize::MAX) == all.len(),
            LoopKind::Sweep => stays_in(found, 1) * 2 > all.len(),
        };
        let proven = first.iter().take(MAX_DEPTH).filter_map(|start| prover.prove(*start));
        proven.filter(holds).map(|found| found.kind).min()
    }
}
