//! The kernel functions that samples fall in.

use std::sync::Arc;

use fleetprof_shared::batch::KERNEL_MODULE;
use rustc_hash::FxHashMap;

use super::kallsyms::Table;
use crate::stacks::address_space::Place;
use crate::stacks::modules::{KERNEL, Modules};

const HIDDEN: &str = "kernel functions have no names, because /proc/kallsyms hides their addresses; \
                      set kernel.kptr_restrict to 1 or less, and run as root or with CAP_SYSLOG";

#[derive(Default)]
pub struct KernelNames {
    /// Had only at the first sample in the kernel.
    table: Option<Arc<Table>>,
    places: FxHashMap<u64, Place>,
}

impl KernelNames {
    pub fn place(
        &mut self,
        address: u64,
        modules: &mut Modules,
        warnings: &mut Vec<String>,
    ) -> Place {
        *self.places.entry(address).or_insert_with(|| {
            let table = self.table.get_or_insert_with(|| {
                let table = Table::current();
                warnings.extend(table.is_empty().then(|| HIDDEN.to_owned()));
                table
            });
            table.find(address).map_or(KERNEL, |(name, offset)| {
                Place::new(modules.function(KERNEL_MODULE, &name.into()), offset)
            })
        })
    }
}
