//! Everything that can name one binary's code: the binary, and its debug files from the node or
//! from this machine. A file that is damaged or from another build costs one warning.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use anyhow::{Error, Result, bail};
use fleetprof_shared::batch::{Binary, FileOffset};
use fleetprof_shared::elf::{CallFrames, Elf, ignored_debug_file};

use super::debug_info::{DebugInfo, SplitFiles};
use super::shelves::{Shelves, open};
use super::stubs::Stubs;
use super::symbols::Symbols;
use super::{Call, Naming};

#[derive(Default)]
pub struct Sources {
    /// By the file that each is about.
    pub warnings: BTreeMap<String, String>,
    /// What an archive needs.
    pub used: BTreeSet<PathBuf>,
    frames: Option<CallFrames>,
    symbols: Symbols,
    stubs: Stubs,
    /// With the file's name for people.
    debug_info: Option<(DebugInfo, String)>,
}

struct Found {
    elf: Elf,
    /// Its path on the node or here, or for the binary itself just its name.
    shown: String,
}

impl Sources {
    pub fn open(binary: &Binary, shelves: &Shelves) -> Self {
        let mut this = Self::default();
        let own = this.own_file(binary, shelves);
        let mut files: Vec<_> = own
            .iter()
            .map(|elf| Found { elf: elf.clone(), shown: binary.file_name().into() })
            .collect();
        let from_node = this
            .node_files(binary, shelves, |name| !name.ends_with(".dwo") && !name.ends_with(".dwp"));
        let (separate, others): (Vec<_>, _) =
            from_node.into_iter().partition(|found| binary.identity.accept(&found.elf).is_ok());
        files.extend(separate);
        this.read(&files, binary, &others, shelves);

        let is_damaged = !this.warnings.is_empty();
        if is_damaged || this.debug_info.is_none() {
            let more = this.search(binary, own.as_ref(), shelves);
            this.read(&more, binary, &others, shelves);
            files.extend(more);
        }
        if files.is_empty() {
            let cause = binary
                .content
                .as_ref()
                .err()
                .map_or("it could not be fetched from the node", String::as_str);
            let module = binary.file_name();
            this.warnings
                .entry(module.into())
                .or_insert(format!("no names for {module}, because {cause}"));
        }
        this.symbols.sort();
        if let Some(code) = files.iter().find(|found| found.elf.section(".text").is_some()) {
            this.stubs = Stubs::read(&code.elf, &this.symbols);
        }
        this
    }

    fn own_file(&mut self, binary: &Binary, shelves: &Shelves) -> Option<Elf> {
        let path = shelves.path_of(*binary.content.as_ref().ok()?)?;
        let elf = open(&path).ok().filter(|elf| elf.identity == binary.identity)?;
        self.used.insert(path);
        Some(elf)
    }

    fn node_files(
        &mut self,
        binary: &Binary,
        shelves: &Shelves,
        wanted: impl Fn(&str) -> bool,
    ) -> Vec<Found> {
        let found = binary.debug_files.iter().filter(|(shown, _)| wanted(shown)).filter_map(
            |(shown, content)| {
                let path = shelves.path_of(*content)?;
                let elf = open(&path).ok()?;
                self.used.insert(path);
                Some(Found { elf, shown: shown.clone() })
            },
        );
        found.collect()
    }

    /// Up to the first file here that has debug info.
    fn search(&mut self, binary: &Binary, own: Option<&Elf>, shelves: &Shelves) -> Vec<Found> {
        let (identity, module) = (&binary.identity, binary.file_name());
        let suffixed = format!("{module}.debug");
        let link = identity.debug_link.iter().map(|link| link.file_name.as_str());
        let names: Vec<_> = link.chain([module, &suffixed]).collect();
        let (mut found, mut rejected) = (Vec::<Found>::new(), None);
        for path in shelves.candidates(identity.build_id.as_deref(), &names) {
            match open(&path).and_then(|elf| accept(binary, own, &elf).map(|()| elf)) {
                Ok(elf) if own.is_some() && !has_names(&elf) => {}
                Ok(elf) => {
                    let is_enough = elf.section(".debug_info").is_some();
                    found.push(Found { elf, shown: path.display().to_string() });
                    self.used.insert(path);
                    if is_enough {
                        break;
                    }
                }
                Err(error) => drop(rejected.get_or_insert((path, error))),
            }
        }
        if let Some((path, error)) =
            rejected.filter(|_| found.is_empty() && !identity.code.is_empty())
        {
            self.warnings
                .insert(path.display().to_string(), ignored_debug_file(&path, module, &error));
        }
        found
    }

    fn read(&mut self, files: &[Found], binary: &Binary, supplements: &[Found], shelves: &Shelves) {
        for Found { elf, shown } in files {
            self.frames = self.frames.take().or_else(|| CallFrames::eh_frame(elf));
            let symbols = self.symbols.add(elf, self.frames.as_ref());
            if let Some(error) = elf.damage.clone().map(Error::msg).or(symbols.err()) {
                self.warn(shown, &error);
            }
            if self.debug_info.is_none() && elf.section(".debug_info").is_some() {
                let supplement = self.supplement(elf, binary, supplements, shelves);
                match supplement.and_then(|supplement| DebugInfo::read(elf, supplement.as_ref())) {
                    Ok(info) => self.debug_info = Some((info, shown.clone())),
                    Err(error) => self.warn(shown, &error.context("its debug info cannot be read")),
                }
            }
        }
    }

