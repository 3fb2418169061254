//! Finds one binary's files: itself, and its debug files from the node or on this machine. It keeps
//! which were used, and one warning for each that is damaged or from another build.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::{Arc, Mutex, OnceLock};

use anyhow::{Error, Result, bail};
use fleetprof_shared::batch::Binary;
use fleetprof_shared::elf::{Elf, ignored_debug_file};
use fleetprof_shared::threads::lock;

use super::debug_info::{Package, SplitFiles, package};
use super::shelves::{Shelves, open};

pub struct Found {
    pub elf: Elf,
    /// Its path on the node or here, or for the binary itself just its name.
    pub shown: String,
}

pub struct Search {
    pub binary: Binary,
    shelves: Arc<Shelves>,
    /// By the file that each is about.
    warnings: Mutex<BTreeMap<String, String>>,
    used: Mutex<BTreeSet<PathBuf>>,
    /// Read when a unit first turns out to be split.
    packages: OnceLock<Vec<Package>>,
}

impl Search {
    pub fn new(binary: Binary, shelves: Arc<Shelves>) -> Self {
        Self {
            binary,
            shelves,
            warnings: Mutex::default(),
            used: Mutex::default(),
            packages: OnceLock::new(),
        }
    }

    /// Of several about one file the least stays, whichever thread was first.
    pub fn warn(&self, file: &str, warning: String) {
        let mut warnings = lock(&self.warnings);
        if warnings.get(file).is_none_or(|earlier| warning < *earlier) {
            warnings.insert(file.to_owned(), warning);
        }
    }

    pub fn warn_of_damage(&self, file: &str, error: &Error) {
        self.warn(file, format!("names from {file} may be missing, because {error:#}"));
    }

    pub fn warnings(&self) -> Vec<String> {
        lock(&self.warnings).values().cloned().collect()
    }

    /// What an archive needs.
    pub fn used(&self) -> BTreeSet<PathBuf> {
        lock(&self.used).clone()
    }

    pub fn own_file(&self) -> Option<Found> {
        let path = self.shelves.path_of(*self.binary.content.as_ref().ok()?)?;
        let elf = open(&path).ok().filter(|elf| elf.identity == self.binary.identity)?;
        lock(&self.used).insert(path);
        Some(Found { elf, shown: self.binary.file_name().into() })
    }

    fn node_files(&self, wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = Found> {
        let offered = self.binary.debug_files.iter().filter(move |(shown, _)| wanted(shown));
        offered.filter_map(|(shown, content)| {
            let path = self.shelves.path_of(*content)?;
            let elf = open(&path).ok()?;
            lock(&self.used).insert(path);
            Some(Found { elf, shown: shown.clone() })
        })
    }

    fn unsplit_node_files(&self) -> impl Iterator<Item = Found> {
        self.node_files(|path| !path.ends_with(".dwo") && !path.ends_with(".dwp"))
    }

    pub fn separate_files_from_nodes(&self) -> impl Iterator<Item = Found> {
        self.unsplit_node_files().filter(|found| self.binary.identity.accept(&found.elf).is_ok())
    }

    /// Up to the first that has debug info.
    pub fn files_here(&self, own: Option<&Elf>) -> Vec<Found> {
        let (identity, module) = (&self.binary.identity, self.binary.file_name());
        let suffixed = format!("{module}.debug");
        let link = identity.debug_link.iter().map(|link| link.file_name.as_str());
        let names: Vec<_> = link.chain([module, &suffixed]).collect();
        let (mut found, mut rejected) = (Vec::new(), None);
        for path in self.shelves.candidates(identity.build_id.as_deref(), &names) {
            match open(&path).and_then(|elf| self.accept(own, &elf).map(|()| elf)) {
                Ok(elf)
                    if own.is_some()
                        && elf.section(".symtab").or(elf.section(".debug_info")).is_none() => {}
                Ok(elf) => {
                    let is_enough = elf.section(".debug_info").is_some();
                    found.push(Found { elf, shown: path.display().to_string() });
                    lock(&self.used).insert(path);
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
            self.warn(&path.to_string_lossy(), ignored_debug_file(&path, module, &error));
        }
        found
    }

    /// With neither a build ID nor a link, an unstripped copy is known by having the same code.
    fn accept(&self, own: Option<&Elf>, candidate: &Elf) -> Result<()> {
        let code = |elf: &Elf| {
            Some((elf.section(".text")?.addresses.clone(), elf.bytes_of(".text").ok()??))
        };
        let identity = &self.binary.identity;
        let is_copy = || {
            identity.build_id.is_none()
                && own.and_then(code).is_some_and(|own| Some(own) == code(candidate))
        };
        identity.accept(candidate).or_else(|error| if is_copy() { Ok(()) } else { Err(error) })
    }

    pub fn supplement_of(&self, debug: &Elf) -> Result<Option<Elf>> {
        let Some((named, build_id)) = debug.supplement() else { return Ok(None) };
        let is_it = |elf: &Elf| elf.identity.build_id.as_ref() == Some(&build_id);
        let from_node = self.unsplit_node_files().map(|found| found.elf).find(is_it);
        match from_node.or_else(|| {
            self.first_here(Some(&build_id), &[], |elf| is_it(elf).then(|| elf.clone()))
        }) {
            None => bail!(
                "part of it is in {}, which is missing; give its folder with --search-dir",
                named.display()
            ),
            found => Ok(found),
        }
    }

    fn first_here<T>(
        &self,
        build_id: Option<&str>,
        names: &[&str],
        load: impl Fn(&Elf) -> Option<T>,
    ) -> Option<T> {
        let mut paths = self.shelves.candidates(build_id, names).into_iter();
        let (loaded, path) = paths.find_map(|path| load(&open(&path).ok()?).zip(Some(path)))?;
        lock(&self.used).insert(path);
        Some(loaded)
    }
}

impl SplitFiles for Search {
    fn packages(&self) -> &[Package] {
        self.packages.get_or_init(|| {
            let here =
                self.shelves.candidates(None, &[&format!("{}.dwp", self.binary.file_name())]);
            lock(&self.used).extend(here.iter().cloned());
            let from_node = self.node_files(|path| path.ends_with(".dwp")).map(|found| found.elf);
            from_node
                .chain(here.iter().flat_map(|path| open(path)))
                .filter_map(|elf| package(&elf))
                .collect()
        })
    }

    fn object<T>(&self, file_name: &str, load: impl Fn(&Elf) -> Option<T>) -> Option<T> {
        let mut from_node = self.node_files(|path| path.rsplit('/').next() == Some(file_name));
        from_node
            .find_map(|found| load(&found.elf))
            .or_else(|| self.first_here(None, &[file_name], &load))
    }
}
