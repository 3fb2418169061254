//! One recording's folder on the node: sealed batches until they are acknowledged, the command's
//! output, and a note that the command has begun.

mod note;
mod offers;
mod output;
mod ring;
mod sealer;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use anyhow::{Context, Result, ensure};
use fleetprof_shared::batch::{BatchKey, account_in};
use fleetprof_shared::files::{create_private_folder, read_if_present};
use fleetprof_shared::messages::Pulled;
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::NodeTime;
use fleetprof_shared::units::written_size;

pub use note::Begun;
pub use sealer::{Sealer, Unsealed};

/// Days of samples for a small node.
pub const DEFAULT_CAPACITY: u64 = 1 << 30;

/// For the batches that a full disk has no room for.
const MEMORY_BYTES: u64 = 16 << 20;

/// Left free for the profiled program, or a tenth of a smaller disk.
const RESERVE_BYTES: u64 = 64 << 20;

/// About the most that one pull carries, of batches and of each output stream.
const PULL_BYTES: usize = 1 << 20;

pub struct Spool {
    folder: PathBuf,
    capacity: u64,
    /// For each stream.
    output_capacity: u64,
    /// Held while batches go to the disk.
    writing: Mutex<()>,
    held: Mutex<BTreeMap<BatchKey, Held>>,
    offers: Mutex<offers::Offers>,
    pins: Mutex<Vec<ring::Pin>>,
}

struct Held {
    bytes: u64,
    /// As in its account.
    until: NodeTime,
    in_memory: Option<Arc<[u8]>>,
}

impl Spool {
    /// Takes in whatever batches the folder already has. One that was torn is left out.
    pub fn open(folder: PathBuf, capacity: u64) -> Result<Self> {
        create_private_folder(&folder)?;
        let (mut held, mut offers) = (BTreeMap::new(), offers::Offers::default());
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            if let Some(key) = key_of(&path).filter(|_| path.is_file()) {
                let bytes = fs::read(&path)?;
                if let Ok(account) = account_in(&bytes) {
                    offers.recall(key, &bytes);
                    let (bytes, until) = (bytes.len() as u64, account.until);
                    held.insert(key, Held { bytes, until, in_memory: None });
                }
            }
        }
        Ok(Self {
            folder,
            capacity,
            output_capacity: capacity,
            writing: Mutex::default(),
            held: held.into(),
            offers: offers.into(),
            pins: Mutex::default(),
        })
    }

    pub(crate) fn with_batches_up_to(self, bytes: u64) -> Self {
        Self { capacity: self.capacity.min(bytes), ..self }
    }

    fn path_of(&self, key: BatchKey) -> PathBuf {
        self.folder.join(format!("{}-{}-{}.batch", key.incarnation, key.segment, key.sequence))
    }

    pub fn bytes(&self) -> u64 {
        lock(&self.held).values().map(|held| held.bytes).sum()
    }

    /// Above that of every batch that is here.
    pub fn next_incarnation(&self) -> u32 {
        lock(&self.held).last_key_value().map_or(0, |(key, _)| key.incarnation + 1)
    }

    fn remove(&self, key: BatchKey) {
        lock(&self.held).remove(&key);
        lock(&self.offers).withdraw_up_to(key);
        let _ = fs::remove_file(self.path_of(key));
    }

    fn store(&self, key: BatchKey, bytes: &[u8], until: NodeTime) -> Result<()> {
        let length = bytes.len() as u64;
        ensure!(
            self.bytes() + length <= self.capacity,
            "its spool was full, at {} (see the agent's --spool-limit)",
            written_size(self.capacity)
        );
        let _writing = lock(&self.writing);
        // In order, so that what a crash leaves on the disk has its dictionaries.
        let in_memory = match self.move_to_disk().and_then(|()| self.write(key, bytes)) {
            Ok(()) => None,
            Err(error) => {
                let waiting = self.in_memory().iter().map(|(_, it)| it.len() as u64).sum::<u64>();
                ensure!(waiting + length <= MEMORY_BYTES, error);
                Some(bytes.into())
            }
        };
        lock(&self.held).insert(key, Held { bytes: length, until, in_memory });
        Ok(())
    }

    /// For a small batch that must not be refused.
    fn store_regardless(&self, key: BatchKey, bytes: &[u8], until: NodeTime) {
        let in_memory = self.write(key, bytes).err().map(|_| bytes.into());
        lock(&self.held).insert(key, Held { bytes: bytes.len() as u64, until, in_memory });
    }

    fn in_memory(&self) -> Vec<(BatchKey, Arc<[u8]>)> {
        let held = lock(&self.held);
        let newest = held.iter().rev().map_while(|(key, it)| Some((*key, it.in_memory.clone()?)));
        newest.collect()
    }

    /// Call now and then, whether or not there are new batches.
    pub(crate) fn tidy(&self) {
        self.trim_output();
        let _writing = lock(&self.writing);
        let _ = self.move_to_disk();
    }

    fn move_to_disk(&self) -> Result<()> {
        for (key, bytes) in self.in_memory().into_iter().rev() {
            self.write(key, &bytes)?;
            // It may have been acknowledged meanwhile.
            if lock(&self.held).get_mut(&key).map(|held| held.in_memory = None).is_none() {
                let _ = fs::remove_file(self.path_of(key));
            }
        }
        Ok(())
    }

    fn write(&self, key: BatchKey, bytes: &[u8]) -> Result<()> {
        let write = || {
            let disk = rustix::fs::statvfs(&self.folder)?;
            let reserve = RESERVE_BYTES.min(disk.f_blocks * disk.f_frsize / 10);
            // Some file systems have no size.
            let free = if disk.f_blocks == 0 { u64::MAX } else { disk.f_bavail * disk.f_frsize };
            ensure!(free >= reserve + bytes.len() as u64, "its disk is full");
            let path = self.path_of(key);
            let mut file = create_private_file(&path)?;
            Ok(file.write_all(bytes).inspect_err(|_| drop(fs::remove_file(&path)))?)
        };
        write().with_context(|| self.cannot_write())
    }

    fn cannot_write(&self) -> String {
        format!("cannot write to the spool in {}", self.folder.display())
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.held).is_empty()
    }

    /// Deletes what is acknowledged, and adds what comes next to `pulled`.
    pub fn serve_batches(&self, acknowledged: Option<BatchKey>, pulled: &mut Pulled) -> Result<()> {
        let is_stored = |key: &BatchKey| Some(*key) <= acknowledged;
        let stored = Vec::from_iter(lock(&self.held).keys().copied().take_while(is_stored));
        stored.into_iter().for_each(|key| self.remove(key));
        self.read_after(acknowledged, pulled)
    }

    pub fn read_after(&self, last: Option<BatchKey>, pulled: &mut Pulled) -> Result<()> {
        let rest = Vec::from_iter(lock(&self.held).keys().copied().filter(|key| Some(*key) > last));
        self.read_into(&rest, pulled)
    }

    fn read_into(&self, keys: &[BatchKey], pulled: &mut Pulled) -> Result<()> {
        let mut bytes = 0;
        for &key in keys {
            if bytes >= PULL_BYTES {
                pulled.more_batches = true;
                break;
            } else if let Some(batch) = self.read(key)? {
                bytes += batch.len();
                pulled.batches.push((key, batch));
            }
        }
        Ok(())
    }

    fn read(&self, key: BatchKey) -> Result<Option<Vec<u8>>> {
        let in_memory = lock(&self.held).get(&key).and_then(|held| held.in_memory.clone());
        in_memory.map_or_else(|| read_if_present(&self.path_of(key)), |it| Ok(Some(it.to_vec())))
    }

    pub fn delete(&self) {
        if let Err(error) = fs::remove_dir_all(&self.folder) {
            tracing::warn!("cannot delete {}: {error}", self.folder.display());
        }
    }
}

