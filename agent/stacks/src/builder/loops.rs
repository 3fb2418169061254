//! Finds out whether a thread's stacks lie in a loop that it cannot leave.

use std::os::unix::fs::FileExt;

use fleetprof_core::batch::{ClosedLoop, Pid, Tid};

use super::{StackBuilder, UnwoundStack};
use crate::itt::IttHooks;
use crate::registers::IS_X86;
use crate::rules::CodeReader;
use crate::rules::x86_64::{LoopProver, pointer_called};

/// How many frames are tried, from the innermost.
const MAX_DEPTH: usize = 6;

impl<I: IttHooks> StackBuilder<I> {
    /// `sleeps` says that the first of `stacks` is blocked in a sleep.
    pub fn closed_loop(
        &mut self,
        (pid, tid): (Pid, Tid),
        stacks: &[&UnwoundStack],
        sleeps: bool,
    ) -> Option<ClosedLoop> {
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
        let mut proven = first.iter().take(MAX_DEPTH).filter_map(|start| prover.prove(*start));
        // A flag may have been set and cleared again, which any stack outside the loop shows.
        let found = proven.find(|found| {
            found.kind == ClosedLoop::Endless
                || all.iter().all(|stack| stack.iter().any(|at| found.addresses.contains(at)))
        });
        found.map(|found| found.kind)
    }
}
