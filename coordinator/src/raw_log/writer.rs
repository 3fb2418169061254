//! Appends to a raw log from a thread of its own. One sync covers all that waited for it.

use std::fs::{self, File};
use std::io::{self, BufWriter, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};

use anyhow::{Context, Result};
use fleetprof_results::layout::raw_folder;
use fleetprof_shared::problem::Problem;
use tokio::sync::oneshot;

use super::{MAGIC, NodeRecord, Record, log_path};

enum Command {
    Append(Record),
    Sync(oneshot::Sender<Result<u64, Problem>>),
    Unlock(oneshot::Sender<()>),
}

pub struct LogWriter {
    commands: mpsc::Sender<Command>,
    synced: Arc<AtomicU64>,
}

impl LogWriter {
    pub fn create(result: &Path) -> Result<Self> {
        let create = || -> io::Result<File> {
            fs::create_dir_all(raw_folder(result))?;
            let mut file = File::create_new(log_path(result))?;
            keep_finalize_out(&file);
            file.write_all(MAGIC)?;
            File::open(raw_folder(result))?.sync_all()?;
            Ok(file)
        };
        let file =
            create().with_context(|| format!("cannot create {}", log_path(result).display()))?;
        Self::start(file, log_path(result))
    }

    /// Opens the log, and keeps `finalize` out of it. Waits if one is running.
    pub fn lock(result: &Path) -> Result<File> {
        let file = File::options().read(true).write(true).open(log_path(result))?;
        keep_finalize_out(&file);
        Ok(file)
    }

    /// Goes on from `length`. What a crash left after that is moved to a file beside the log.
    pub fn reopen(mut file: File, result: &Path, length: u64) -> Result<Self> {
        let path = log_path(result);

        if file.metadata()?.len() > length {
            file.seek(SeekFrom::Start(length))?;
            io::copy(
                &mut file,
                &mut File::create(path.with_extension(format!("torn-at-{length}")))?,
            )?;
            file.set_len(length)?;
        }
        // The process that wrote the last records may not have lived to sync them.
        file.sync_data()?;
        file.seek(SeekFrom::Start(length))?;
        Self::start(file, path)
    }

    fn start(mut file: File, path: PathBuf) -> Result<Self> {
        let (commands, received) = mpsc::channel();
        let synced = Arc::new(AtomicU64::new(file.stream_position()?));
        let length = synced.clone();
        std::thread::Builder::new()
            .name("raw-log".into())
            .spawn(move || write_loop(file, &path, &received, &length))?;
        Ok(Self { commands, synced })
    }

    /// Never waits. A failure shows at the next [`Self::sync`].
    pub fn append(&self, record: Record) {
        let _ = self.commands.send(Command::Append(record));
    }

    /// Resolves to the log's length once everything appended before this call is on disk.
    pub fn sync(&self) -> impl Future<Output = Result<u64, Problem>> + use<> {
        let (done, synced) = oneshot::channel();
        let _ = self.commands.send(Command::Sync(done));
        async {
            synced
                .await
                .unwrap_or_else(|_| Err(Problem::failure("the raw log's writer has stopped")))
        }
    }

    /// Lets `finalize` have the log. Call it once nothing more will be appended.
    pub async fn release(&self) {
        let (done, unlocked) = oneshot::channel();
        let _ = self.commands.send(Command::Unlock(done));
        let _ = unlocked.await;
    }

    /// How much of the log is on disk, as it grows.
    pub fn synced_length(&self) -> Arc<AtomicU64> {
        self.synced.clone()
    }
}

/// Until the file is closed. Some network file systems have no locks, and must do without.
fn keep_finalize_out(log: &File) {
    let _ = log.lock();
}

fn write_loop(file: File, path: &Path, commands: &mpsc::Receiver<Command>, synced: &AtomicU64) {
    let mut file = BufWriter::new(file);
    // After one failure nothing more is written: what a failed sync left is unknown.
    let mut length: io::Result<u64> = Ok(synced.load(Ordering::Acquire));
    while let Ok(first) = commands.recv() {
        let mut waiting = Vec::new();
        for command in [first].into_iter().chain(commands.try_iter()) {
            match command {
                Command::Append(record) => {
                    length = length.and_then(|length| Ok(length + write(&mut file, &record)?))
                }
                Command::Sync(done) => waiting.push(done),
                Command::Unlock(done) => drop((file.get_ref().unlock(), done.send(()))),
            }
        }
        length = length.and_then(|length| {
            file.flush()?;
            if !waiting.is_empty() && length > synced.load(Ordering::Acquire) {
                file.get_ref().sync_data()?;
                synced.store(length, Ordering::Release);
            }
            Ok(length)
        });
        let failure = |error| Problem::failure(format!("cannot write {}: {error}", path.display()));
        waiting
            .into_iter()
            .for_each(|done| drop(done.send(length.as_ref().copied().map_err(failure))));
    }
}

fn write(file: &mut impl Write, record: &Record) -> io::Result<u64> {
    let mut body = serde_json::to_vec(record)?;
    body.push(b'\n');
    if let Record::Node(_, NodeRecord::Batch { bytes, .. }) = record {
        body.extend(bytes);
    }
    file.write_all(&(body.len() as u32).to_le_bytes())?;
    file.write_all(&crc32fast::hash(&body).to_le_bytes())?;
    file.write_all(&body)?;
    Ok(8 + body.len() as u64)
}
