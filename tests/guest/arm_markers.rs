//! The ITT library on aarch64.

use support::itt::{GATED, flags_for};

use crate::machines::{COUNTING_16K, Job};

pub const JOB: Job = Job {
    name: "markers",
    build: || format!("$CC $SRC/marked.c -o marked {}", flags_for("aarch64-linux-gnu-gcc")),
    run: || {
        format!("fleetprof record --start-paused -o out/gated -- ./marked {GATED} odd resume odd")
    },
};

#[test]
fn the_library_works_on_arm_with_16k_pages() {
    let tables = COUNTING_16K.outcome_of(&JOB).tables("job/out/gated");
    assert_eq!((&*tables.spinners(), tables.warnings()), ("b", vec![]));
    assert_eq!(["test", "second", "flush"].map(|name| tables.region_count(name)), [2, 1, 1]);
}