fn create_private_file(path: &Path) -> std::io::Result<File> {
    File::options().write(true).create(true).truncate(true).mode(0o600).open(path)
}

fn key_of(path: &Path) -> Option<BatchKey> {
    let mut numbers = path.file_name()?.to_str()?.strip_suffix(".batch")?.split('-');
    let mut number = || numbers.next()?.parse().ok();
    Some(BatchKey { incarnation: number()?, segment: number()?, sequence: number()? })
}

#[cfg(test)]
mod tests {
    use fleetprof_shared::batch::Batch;

    use super::*;

    fn key(sequence: u32) -> BatchKey {
        BatchKey { incarnation: 1, segment: 0, sequence }
    }

    fn served(spool: &Spool, acknowledged: Option<BatchKey>) -> Vec<u32> {
        let mut pulled = Pulled::default();
        spool.serve_batches(acknowledged, &mut pulled).unwrap();
        pulled.batches.iter().map(|(key, _)| key.sequence).collect()
    }

    #[test]
    fn a_batch_stays_until_acknowledged_even_across_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let spool = Spool::open(folder.path().into(), DEFAULT_CAPACITY).unwrap();
        let bytes = Batch::default().encode().unwrap();
        for sequence in [8, 9, 10] {
            spool.store(key(sequence), &bytes, NodeTime(1)).unwrap();
        }
        assert_eq!(served(&spool, None), [8, 9, 10]);
        assert_eq!(served(&spool, None), [8, 9, 10]);
        assert_eq!(served(&spool, Some(key(8))), [9, 10]);

        fs::write(spool.path_of(key(11)), &bytes[..bytes.len() - 1]).unwrap();
        assert_eq!(
            served(&Spool::open(folder.path().into(), DEFAULT_CAPACITY).unwrap(), None),
            [9, 10]
        );
    }

    #[test]
    fn batches_wait_in_memory_for_the_disk_and_then_go_to_it_in_order() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Spool::open(folder.path().into(), DEFAULT_CAPACITY).unwrap();
        let (spool, bytes) = (open(), Batch::default().encode().unwrap());
        let store = |sequence| spool.store(key(sequence), &bytes, NodeTime(1));
        store(0).unwrap();
        fs::create_dir(spool.path_of(key(1))).unwrap();
        [1, 2].into_iter().try_for_each(store).unwrap();
        assert_eq!((served(&spool, None), served(&open(), None)), (vec![0, 1, 2], vec![0]));
        assert!(spool.store(key(3), &vec![0; MEMORY_BYTES as usize], NodeTime(1)).is_err());

        fs::remove_dir(spool.path_of(key(1))).unwrap();
        store(3).unwrap();
        assert_eq!(served(&open(), None), [0, 1, 2, 3]);
    }
}
