//! libFuzzer's entry. `FUZZ_TARGET` chooses the target, whose seeds are written to `FUZZ_CORPUS`.

#![no_main]

use std::sync::LazyLock;

use fleetprof_fuzz::{TARGETS, Target};

static CHOSEN: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("FUZZ_TARGET").unwrap_or_default();
    TARGETS.iter().find(|target| target.name == name).expect("FUZZ_TARGET names no target")
});

fn write_seeds() {
    let Ok(corpus) = std::env::var("FUZZ_CORPUS") else { return };
    for (number, seed) in (CHOSEN.seeds)().iter().enumerate() {
        std::fs::write(format!("{corpus}/seed-{number}"), seed).unwrap();
    }
}

libfuzzer_sys::fuzz_target!(init: write_seeds(), |bytes: &[u8]| (CHOSEN.run)(bytes));
