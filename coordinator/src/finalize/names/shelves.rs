//! Where binaries and debug files are looked for on this machine. Nothing is found by a path that
//! a node sent: only by content, by build ID, or by a bare name in the user's own folders.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use anyhow::{Result, ensure};
use fleetprof_results::layout::binaries_folder;
use fleetprof_shared::batch::Content;
use fleetprof_shared::elf::{Elf, SYSTEM_DEBUG_FOLDER, build_id_path};
use rustc_hash::{FxHashMap, FxHashSet};

/// A `--search-dir` of `/` should cost seconds and a warning, not hours.
const MOST_ENTRIES: usize = 200_000;

/// A build tree is mostly these, and none is worth opening for its build ID.
const NEVER_LINKED: [&str; 9] = ["o", "a", "dwo", "rlib", "rmeta", "c", "h", "rs", "py"];

/// An archive puts a digest and a dash before the name of a file that it took from a search folder.
const DIGEST_PREFIX: usize = 65;

pub struct Shelves {
    /// Folders of files that are named by their digest.
    stores: Vec<PathBuf>,
    search_dirs: Vec<PathBuf>,
    packed: PathBuf,
    index: OnceLock<Index>,
}

#[derive(Default)]
struct Index {
    by_name: FxHashMap<String, Vec<PathBuf>>,
    by_build_id: FxHashMap<String, Vec<PathBuf>>,
    entries: usize,
    /// By device and inode, since links can loop.
    folders: FxHashSet<(u64, u64)>,
}

impl Shelves {
    pub fn new(result: &Path, caches: &[PathBuf], search_dirs: Vec<PathBuf>) -> Self {
        let packed = binaries_folder(result);
        let stores = [packed.clone()].into_iter().chain(caches.iter().cloned()).collect();
        Self { stores, search_dirs, packed, index: OnceLock::new() }
    }

    pub fn path_of(&self, content: Content) -> Option<PathBuf> {
        let mut paths = self.stores.iter().map(|store| store.join(content.digest.to_string()));
        paths.find(|path| path.metadata().is_ok_and(|found| found.len() == content.size))
    }

    /// Files that have this build ID or one of these names, likeliest first.
    pub fn candidates(&self, build_id: Option<&str>, names: &[&str]) -> Vec<PathBuf> {
        let index = self.index.get_or_init(|| {
            let mut index = Index::default();
            self.search_dirs
                .iter()
                .chain([&self.packed])
                .for_each(|folder| index.add(folder, &self.packed));
            index
        });
        let folders =
            self.search_dirs.iter().map(PathBuf::as_path).chain([Path::new(SYSTEM_DEBUG_FOLDER)]);
        let mut paths: Vec<_> =
            folders.filter_map(|folder| build_id_path(folder, build_id?)).collect();
        paths.retain(|path| path.exists());
        let by_name = names.iter().filter_map(|name| index.by_name.get(*name));
        for path in
            build_id.and_then(|id| index.by_build_id.get(id)).into_iter().chain(by_name).flatten()
        {
            if !paths.contains(path) {
                paths.push(path.clone());
            }
        }
        paths
    }

    pub fn warning(&self) -> Option<String> {
        self.index.get().filter(|index| index.entries >= MOST_ENTRIES).map(|_| {
            format!("only the first {MOST_ENTRIES} files under --search-dir were searched; give a narrower folder")
        })
    }
}

impl Index {
    fn add(&mut self, folder: &Path, packed: &Path) {
        if !folder.metadata().is_ok_and(|found| self.folders.insert((found.dev(), found.ino()))) {
            return;
        }
        let mut entries: Vec<_> = fs::read_dir(folder).into_iter().flatten().flatten().collect();
        entries.sort_by_key(fs::DirEntry::file_name);
        for entry in entries {
            if self.entries >= MOST_ENTRIES {
                return;
            }
            self.entries += 1;
            let (path, name) = (entry.path(), entry.file_name().to_string_lossy().into_owned());
            if path.is_dir() {
                self.add(&path, packed);
                continue;
            }
            let Some(name) = name.get(if folder == packed { DIGEST_PREFIX } else { 0 }..) else {
                continue;
            };
            let is_linked =
                path.extension().is_none_or(|end| !NEVER_LINKED.iter().any(|never| end == *never));
            if let Some(id) = is_linked.then(|| open(&path).ok()?.identity.build_id).flatten() {
                self.by_build_id.entry(id).or_default().push(path.clone());
            }
            self.by_name.entry(name.to_owned()).or_default().push(path);
        }
    }
}

pub fn open(path: &Path) -> Result<Elf> {
    // Opening a FIFO would wait for ever.
    ensure!(path.metadata()?.is_file(), "it is not a regular file");
    Elf::read(Arc::new(File::open(path)?))
}
