//! The file that `-o` names. It is written whole or not at all.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use fleetprof_results::manifest::MANIFEST;
use fleetprof_results::tables;
use fleetprof_shared::files::path_of_descriptor;
use fleetprof_shared::problem::Problem;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};

use super::output::stream;

pub struct Destination {
    /// With its links followed, so that the file is replaced and not the link.
    path: PathBuf,
}

impl Destination {
    /// Refuses a bad one before any work is done.
    pub fn check(asked: &Path) -> Result<Self, Problem> {
        let refuse = |why: &str| Problem::usage(format!("cannot write {}: {why}", asked.display()));
        let name = asked
            .file_name()
            .filter(|_| !asked.is_dir() && !asked.to_string_lossy().ends_with('/'));
        let name = name.ok_or_else(|| refuse("it is a folder; give -o a file"))?;
        let folder = Path::new(".").join(asked).with_file_name(".").canonicalize();
        let folder = folder.map_err(|error| refuse(&error.to_string()))?;
        let path = asked.canonicalize().unwrap_or_else(|_| folder.join(name));

        let is_in_result = |it: &Path| it.with_file_name(MANIFEST).exists();
        let is_table = |it: &Path| tables::NAMES.iter().any(|name| it.ends_with(name));
        if path.ancestors().any(|it| is_table(it) && is_in_result(it)) {
            return Err(refuse("a table's folder must hold only Parquet files; choose another -o"));
        }
        if path.ends_with(MANIFEST) && path.with_file_name(tables::NAMES[0]).exists() {
            return Err(refuse("it is a result's manifest; choose another -o"));
        }
        Ok(Self { path })
    }

    pub fn stream(&self, produce: impl FnOnce(&mut dyn Write) -> Result<()>) -> Result<()> {
        let name = self.path.display().to_string();
        let cannot = || format!("cannot write {name}");
        let present = fs::metadata(&self.path).ok();
        // A pipe or a device, such as /dev/null, must not be replaced.
        if present.as_ref().is_some_and(|it| !it.is_file()) {
            return stream(File::create(&self.path).with_context(cannot)?, &name, produce);
        }
        let permissions = present.map_or(Permissions::from_mode(0o666), |it| it.permissions());
        let (folder, mut builder) = (self.path.with_file_name("."), tempfile::Builder::new());
        let fill = |file: &File| {
            stream(file, &name, produce)?;
            file.sync_data().with_context(cannot)
        };
        // A file with no name leaves nothing behind if this is killed. NFS has no such files.
        let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
        let whole = match rustix::fs::open(&folder, flags, Mode::from_raw_mode(permissions.mode()))
        {
            Ok(nameless) if Path::new("/proc/self/fd").exists() => {
                let file = File::from(nameless);
                fill(&file)?;
                let own = path_of_descriptor(&file);
                let link = |to: &Path| Ok(linkat(CWD, &own, CWD, to, AtFlags::SYMLINK_FOLLOW)?);
                builder.make_in(&folder, link).with_context(cannot)?.into_temp_path()
            }
            _ => {
                let file =
                    builder.permissions(permissions).tempfile_in(&folder).with_context(cannot)?;
                fill(file.as_file())?;
                file.into_temp_path()
            }
        };
        whole.persist(&self.path).with_context(cannot)
    }
}
