//! The command's output. It goes to files, not pipes, so that the command neither waits for the
//! agent nor dies with it.

use std::fs::File;
use std::io::{Read, Seek, SeekFrom};
use std::os::unix::fs::OpenOptionsExt;

use anyhow::Result;
use fleetprof_shared::messages::{OUTPUT_STREAMS, Pull, Pulled};
use fleetprof_shared::units::written_size;
use rustix::fs::{FallocateFlags, fallocate};

use super::{PULL_BYTES, Spool};

impl Spool {
    /// stdin, stdout and stderr for the command.
    pub(crate) fn command_streams(&self) -> Result<[File; 3]> {
        let create = |name| {
            File::options().create(true).append(true).mode(0o600).open(self.folder.join(name))
        };
        Ok([File::open("/dev/null")?, create(OUTPUT_STREAMS[0])?, create(OUTPUT_STREAMS[1])?])
    }

    pub(crate) fn serve_output(&self, pull: Pull, pulled: &mut Pulled) -> Result<()> {
        let offsets = pull.output_offsets.into_iter().flatten();
        for ((name, offset), output) in OUTPUT_STREAMS.iter().zip(offsets).zip(&mut pulled.output) {
            // A command that shares the terminal has no output files.
            let Ok(mut file) = File::open(self.folder.join(name)) else { continue };
            if file.metadata()?.len() > self.output_capacity {
                pulled.progress.trouble.get_or_insert(format!(
                    "its command's {name} past {} was discarded; send it to a file, or raise the \
                     agent's --spool-limit",
                    written_size(self.output_capacity)
                ));
            }
            file.seek(SeekFrom::Start(offset))?;
            let wanted = self.output_capacity.saturating_sub(offset).min(PULL_BYTES as u64);
            pulled.more_output |= file.take(wanted).read_to_end(output)? == PULL_BYTES;
        }
        Ok(())
    }

    /// Gives back the space of all that is past the limit. The command's writes still succeed.
    pub(super) fn trim_output(&self) {
        for name in OUTPUT_STREAMS {
            if let Ok(file) = File::options().write(true).open(self.folder.join(name))
                && let Ok(found) = file.metadata()
                && found.len() > self.output_capacity
            {
                let hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
                let _ = fallocate(
                    &file,
                    hole,
                    self.output_capacity,
                    found.len() - self.output_capacity,
                );
            }
        }
    }
}
