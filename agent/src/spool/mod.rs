//! One recording's folder on the node: sealed batches until they are acknowledged, the command's
//! output, and a note that the command has begun.

mod ring;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{Read, Seek, SeekFrom};
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use anyhow::{Context, Result, ensure};
use fleetprof_shared::batch::{BatchKey, verify};
use fleetprof_shared::files::{create_private_folder, read_if_present};
use fleetprof_shared::messages::{Armed, CommandState, OUTPUT_STREAMS, Pull, Pulled};
use fleetprof_shared::threads::lock;
use fleetprof_shared::time::NodeTime;
use serde::{Deserialize, Serialize};

/// Days of samples for a small node. Past it, new batches are counted as lost.
const CAPACITY: u64 = 1 << 30;

/// About the most that one pull carries, of batches and of each output stream.
const PULL_BYTES: usize = 1 << 20;

const BEGUN: &str = "begun.json";
const STAGED: &str = "begun.staged";

/// Written before the command is let go, so that a restarted agent never runs it again.
#[derive(Serialize, Deserialize)]
pub struct Begun {
    pub armed: Armed,
    pub command: CommandState,
}

pub struct Spool {
    folder: PathBuf,
    held: Mutex<BTreeMap<BatchKey, Held>>,
    pins: Mutex<Vec<ring::Pin>>,
}

#[derive(Clone, Copy)]
struct Held {
    bytes: u64,
    /// As in its account. Zero if an earlier agent sealed it.
    until: NodeTime,
}

impl Spool {
    /// Takes in whatever batches the folder already has. One that was torn is left out.
    pub fn open(folder: PathBuf) -> Result<Self> {
        create_private_folder(&folder)?;
        let mut held = BTreeMap::new();
        for entry in fs::read_dir(&folder)? {
            let path = entry?.path();
            if let Some(key) = key_of(&path) {
                let bytes = fs::read(&path)?;
                if verify(&bytes).is_ok() {
                    held.insert(key, Held { bytes: bytes.len() as u64, until: NodeTime(0) });
                }
            }
        }
        Ok(Self { folder, held: Mutex::new(held), pins: Mutex::default() })
    }

    fn path_of(&self, key: BatchKey) -> PathBuf {
        self.folder.join(format!("{}-{}-{}.batch", key.incarnation, key.segment, key.sequence))
    }

    fn bytes(&self) -> u64 {
        lock(&self.held).values().map(|held| held.bytes).sum()
    }

    fn remove(&self, key: BatchKey) {
        lock(&self.held).remove(&key);
        let _ = fs::remove_file(self.path_of(key));
    }

    pub fn store(&self, key: BatchKey, bytes: &[u8], until: NodeTime) -> Result<()> {
        ensure!(
            self.bytes() + bytes.len() as u64 <= CAPACITY,
            "the spool is full, at {} MiB",
            CAPACITY >> 20
        );
        let path = self.path_of(key);
        fs::write(&path, bytes)
            .inspect_err(|_| drop(fs::remove_file(&path)))
            .with_context(|| format!("cannot write to the spool in {}", self.folder.display()))?;
        lock(&self.held).insert(key, Held { bytes: bytes.len() as u64, until });
        Ok(())
    }

    pub fn is_empty(&self) -> bool {
        lock(&self.held).is_empty()
    }

    /// Deletes what is acknowledged, and adds what comes next to `pulled`.
    pub fn serve_batches(&self, acknowledged: Option<BatchKey>, pulled: &mut Pulled) -> Result<()> {
        let keys = Vec::from_iter(lock(&self.held).keys().copied());
        let (stored, rest) = keys.split_at(keys.partition_point(|key| Some(*key) <= acknowledged));
        stored.iter().for_each(|key| self.remove(*key));
        self.read_into(rest, pulled)
    }

    fn read_into(&self, keys: &[BatchKey], pulled: &mut Pulled) -> Result<()> {
        let mut bytes = 0;
        for &key in keys {
            if bytes >= PULL_BYTES {
                pulled.more_batches = true;
                break;
            } else if let Some(batch) = read_if_present(&self.path_of(key))? {
                bytes += batch.len();
                pulled.batches.push((key, batch));
            }
        }
        Ok(())
    }

    pub fn serve_output(&self, pull: Pull, pulled: &mut Pulled) -> Result<()> {
        for ((name, offset), output) in OUTPUT_STREAMS
            .iter()
            .zip(pull.output_offsets.into_iter().flatten())
            .zip(&mut pulled.output)
        {
            // A command that shares the terminal has no output files.
            if let Ok(mut file) = File::open(self.folder.join(name)) {
                file.seek(SeekFrom::Start(offset))?;
                pulled.more_output |=
                    file.take(PULL_BYTES as u64).read_to_end(output)? == PULL_BYTES;
            }
        }
        Ok(())
    }

    /// stdin, stdout and stderr for the command. They are files, not pipes, so that the command
    /// neither waits for the agent nor dies with it.
    pub fn command_streams(&self) -> Result<[File; 3]> {
        let create = |name| File::options().create(true).append(true).open(self.folder.join(name));
        Ok([File::open("/dev/null")?, create(OUTPUT_STREAMS[0])?, create(OUTPUT_STREAMS[1])?])
    }

    /// Writes the note, for [`Self::commit_begun`] to put in place.
    pub fn stage_begun(&self, begun: &Begun) -> Result<()> {
        let staged = fs::write(self.folder.join(STAGED), serde_json::to_vec(begun)?);
        staged.with_context(|| format!("cannot write to the spool in {}", self.folder.display()))
    }

    /// Needs no free space, and hardly any time.
    pub fn commit_begun(&self) -> Result<()> {
        Ok(fs::rename(self.folder.join(STAGED), self.folder.join(BEGUN))?)
    }

    /// `None` if the command never began.
    pub fn load_begun(&self) -> Result<Option<Begun>> {
        // After a power cut the note may be empty, but it still shows that the command began.
        let damaged = || Begun { armed: Armed::default(), command: CommandState::Unknown };
        let note = read_if_present(&self.folder.join(BEGUN))?;
        Ok(note.map(|bytes| serde_json::from_slice(&bytes).unwrap_or_else(|_| damaged())))
    }

    pub fn delete(&self) {
        if let Err(error) = fs::remove_dir_all(&self.folder) {
            tracing::warn!("cannot delete {}: {error}", self.folder.display());
        }
    }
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
        let spool = Spool::open(folder.path().into()).unwrap();
        let bytes = Batch::default().encode().unwrap();
        for sequence in [8, 9, 10] {
            spool.store(key(sequence), &bytes, NodeTime(1)).unwrap();
        }
        assert_eq!(served(&spool, None), [8, 9, 10]);
        assert_eq!(served(&spool, None), [8, 9, 10]);
        assert_eq!(served(&spool, Some(key(8))), [9, 10]);

        fs::write(spool.path_of(key(11)), &bytes[..bytes.len() - 1]).unwrap();
        assert_eq!(served(&Spool::open(folder.path().into()).unwrap(), None), [9, 10]);
    }
}
