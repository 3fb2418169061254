//! The functions that a `[MODULE:]GLOB` means.

use std::cell::LazyCell;
use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Arc;

use fleetprof_shared::batch::FileOffset;
use fleetprof_shared::collection::{Collection, split_call_pattern};
use fleetprof_shared::elf::demangle;
use fleetprof_shared::elf::symbols::Symbols;
use fleetprof_shared::event_syntax::suggestion;
use fleetprof_shared::problem::Problem;
use glob::Pattern;

use super::binaries::{Binaries, Candidate};
use super::passage::{self, Passage};
use crate::stacks::separate_debug_file;

/// A damaged symbol may claim any size.
const LONGEST_FUNCTION: u64 = 16 << 20;

pub struct Function {
    pub name: String,
    pub module: String,
    pub file: Arc<File>,
    pub offset: FileOffset,
    length: u64,
    is_64_bit: bool,
}

impl Function {
    pub fn passage(&self) -> Passage {
        let mut code = vec![0; self.length.min(LONGEST_FUNCTION) as usize];
        match self.file.read_exact_at(&mut code, self.offset.0) {
            Ok(()) => passage::find(&code, self.is_64_bit),
            Err(_) => Passage::Entry,
        }
    }
}

#[derive(Default)]
struct Matches {
    /// One for each place, whatever its other names.
    functions: BTreeMap<(Option<(u64, u64)>, FileOffset), Function>,
    /// Of functions that are chosen at load time.
    indirect: BTreeSet<String>,
    other_names: Vec<String>,
    searched: Vec<String>,
}

/// A function that an earlier pattern has is not given again.
pub fn find<'a>(
    collection: &'a Collection,
    binaries: &Binaries<'_>,
    warnings: &mut Vec<String>,
) -> Vec<(&'a String, Result<Vec<Function>, Problem>)> {
    let (all, mut taken) = (LazyCell::new(|| binaries.all()), BTreeSet::new());
    let each = |asked: &'a String| {
        let found = matches(asked, binaries, || &all).and_then(|mut found| {
            if found.functions.is_empty() {
                return Err(found.explain_nothing(asked));
            }
            warnings.extend(found.explain_indirect());
            found.functions.retain(|place, _| !taken.contains(place));
            if taken.len() + found.functions.len() > collection.most_functions as usize {
                return Err(found.explain_excess(collection.most_functions, taken.len()));
            }
            taken.extend(found.functions.keys().copied());
            Ok(found.functions.into_values().collect())
        });
        (asked, found)
    };
    collection.calls.iter().map(each).collect()
}

fn matches<'a>(
    asked: &str,
    binaries: &Binaries<'_>,
    all: impl Fn() -> &'a Vec<Candidate>,
) -> Result<Matches, Problem> {
    let (module, glob) = split_call_pattern(asked);
    // `operator[]` is no glob, but is a name.
    let pattern = |text| {
        Pattern::new(text).or_else(|_| Pattern::new(&Pattern::escape(text))).unwrap_or_default()
    };
    let (glob, mut found) = (pattern(glob), Matches::default());
    match module {
        Some(path) if path.contains('/') => {
            let missing = || {
                Problem::usage(format!(
                    "{path} is no ELF file that the agent can read; check the path"
                ))
            };
            found.add(&binaries.at(Path::new(path)).ok_or_else(missing)?, &glob, true);
        }
        Some(name) => {
            let (whole, stem) = (pattern(name), [format!("{name}."), format!("{name}-")]);
            let is_it = |module: String| {
                whole.matches(&module) || stem.iter().any(|stem| module.starts_with(stem))
            };
            all().iter().filter(|it| is_it(it.module())).for_each(|it| found.add(it, &glob, true));
        }
        // A library's debug file would add thousands of names that the program cannot call.
        None => all().iter().for_each(|it| found.add(it, &glob, !it.module().contains(".so"))),
    }
    Ok(found)
}

impl Matches {
    fn add(&mut self, binary: &Candidate, glob: &Pattern, uses_debug_file: bool) {
        let is_stripped = binary.elf.section(".symtab").is_none();
        let separate = (is_stripped && uses_debug_file)
            .then(|| separate_debug_file(&binary.elf, &binary.path, binary.process));
        let (mut symbols, module, identity) =
            (Symbols::default(), binary.module(), binary.identity());
        // Whatever a damaged table hides is simply not found.
        [&binary.elf]
            .into_iter()
            .chain(&separate.flatten())
            .for_each(|elf| drop(symbols.add(elf, None)));
        // The cold part of a function is jumped to, not called.
        for (addresses, symbol, is_resolver) in
            symbols.all().filter(|(_, symbol, _)| !symbol.contains(".cold"))
        {
            let name = demangle(&symbol);
            // A compiler's copy of a function, such as `solve.constprop.0`, goes by its name too.
            let original = name.split(['.', '[']).next().unwrap_or_default().trim_end();
            if ![&*name, &*symbol, original].into_iter().any(|it| glob.matches(it))
                || (name.contains(".part") && !glob.matches(&name))
            {
                self.other_names.push(name);
            } else if is_resolver {
                self.indirect.insert(name);
            } else if let Some(offset) = binary.elf.identity.offset_of(addresses.start) {
                let function = Function {
                    name,
                    module: module.clone(),
                    file: binary.elf.file.clone(),
                    offset,
                    length: addresses.end - addresses.start,
                    is_64_bit: binary.elf.is_64_bit,
                };
                let rank = |it: &Function| (it.name.starts_with('_'), it.name.len());
                if self
                    .functions
                    .get(&(identity, offset))
                    .is_none_or(|known| rank(&function) < rank(known))
                {
                    self.functions.insert((identity, offset), function);
                }
            }
        }
        self.searched.push(module);
    }

    fn explain_indirect(&self) -> Option<String> {
        let names = some_of(self.indirect.iter().cloned().collect())?;
        Some(format!(
            "calls to {names} cannot be counted by that name, because the loader picks one of several \
             versions; name those, as in 'libc:__memmove_*', which needs the library's debug package"
        ))
    }

    fn explain_nothing(&self, asked: &str) -> Problem {
        let known = self.other_names.iter().map(String::as_str);
        let hint =
            suggestion(split_call_pattern(asked).1, known).map_or(String::new(), |it| it + " ");
        Problem::usage(self.explain_indirect().unwrap_or_else(|| match some_of(self.searched.clone()) {
            Some(modules) => format!(
                "no function matches in {modules}; {hint}It must be neither inlined nor stripped, and one \
                 in another program or a plug-in needs its file, as in ./plugin.so:GLOB"
            ),
            None => "the target has no such binary yet; name its file, as in /path/to/app:GLOB".into(),
        }))
    }

    fn explain_excess(&self, most: u32, before: usize) -> Problem {
        let modules: BTreeSet<_> = self.functions.values().map(|it| it.module.clone()).collect();
        let earlier =
            if before > 0 { format!(", with {before} before them") } else { String::new() };
        Problem::usage(format!(
            "{} functions match in {}{earlier}, and the limit is {most}; narrow it, perhaps as \
             MODULE:GLOB, or raise --max-functions",
            self.functions.len(),
            some_of(modules.into_iter().collect()).unwrap_or_default()
        ))
    }
}

fn some_of(names: Vec<String>) -> Option<String> {
    (!names.is_empty()).then(|| fleetprof_shared::names::abridged(&names, 5))
}
