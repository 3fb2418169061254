//! Adds to the raw log of a `record` that was killed what its own agents had sealed but not sent.

use std::path::{Path, PathBuf};

use anyhow::Result;
use fleetprof_agent::Spool;
use fleetprof_results::manifest::{Manifest, State};
use fleetprof_shared::batch::{BatchKey, account_in, files_of, names_in};
use fleetprof_shared::messages::Pulled;
use fleetprof_shared::time::NodeTime;
use fleetprof_shared::timeline::Edit;

use super::nearby::Entry;
use crate::finalize::{lock_log, pack_unless_cached};
use crate::raw_log::{Header, LogReader, LogWriter, NodeRecord, Record};

#[derive(Clone, Copy, Default)]
struct Logged {
    last_batch: Option<BatchKey>,
    has_knot: bool,
}

/// The spools go only at the end, so it can be stopped and run again.
pub fn take_in_spools(result: &Path, caches: &[PathBuf]) -> Result<()> {
    let unfinished = Manifest::read(result).ok().filter(|it| it.state != State::Finished);
    let is_it = |entry: &Entry| {
        unfinished.as_ref().is_some_and(|it| it.recording == entry.id.as_str())
            && !entry.is_running()
    };
    let entry = Entry::all().unwrap_or_default().into_iter().find(is_it);
    let Some(scratch) = entry.map(|entry| entry.scratch()).filter(|it| it.exists()) else {
        return Ok(());
    };
    let (file, mut reader) = (lock_log(result)?, LogReader::open(result)?);
    let header = reader.header()?;
    let Some(logged) = survey(&mut reader, header.nodes.len())? else { return Ok(()) };
    let (log, mut latest) = (LogWriter::reopen(file, result, reader.position())?, None);
    for ((index, node), logged) in header.nodes.iter().enumerate().zip(logged) {
        let folder = scratch.join(node.name.as_str()).join("spool").join(header.id.as_str());
        if folder.exists() {
            let copy = Copy { result, caches, header: &header, log: &log, index };
            latest = latest.max(copy.batches(&Spool::open(folder, u64::MAX)?, logged)?);
        }
    }
    // A ring is cut to what precedes its end.
    if let Some(until) = latest.filter(|_| header.plan.timing.keep_last.is_some()) {
        log.append(Record::Edited(Edit::End(header.clock.own_knot(until).fleet)));
    }
    log.close()?;
    let _ = std::fs::remove_dir_all(scratch);
    Ok(())
}

/// `None` if the recording never started.
fn survey(reader: &mut LogReader, nodes: usize) -> Result<Option<Vec<Logged>>> {
    let (mut logged, mut has_started) = (vec![Logged::default(); nodes], false);
    while let Some(record) = reader.next_before(u64::MAX)? {
        match record {
            Record::Started(_) => has_started = true,
            Record::Node(node, NodeRecord::Knot(_)) if node < nodes => logged[node].has_knot = true,
            Record::Node(node, NodeRecord::Batch { key, .. }) if node < nodes => {
                logged[node].last_batch = Some(key)
            }
            _ => {}
        }
    }
    Ok(has_started.then_some(logged))
}

struct Copy<'a> {
    result: &'a Path,
    caches: &'a [PathBuf],
    header: &'a Header,
    log: &'a LogWriter,
    index: usize,
}

impl Copy<'_> {
    /// Returns when the last one ends.
    fn batches(&self, spool: &Spool, mut logged: Logged) -> Result<Option<NodeTime>> {
        let mut latest = None;
        loop {
            let mut pulled = Pulled::default();
            spool.read_after(logged.last_batch, &mut pulled)?;
            for (key, bytes) in pulled.batches {
                let until = account_in(&bytes)?.until;
                if !std::mem::replace(&mut logged.has_knot, true) {
                    self.append(NodeRecord::Knot(self.header.clock.own_knot(until)));
                }
                self.keep_binaries(spool, &bytes)?;
                self.append(NodeRecord::Batch { key, bytes });
                (logged.last_batch, latest) = (Some(key), Some(until));
            }
            if !pulled.more_batches {
                return Ok(latest);
            }
        }
    }

    fn append(&self, record: NodeRecord) {
        self.log.append(Record::Node(self.index, record));
    }

    fn keep_binaries(&self, spool: &Spool, batch: &[u8]) -> Result<()> {
        for (_, content) in files_of(&names_in(batch)?.0) {
            pack_unless_cached(self.result, self.caches, content, || spool.binary(content.digest))?;
        }
        Ok(())
    }
}
