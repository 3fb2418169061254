//! The kernel's frames.

use support::needs;
use support::sandbox::Sandbox;

#[test]
fn kernel_frames_are_named_on_top_of_the_users_or_are_one_frame_where_hidden() {
    needs::root();
    needs::condition(
        "kernel addresses",
        "grep -q '^f.* _stext' /proc/kallsyms",
        "run `sysctl kernel.kptr_restrict=1`",
    );
    let sandbox = Sandbox::new();
    sandbox.build("awkward", &[]);
    let hidden = sandbox.script(
        "fleetprof record -o named -- ./awkward 2> /dev/null
        sed 's/^[0-9a-f]*/0000000000000000/' /proc/kallsyms > zeros
        unshare --mount sh -c 'mount --bind zeros /proc/kallsyms && fleetprof record -o hidden -- ./awkward'",
    );
    let tables = sandbox.tables("named");
    let through_vfs = tables.under("vfs_read");
    let reading: Vec<_> =
        through_vfs.iter().filter(|sample| tables.calls(sample).contains(&"read_random")).collect();
    assert!(reading.len() > 100 && tables.warnings().is_empty());
    for sample in reading {
        let mut modules: Vec<_> = tables.frames_of(sample).map(|frame| &*frame.module).collect();
        modules.dedup();
        assert_eq!(
            (&modules[..3], tables.status(sample)),
            (&["[kernel]", "libc.so.6", "awkward"][..], "complete")
        );
    }

    hidden.says("/proc/kallsyms hides their addresses; set kernel.kptr_restrict");
    let tables = sandbox.tables("hidden");
    let is_intact = |sample: &&&_| {
        tables.calls(sample).starts_with(&["[kernel]", "read", "read_random", "main"])
    };
    assert!(tables.within("[kernel]").iter().filter(is_intact).count() > 100);
    assert!(
        tables
            .frames
            .values()
            .all(|frame| &*frame.module != "[kernel]" || &*frame.function == "[kernel]")
    );
}
