//! The ITT library on aarch64.

use crate::machines::{COUNTING_16K, Job};

pub const JOB: Job = Job {
    name: "markers",
    build: "CC=aarch64-linux-gnu-gcc $SRC/../../examples/markers/build-ittnotify ../itt
        $CC $SRC/marked.c -o marked -I../itt/include ../itt/libittnotify.a -ldl",
    run: "fleetprof record --start-paused -o out/gated -- \
        ./marked a=0.05 resume frame b=0.1 /frame pause c=0.05 odd resume odd",
};

#[test]
fn the_library_works_on_arm_with_16k_pages() {
    let tables = COUNTING_16K.outcome_of(&JOB).tables("job/out/gated");
    assert_eq!((&*tables.spinners(), tables.warnings()), ("b", vec![]));
    assert_eq!(["test", "second", "flush"].map(|name| tables.region_count(name)), [2, 1, 1]);
}
