//! One node's counts and warnings, for its row in `nodes`.

use std::collections::BTreeSet;

use fleetprof_results::tables::NodeRow;
use fleetprof_shared::batch::{Batch, Loss, Module, STACK_SIZES, StackStatus};

use super::names::{BinaryId, Names};
use super::runtimes::{RuntimeTally, Runtimes};
use super::stacks::Traits;

const MOST_WARNINGS: usize = 1000;

pub struct Tally {
    pub row: NodeRow,
    pub binaries: BTreeSet<BinaryId>,
    pub warnings: BTreeSet<String>,
    cured_by_size: [u64; STACK_SIZES.len()],
    runtimes: RuntimeTally,
}

fn add(total: &mut i64, count: u64) {
    *total = total.saturating_add_unsigned(count);
}

impl Tally {
    pub fn new(row: NodeRow) -> Self {
        Self {
            row,
            binaries: BTreeSet::new(),
            warnings: BTreeSet::new(),
            cured_by_size: Default::default(),
            runtimes: RuntimeTally::default(),
        }
    }

    pub fn add_batch(&mut self, Batch { account, modules, .. }: &Batch) {
        let row = &mut self.row;
        add(&mut row.agent_cpu_ns, account.agent_cpu_ns);
        add(&mut row.exited_threads, account.exits);
        for &(loss, count) in &account.losses {
            match loss {
                Loss::Ring | Loss::Queue | Loss::Spool => add(&mut row.lost_samples, count),
                Loss::Sideband => add(&mut row.lost_sideband, count),
                Loss::Throttle => add(&mut row.throttles, count),
                Loss::Switch => add(&mut row.lost_switches, count),
                Loss::Thinned => add(&mut row.thinned_waits, count),
                Loss::Spared => add(&mut row.thinned_samples, count),
            }
        }
        for &(cpu, count) in &account.ring_losses {
            let by_cpu = &mut row.lost_samples_by_cpu;
            by_cpu.resize(by_cpu.len().max(usize::from(cpu) + 1), 0);
            add(&mut by_cpu[usize::from(cpu)], count);
        }
        for (total, count) in self.cured_by_size.iter_mut().zip(account.cured_by_size) {
            *total = total.saturating_add(count);
        }
        self.warnings.extend(account.warnings.iter().cloned());
        for module in modules {
            if let Module::Binary(binary) = module {
                self.warnings.extend(binary.warnings.iter().cloned());
            }
        }
        while self.warnings.len() > MOST_WARNINGS {
            self.warnings.pop_last();
        }
    }

    pub fn add_sample(&mut self, stack: Traits, of_process: Runtimes) {
        self.row.samples += 1;
        self.row.truncated_samples += i64::from(stack.status == StackStatus::Truncated);
        self.row.broken_samples += i64::from(stack.status == StackStatus::Broken);
        self.row.doubtful_samples += i64::from(stack.status == StackStatus::Doubtful);
        self.row.stackless_samples += i64::from(stack.status == StackStatus::Unknown);
        self.row.unnamed_samples += i64::from(stack.leaf_is_unnamed);
        self.runtimes.add(stack.runtimes | of_process);
    }

    /// Call once every sample has been added.
    pub fn close(&mut self, names: &Names) {
        self.warnings.extend(self.binaries.iter().flat_map(|binary| names.warnings(*binary)));
        self.warnings.extend(self.runtimes.hints(self.row.samples).map(str::to_owned));
        self.row.suggested_stack_bytes =
            suggested_size(self.cured_by_size, self.row.truncated_samples);
    }
}

/// The least size that cures nine in ten of the stacks that any size cures, if those are many.
fn suggested_size(cured_by_size: [u64; STACK_SIZES.len()], truncated: i64) -> Option<i64> {
    let (curable, mut cured) = (cured_by_size.iter().map(|count| *count as f64).sum::<f64>(), 0.0);
    let is_enough = |(_, count): &(u32, u64)| {
        cured += *count as f64;
        cured >= 0.9 * curable
    };
    let (size, _) = STACK_SIZES.into_iter().zip(cured_by_size).find(is_enough)?;
    (truncated > 0 && curable >= 0.1 * truncated as f64).then_some(size.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_suggested_only_if_it_would_help() {
        assert_eq!(suggested_size([0, 0, 80, 15, 0, 5], 100), Some(32 << 10));
        assert_eq!(suggested_size([0, 0, 2, 0, 0, 0], 100), None);
        assert_eq!(suggested_size([0; 6], 0), None);
    }
}