    fn supplement(
        &mut self,
        debug: &Elf,
        binary: &Binary,
        from_node: &[Found],
        shelves: &Shelves,
    ) -> Result<Option<Elf>> {
        let Some((named, build_id)) = debug.supplement() else { return Ok(None) };
        let is_it = |elf: &Elf| elf.identity.build_id.as_ref() == Some(&build_id);
        let here = || {
            let mut paths = shelves.candidates(Some(&build_id), &[]).into_iter();
            let (elf, path) =
                paths.find_map(|path| open(&path).ok().filter(is_it).zip(Some(path)))?;
            self.used.insert(path);
            Some(elf)
        };
        match from_node.iter().map(|found| &found.elf).find(|elf| is_it(elf)).cloned().or_else(here)
        {
            Some(elf) => Ok(Some(elf)),
            None => bail!(
                "{} shares {}, which is missing; give its folder with --search-dir",
                binary.file_name(),
                named.display()
            ),
        }
    }

    pub fn warn(&mut self, file: &str, error: &Error) {
        let warning = || format!("names from {file} may be missing, because {error:#}");
        self.warnings.entry(file.to_owned()).or_insert_with(warning);
    }

    pub fn name(&mut self, offset: FileOffset, binary: &Binary, shelves: &Shelves) -> Naming {
        let Some(address) = binary.identity.address_of(offset) else {
            return Naming::nothing(offset);
        };
        let extent = self.frames.as_ref().and_then(|frames| frames.extent_of(address));
        let start =
            FileOffset(offset.0.saturating_sub(extent.map_or(0, |extent| address - extent.start)));
        if let Some(stub) = self.stubs.name_at(address) {
            return Naming { start, calls: vec![Call { function: Some(stub), ..Call::default() }] };
        }
        let mut calls = self.debug_calls(address, binary, shelves);
        let mut outer = calls.pop().unwrap_or_default();
        // The symbol comes first, so that a function has one name with and without debug info.
        outer.function = self.symbols.function_at(address).or(outer.function);
        calls.retain(|inlined| inlined.function.is_some());
        calls.push(outer);
        Naming { start, calls }
    }

    fn debug_calls(&mut self, address: u64, binary: &Binary, shelves: &Shelves) -> Vec<Call> {
        let Some((mut info, shown)) = self.debug_info.take() else { return Vec::new() };
        let calls = info.calls_at(address, &mut Split { sources: self, binary, shelves });
        let calls = calls.unwrap_or_else(|error| {
            self.warn(&shown, &error.context("its debug info is damaged"));
            Vec::new()
        });
        if let Some(missing) = &info.missing_split_file {
            let module = binary.file_name();
            self.warnings.entry(format!("{module}.dwp")).or_insert_with(|| {
                format!(
                    "inlined calls in {module} are missing, because its split debug info ({missing} or \
                     {module}.dwp) was not found for this build; give its folder with --search-dir"
                )
            });
        }
        self.debug_info = Some((info, shown));
        calls
    }
}

fn has_names(elf: &Elf) -> bool {
    elf.section(".symtab").or(elf.section(".debug_info")).is_some()
}

/// With neither a build ID nor a link, an unstripped copy is known by having the same code.
fn accept(binary: &Binary, own: Option<&Elf>, candidate: &Elf) -> Result<()> {
    let code =
        |elf: &Elf| Some((elf.section(".text")?.addresses.clone(), elf.bytes_of(".text").ok()??));
    let is_copy = || {
        binary.identity.build_id.is_none()
            && own.and_then(code).is_some_and(|own| Some(own) == code(candidate))
    };
    binary.identity.accept(candidate).or_else(|error| if is_copy() { Ok(()) } else { Err(error) })
}

struct Split<'a> {
    sources: &'a mut Sources,
    binary: &'a Binary,
    shelves: &'a Shelves,
}

impl SplitFiles for Split<'_> {
    fn packages(&mut self) -> Vec<Elf> {
        let from_node =
            self.sources.node_files(self.binary, self.shelves, |path| path.ends_with(".dwp"));
        let mut packages: Vec<_> = from_node.into_iter().map(|found| found.elf).collect();
        for path in self.shelves.candidates(None, &[&format!("{}.dwp", self.binary.file_name())]) {
            packages.extend(open(&path));
            self.sources.used.insert(path);
        }
        packages
    }

    fn object<T>(&mut self, file_name: &str, load: impl Fn(&Elf) -> Option<T>) -> Option<T> {
        let is_named = |path: &str| path.rsplit('/').next() == Some(file_name);
        let from_node = self.sources.node_files(self.binary, self.shelves, is_named);
        from_node.iter().find_map(|found| load(&found.elf)).or_else(|| {
            let mut paths = self.shelves.candidates(None, &[file_name]).into_iter();
            let (unit, path) = paths.find_map(|path| load(&open(&path).ok()?).zip(Some(path)))?;
            self.sources.used.insert(path);
            Some(unit)
        })
    }
}
