//! Appends to a raw log from a thread of its own. One sync covers all that waited for it.
//!
//! Records stay in memory until they are synced, so after a failure they can be written again.

use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use fleetprof_results::layout::{create_file, create_folder, raw_folder};
use fleetprof_shared::files::is_out_of_space;
use fleetprof_shared::problem::Problem;
use tokio::sync::oneshot;

use super::{MAGIC, NodeRecord, Record, log_path};

/// More than this is synced without being asked for.
const MOST_UNSYNCED: usize = 8 << 20;

const RETRY: Duration = Duration::from_millis(250);

enum Command {
    Append(Record),
    Sync(oneshot::Sender<Result<u64, Problem>>),
    Write(oneshot::Sender<()>),
    Unlock(oneshot::Sender<()>),
}

pub struct LogWriter {
    commands: mpsc::Sender<Command>,
    synced: Arc<AtomicU64>,
}

impl LogWriter {
    pub fn create(result: &Path) -> Result<Self> {
        let create = || -> io::Result<File> {
            create_folder(&raw_folder(result))?;
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(log_path(result))?;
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
            let torn = create_file(&path.with_extension(format!("torn-at-{length}")));
            match torn.and_then(|mut torn| io::copy(&mut file, &mut torn)).map_err(Into::into) {
                // It was never acknowledged, so its node still has it.
                Err(error) if is_out_of_space(&error) => {}
                copied => drop(copied?),
            }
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
        let (written, unsynced, failure) = Default::default();
        let appender = Appender { file, path, synced: synced.clone(), unsynced, written, failure };
        std::thread::Builder::new()
            .name("raw-log".into())
            .spawn(move || appender.run(&received))?;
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

    /// Resolves once everything appended so far would outlast this process, if the disk takes it.
    pub async fn written(&self) {
        let (done, written) = oneshot::channel();
        let _ = self.commands.send(Command::Write(done));
        let _ = written.await;
    }

    /// Syncs and releases, for a caller that has no runtime.
    pub fn close(self) -> Result<()> {
        let ((synced, length), (unlocked, is_unlocked)) = (oneshot::channel(), oneshot::channel());
        let _ = self.commands.send(Command::Sync(synced));
        let length = length.blocking_recv();
        let _ = self.commands.send(Command::Unlock(unlocked));
        is_unlocked.blocking_recv()?;
        Ok(length?.map(drop)?)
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

struct Appender {
    file: File,
    path: PathBuf,
    synced: Arc<AtomicU64>,
    /// All that follows the synced length, and how much of it the file has been given.
    unsynced: Vec<u8>,
    written: usize,
    failure: Option<(Problem, Instant)>,
}

impl Appender {
    fn run(mut self, commands: &mpsc::Receiver<Command>) {
        while let Ok(first) = commands.recv() {
            let (mut for_sync, mut for_write) = (Vec::new(), Vec::new());
            for command in [first].into_iter().chain(commands.try_iter()) {
                match command {
                    Command::Append(record) => encode(&record, &mut self.unsynced),
                    Command::Sync(done) => for_sync.push(done),
                    Command::Write(done) => for_write.push(done),
                    Command::Unlock(done) => drop((self.file.unlock(), done.send(()))),
                }
            }
            let mut outcome = self.attempt(Self::write);
            drop(for_write);
            if !for_sync.is_empty() || self.unsynced.len() > MOST_UNSYNCED {
                outcome = outcome.and_then(|()| self.attempt(Self::sync));
            }
            let length = outcome.map(|()| self.synced.load(Ordering::Acquire));
            for_sync.into_iter().for_each(|done| drop(done.send(length.clone())));
        }
    }

    fn attempt(&mut self, step: fn(&mut Self) -> io::Result<()>) -> Result<(), Problem> {
        self.failure.take_if(|(_, at)| at.elapsed() >= RETRY);
        if let Some(Err(error)) = self.failure.is_none().then(|| step(self)) {
            let problem =
                Problem::failure(format!("cannot write {}: {error}", self.path.display()));
            self.failure = Some((problem, Instant::now()));
        }
        self.failure.clone().map_or(Ok(()), |(problem, _)| Err(problem))
    }

    fn write(&mut self) -> io::Result<()> {
        let offset = self.synced.load(Ordering::Acquire) + self.written as u64;
        self.file.write_all_at(&self.unsynced[self.written..], offset)?;
        self.written = self.unsynced.len();
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        // What a failed sync leaves is unknown, so then all of it is written again.
        if std::mem::take(&mut self.written) > 0 {
            self.file.sync_data()?;
            self.synced.fetch_add(self.unsynced.len() as u64, Ordering::Release);
            self.unsynced.clear();
            self.unsynced.shrink_to(MOST_UNSYNCED);
        }
        Ok(())
    }
}

fn encode(record: &Record, log: &mut Vec<u8>) {
    let mut body = serde_json::to_vec(record).expect("a record is plain data");
    body.push(b'\n');
    if let Record::Node(_, NodeRecord::Batch { bytes, .. }) = record {
        body.extend(bytes);
    }
    log.extend((body.len() as u32).to_le_bytes());
    log.extend(crc32fast::hash(&body).to_le_bytes());
    log.extend(body);
}
