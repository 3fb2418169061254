//! `raw/names`: every name in the tables, as zstd-compressed lines of JSON. With it a later replay
//! needs neither the nodes nor the binaries, and never knows less than an earlier one.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fleetprof_results::layout::{create_file, raw_folder};
use fleetprof_shared::batch::FileOffset;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use super::Naming;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Line {
    Frame { binary: String, offset: FileOffset, naming: Naming },
    Warnings { binary: String, warnings: Vec<String> },
}

/// What the last finalization knew of one binary.
#[derive(Default)]
pub struct Remembered {
    pub frames: FxHashMap<FileOffset, Naming>,
    pub warnings: Option<Vec<String>>,
}

pub struct Journal {
    path: PathBuf,
    earlier: FxHashMap<String, Remembered>,
    writer: BufWriter<zstd::Encoder<'static, File>>,
}

impl Journal {
    /// Damage costs only the work of resolving the names again.
    pub fn open(result: &Path) -> Result<Self> {
        let (path, mut earlier) =
            (raw_folder(result).join("names"), FxHashMap::<_, Remembered>::default());
        let lines =
            File::open(&path).and_then(zstd::Decoder::new).map(|text| BufReader::new(text).lines());
        for line in lines.into_iter().flatten() {
            // The checksum comes last, so a failure casts doubt on all that came before.
            let Ok(line) = line else {
                earlier.clear();
                break;
            };
            match serde_json::from_str(&line) {
                Ok(Line::Frame { binary, offset, naming }) if !naming.calls.is_empty() => {
                    earlier.entry(binary).or_default().frames.insert(offset, naming);
                }
                Ok(Line::Warnings { binary, warnings }) => {
                    earlier.entry(binary).or_default().warnings = Some(warnings)
                }
                _ => {}
            }
        }
        let staged = path.with_extension("staged");
        let file =
            create_file(&staged).with_context(|| format!("cannot write {}", staged.display()))?;
        let mut encoder = zstd::Encoder::new(file, 1)?;
        encoder.include_checksum(true)?;
        Ok(Self { path, earlier, writer: BufWriter::new(encoder) })
    }

    pub fn take_earlier(&mut self, binary: &str) -> Remembered {
        self.earlier.remove(binary).unwrap_or_default()
    }

    pub fn add_frame(&mut self, binary: &str, offset: FileOffset, naming: &Naming) -> Result<()> {
        self.write(&Line::Frame { binary: binary.into(), offset, naming: naming.clone() })
    }

    pub fn add_warnings(&mut self, binary: &str, warnings: &[String]) -> Result<()> {
        self.write(&Line::Warnings { binary: binary.into(), warnings: warnings.into() })
    }

    fn write(&mut self, line: &Line) -> Result<()> {
        let mut write = || {
            serde_json::to_writer(&mut self.writer, line)?;
            self.writer.write_all(b"\n")
        };
        write().with_context(|| format!("cannot write {}", self.path.display()))
    }

    /// Takes the place of the earlier journal.
    pub fn publish(self) -> Result<()> {
        let publish = || {
            self.writer.into_inner().map_err(|error| error.into_error())?.finish()?.sync_data()?;
            fs::rename(self.path.with_extension("staged"), &self.path)
        };
        publish().with_context(|| format!("cannot write {}", self.path.display()))
    }
}
