//! The files that the batches in a spool name. The coordinator fetches them before it acknowledges
//! those batches, so each is held open until then, and no longer.

use std::fs::File;
use std::sync::Arc;

use fleetprof_shared::batch::{BatchKey, Content, Module, files_of, names_in};
use fleetprof_shared::digest::{Digest, Hasher};
use fleetprof_shared::threads::lock;
use rustc_hash::FxHashMap;

use super::Spool;
use crate::stacks::open_regular_file;

/// Past this, as in a long outage, a file must still be at its path to be fetched.
const MOST_OPEN: usize = 1000;

#[derive(Default)]
pub struct Offers(FxHashMap<Digest, Offer>);

#[derive(Clone)]
struct Offer {
    file: Option<Arc<File>>,
    path: String,
    content: Content,
    /// The last that names it.
    batch: BatchKey,
}

impl Offers {
    /// For a batch that an earlier agent sealed.
    pub fn recall(&mut self, key: BatchKey, batch: &[u8]) {
        self.add(key, &names_in(batch).unwrap_or_default().0, &FxHashMap::default());
    }

    fn add(&mut self, batch: BatchKey, modules: &[Module], open: &FxHashMap<Digest, Arc<File>>) {
        for (path, content) in files_of(modules) {
            let has_room = self.0.len() < MOST_OPEN;
            let new = || Offer { file: None, path: path.to_owned(), content, batch };
            let offer = self.0.entry(content.digest).or_insert_with(new);
            offer.batch = offer.batch.max(batch);
            if has_room && let Some(file) = open.get(&content.digest) {
                offer.file = Some(file.clone());
            }
        }
    }

    pub fn withdraw_up_to(&mut self, batch: BatchKey) {
        self.0.retain(|_, offer| offer.batch > batch);
    }
}

impl Spool {
    /// Call before the batch is stored.
    pub(crate) fn offer(
        &self,
        batch: BatchKey,
        modules: &[Module],
        open: Vec<(Digest, Arc<File>)>,
    ) {
        lock(&self.offers).add(batch, modules, &open.into_iter().collect());
    }

    /// Only what a batch here names can be had. Blocks on the disk.
    pub fn binary(&self, digest: Digest) -> Option<Arc<File>> {
        let Offer { file, path, content, .. } = lock(&self.offers).0.get(&digest)?.clone();
        file.or_else(|| {
            let (mut file, mut hasher) = (open_regular_file(path.as_ref())?, Hasher::default());
            file.metadata().ok().filter(|found| found.len() == content.size)?;
            std::io::copy(&mut file, &mut hasher).ok()?;
            (hasher.finish() == digest).then(|| file.into())
        })
    }
}
