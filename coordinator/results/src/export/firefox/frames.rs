//! Frames that have their names already, and belong to a library.
//!
//! The format's writer names a frame in a library only by looking its address up, and inlined calls
//! share an address. So each library gets a symbol table with a made-up address for each function.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use fxprof_processed_profile::debugid::DebugId;
use fxprof_processed_profile::{
    CategoryColor, Frame, FrameFlags, FrameInfo, LibraryInfo, Profile, Symbol, SymbolTable,
};
use rustc_hash::FxHashMap;

use crate::samples::Stacks;
use crate::tables::KERNEL_MODULE;

/// One for each of the result's frames.
pub fn describe(stacks: &Stacks, profile: &mut Profile) -> Vec<FrameInfo> {
    let user = profile.add_category("User", CategoryColor::Yellow);
    let kernel = profile.add_category("Kernel", CategoryColor::Orange);
    let jit = profile.add_category("JIT", CategoryColor::Green);
    let mut modules = BTreeMap::<&str, BTreeSet<&str>>::new();
    for frame in &stacks.frames {
        modules.entry(&frame.module).or_default().insert(&frame.function);
    }
    let mut described = FxHashMap::default();
    for (module, functions) in modules {
        let library = profile.add_lib(library(module, &functions));
        let category = match module {
            KERNEL_MODULE => kernel,
            "[jit]" => jit,
            _ => user,
        };
        for (function, address) in functions.into_iter().zip(0..) {
            let frame = Frame::RelativeAddressFromInstructionPointer(library, address);
            let (category_pair, flags) = (category.into(), FrameFlags::empty());
            described.insert((module, function), FrameInfo { frame, category_pair, flags });
        }
    }
    stacks.frames.iter().map(|it| described[&(&*it.module, &*it.function)].clone()).collect()
}

/// It has no ID, so that no symbol server is asked about its addresses.
fn library(module: &str, functions: &BTreeSet<&str>) -> LibraryInfo {
    let symbol =
        |(name, address): (&&str, u32)| Symbol { address, size: Some(1), name: (*name).into() };
    let symbols = SymbolTable::new(functions.iter().zip(0..).map(symbol).collect());
    LibraryInfo {
        name: module.into(),
        debug_name: module.into(),
        path: module.into(),
        debug_path: module.into(),
        debug_id: DebugId::nil(),
        code_id: None,
        arch: None,
        symbol_table: Some(Arc::new(symbols)),
    }
}
