//! Programs that are linked with Intel's own static library.

use std::process::Command;
use std::sync::OnceLock;

use super::process::Running;
use super::results::Tables;
use super::sandbox::{Sandbox, project};

/// What follows a source file on a compiler's command line.
pub fn flags() -> &'static str {
    static FLAGS: OnceLock<String> = OnceLock::new();
    FLAGS.get_or_init(|| flags_for("cc"))
}

/// Builds the library with that compiler.
pub fn flags_for(compiler: &str) -> String {
    let folder = format!("{}/itt-{compiler}", env!("CARGO_TARGET_TMPDIR"));
    let mut build = Command::new(project().join("examples/markers/build-ittnotify"));
    Running::start(build.arg(&folder).env("CC", compiler)).finish().exits(0);
    let folder = shlex::try_quote(&folder).unwrap();
    format!("-I{folder}/include {folder}/libittnotify.a -ldl")
}

/// A sandbox that has `./marked`.
pub fn marked() -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.script(&format!("$CC $SRC/marked.c -o marked {}", flags()));
    sandbox
}

impl Tables {
    /// Which of `spin_a`, `spin_b` and `spin_c` have any sample, as in `ac`.
    pub fn spinners(&self) -> String {
        "abc".chars().filter(|it| !self.within(&format!("spin_{it}")).is_empty()).collect()
    }

    /// How many regions of that name were counted.
    pub fn region_count(&self, name: &str) -> i64 {
        self.region_times.iter().filter(|row| &*row.name == name).map(|row| row.count).sum()
    }
}
