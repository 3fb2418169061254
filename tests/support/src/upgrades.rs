//! A program and a library in two versions, and the upgrade from one to the other.

use crate::results::Tables;

pub const OLD_AND_NEW: &str = "for age in old new; do
    $CC -DNAME=spin_$age $SRC/named.c -o app.$age
    $CC -DNAME=library_$age -DLIBRARY -shared -fPIC $SRC/named.c -o lib.$age
done
cp app.old app; cp lib.old lib.so; $CC $SRC/caller.c ./lib.so -o caller";

pub const UPGRADE: &str = "cp app.new next; mv next app; cp lib.new next; mv next lib.so";

#[track_caller]
pub fn expect_only_old(tables: &Tables) {
    tables.expect(&["spin_old", "outer", "main"], "complete");
    tables.expect(&["library_old", "outer", "main"], "complete");
    assert!(tables.frames.values().all(|frame| !frame.function.ends_with("_new")));
}
