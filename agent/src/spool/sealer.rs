//! Gives batches their keys and puts them in the spool. What it cannot take is counted in the next.

use fleetprof_shared::batch::{Account, Batch, BatchKey, Loss};
use fleetprof_shared::limits::MESSAGE_BYTES;

use super::Spool;

/// Leaves room for the rest of a pull.
const LARGEST_BATCH: usize = MESSAGE_BYTES / 4 * 3;

pub struct Sealer {
    /// For the next batch.
    key: BatchKey,
    carried: Account,
    lost_calls: u64,
}

#[derive(Debug)]
pub enum Unsealed {
    /// Its span is a gap, and its samples are counted as lost. A new segment has begun.
    Lost(anyhow::Error),
    /// It is larger than the room that was given, and nothing is kept of it.
    TooLarge,
}

impl Sealer {
    pub fn new(incarnation: u32) -> Self {
        let key = BatchKey { incarnation, ..BatchKey::default() };
        Self { key, carried: Account::default(), lost_calls: 0 }
    }

    pub fn next_key(&self) -> BatchKey {
        self.key
    }

    pub fn start_segment(&mut self) {
        self.key = BatchKey { segment: self.key.segment + 1, sequence: 0, ..self.key };
    }

    /// Returns its size.
    pub fn seal(&mut self, spool: &Spool, mut batch: Batch, room: u64) -> Result<u64, Unsealed> {
        let own = std::mem::replace(&mut batch.account, self.carried.clone());
        batch.account.absorb(own);
        let gating = &mut batch.markers.gating;
        gating.lost_calls = gating.lost_calls.saturating_add(self.lost_calls);
        let stored = match batch.encode() {
            Ok(bytes) if bytes.len() as u64 > room => return Err(Unsealed::TooLarge),
            Ok(bytes) if bytes.len() > LARGEST_BATCH => {
                Err(anyhow::anyhow!("a batch was too large"))
            }
            Ok(bytes) => spool.store(self.key, &bytes, batch.account.until).map(|()| bytes.len()),
            Err(error) => Err(error),
        };
        match stored {
            Ok(bytes) => {
                let (key, samples) = (self.key, batch.samples.len());
                tracing::debug!(
                    samples,
                    "sealed {}-{}-{}",
                    key.incarnation,
                    key.segment,
                    key.sequence
                );
                (self.carried, self.lost_calls) = Default::default();
                self.key.sequence += 1;
                Ok(bytes as u64)
            }
            Err(error) => {
                self.carry(batch);
                self.start_segment();
                Err(Unsealed::Lost(error))
            }
        }
    }

    fn carry(&mut self, Batch { account, samples, markers, .. }: Batch) {
        self.carried = Account { covered: Vec::new(), counted_cpu: Vec::new(), ..account };
        self.carried.lose(Loss::Spool, samples.len() as u64);
        self.carried.warnings.sort();
        self.carried.warnings.dedup();
        self.lost_calls = markers.gating.lost_calls.saturating_add(markers.gating.calls);
    }

    /// Tells of the losses that no batch has had room for.
    pub fn close(&mut self, spool: &Spool) {
        let mut last = Batch { account: std::mem::take(&mut self.carried), ..Batch::default() };
        last.markers.gating.lost_calls = std::mem::take(&mut self.lost_calls);
        if let Some(bytes) = (last != Batch::default()).then(|| last.encode().ok()).flatten() {
            spool.store_regardless(self.key, &bytes, last.account.until);
            self.key.sequence += 1;
        }
    }
}
