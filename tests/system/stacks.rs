//! Stacks are whole, or say that they are not.

use crate::support::results::Tables;
use crate::support::sandbox::Sandbox;
use crate::support::{is_root, machine_has};

const WITH_FRAME_POINTERS: &str = "$CC -fno-omit-frame-pointer -mno-omit-leaf-frame-pointer";
const ALL_LINKERS: &str = "ld.bfd -v && ld.gold -v && ld.lld -v && ld.mold -v";

/// Builds `stacks.c`, and returns the result and the summary.
fn record(compiler: &str, options: &str, cases: &str) -> (Tables, String) {
    let sandbox = Sandbox::new();
    let script = format!(
        "{compiler} $SRC/stacks.c -o stacks; fleetprof record -o out {options} -- ./stacks {cases}"
    );
    let summary = sandbox.script(&script).stderr;
    (sandbox.tables("out"), summary)
}

#[test]
fn every_linker_and_layout_gives_the_same_stack() {
    if !machine_has("the bfd, gold, lld and mold linkers", ALL_LINKERS) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.script(
        r#"mkdir bin; for ld in bfd gold lld mold; do
            $CC -fuse-ld=$ld -DNAME=${ld}_pie $SRC/named.c -o bin/$ld-pie
            $CC -fuse-ld=$ld -DNAME=${ld}_fixed -no-pie $SRC/named.c -o bin/$ld-fixed
            $CC -fuse-ld=$ld -DNAME=${ld}_static -static $SRC/named.c -o bin/$ld-static
            $CC -fuse-ld=$ld -DNAME=${ld}_shared -DLIBRARY -shared -fPIC $SRC/named.c -o lib$ld.so
            $CC -fuse-ld=$ld $SRC/caller.c ./lib$ld.so -o bin/$ld-shared
        done
        fleetprof record -o out -- sh -c 'for program in bin/*; do $program 0.1; done'"#,
    );
    let tables = sandbox.tables("out");
    for linker in ["bfd", "gold", "lld", "mold"] {
        for layout in ["pie", "fixed", "static", "shared"] {
            let samples =
                tables.expect(&[&format!("{linker}_{layout}"), "outer", "main"], "complete");
            assert_eq!(tables.calls(samples[0]).last(), Some(&"_start"));
        }
    }
}

#[test]
fn a_plt_stub_is_named_after_its_target_and_has_its_true_caller() {
    if !machine_has("the bfd, gold, lld and mold linkers", ALL_LINKERS) {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.script(
        r#"mkdir bin; $CC -DLIBRARY -shared -fPIC $SRC/named.c -o libnamed.so
        link() { name=$1; shift; $CC $SRC/caller.c ./libnamed.so -o bin/$name "$@"; }
        for ld in bfd gold lld mold; do link $ld -fuse-ld=$ld -Wl,-z,lazy; done
        link now -Wl,-z,now
        link ibt -fcf-protection -Wl,-z,ibtplt
        link lld-ibt -fuse-ld=lld -fcf-protection -Wl,-z,force-ibt 2> /dev/null
        fleetprof record --frequency 2999 -o out -- sh -c 'for program in bin/*; do $program plt; done'"#,
    );
    let tables = sandbox.tables("out");
    let in_stubs = tables.expect(&["empty@plt", "call_often", "main"], "complete");
    for program in ["bfd", "gold", "lld", "mold", "now", "ibt", "lld-ibt"] {
        assert!(in_stubs.iter().any(|sample| &*sample.module == program), "{program} has no stub");
    }
    let is_own =
        |name: &str| ["call_often", "empty", "empty@plt", "clock_gettime@plt"].contains(&name);
    for sample in tables.under("call_often") {
        let is_in_program = Some(&sample.module) == sample.process.as_ref();
        assert!(!is_in_program || is_own(&sample.function), "{sample:?}");
    }
}

#[test]
fn a_stack_deeper_than_the_copy_is_marked_and_gets_the_size_that_helps() {
    let (tables, summary) = record("$CC", "", "26");
    let cut = tables.expect(&["spin_deep", "recurse", "recurse"], "truncated");
    assert!(tables.calls(cut[0])[1..].iter().all(|caller| *caller == "recurse"));
    assert!(tables.nodes[0].truncated_samples >= cut.len() as i64);
    assert_eq!(tables.nodes[0].suggested_stack_bytes, Some(32 << 10));
    assert!(
        summary
            .contains("% of stacks are deeper than the part copied; --stack-size 32KiB would help"),
        "{summary}"
    );

    let whole = [&["spin_deep"][..], &["recurse"; 26], &["main"]].concat();
    record("$CC", "--stack-size 32KiB", "26").0.expect(&whole, "complete");
}

#[test]
fn a_stack_that_no_copy_can_hold_keeps_its_inner_frames() {
    for (case, caller) in [("200", "recurse"), ("array", "hold_array")] {
        let (tables, summary) = record("$CC", "", case);
        for sample in tables.expect(&["spin_deep", caller], "truncated") {
            assert_eq!(tables.calls(sample).last(), Some(&caller));
        }
        assert!(summary.contains("no --stack-size is known to help"), "{summary}");
    }
}

#[test]
fn frame_pointers_carry_a_stack_on_past_the_copy() {
    let whole = [&["spin_deep"][..], &["recurse"; 80], &["main"]].concat();
    let (tables, _) = record(WITH_FRAME_POINTERS, "", "shallow 80");
    let spliced = tables.expect(&whole, "complete");
    assert_eq!(tables.calls(spliced[0])[82..], tables.calls(tables.within("spin_shallow")[0])[2..]);
    record(WITH_FRAME_POINTERS, "", "shallow array")
        .0
        .expect(&["spin_deep", "hold_array", "main"], "complete");

    // The kernel's chain has at most 127 frames.
    let inner = [&["spin_deep"][..], &["recurse"; 100]].concat();
    record(WITH_FRAME_POINTERS, "", "shallow 200").0.expect(&inner, "truncated");
}

#[test]
fn dwarf_gets_through_libc_and_frame_pointers_admit_doubt() {
    let (tables, _) = record(WITH_FRAME_POINTERS, "", "libc");
    let in_libc = tables.samples.iter().filter(|sample| &*sample.module == "libc.so.6");
    assert!(
        in_libc
            .filter(|sample| tables.calls(sample)[1..].starts_with(&["use_libc", "main"]))
            .count()
            > 40
    );
    for sample in tables.expect(&["compare"], "complete") {
        assert!(tables.calls(sample).windows(2).any(|pair| pair == ["use_libc", "main"]));
    }

    let (tables, summary) = record(WITH_FRAME_POINTERS, "--stacks fp", "5 libc");
    tables.expect(&[&["spin_deep"][..], &["recurse"; 5], &["main"]].concat(), "doubtful");
    tables.expect(&["compare"], "doubtful");
    assert!(
        summary.contains("frame pointers are doubtful") && &*tables.nodes[0].stacks == "fp",
        "{summary}"
    );
}

#[test]
fn without_stacks_a_sample_has_only_its_own_function() {
    let (tables, summary) = record("$CC", "--stacks none", "5");
    tables.expect(&["spin_deep"], "leaf");
    assert!(tables.samples.iter().all(|sample| tables.calls(sample).len() == 1));
    assert!(
        !summary.contains("note: ") || tables.nodes[0].kernel_visible == Some(false),
        "{summary}"
    );
}

#[test]
fn unwind_tables_are_found_in_debug_frame_and_without_section_headers() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "bare='-g -fno-asynchronous-unwind-tables'
        $CC $bare -DNAME=in_debug_frame $SRC/named.c -o own
        $CC $bare -DNAME=in_debug_file $SRC/named.c -o split
        objcopy --only-keep-debug --compress-debug-sections split split.debug
        objcopy --strip-all --add-gnu-debuglink=split.debug split
        $CC $SRC/named.c -o headless
        dd if=/dev/zero of=headless bs=1 seek=40 count=8 conv=notrunc
        fleetprof record -o out -- ./own 0.1 ./split 0.1 ./headless 0.1",
    );
    let tables = sandbox.tables("out");
    tables.expect(&["in_debug_frame", "outer", "main"], "complete");
    tables.expect(&["in_debug_file", "outer", "main"], "complete");
    let headless: Vec<_> =
        tables.samples.iter().filter(|sample| &*sample.module == "headless").collect();
    assert!(
        headless.len() > 40 && headless.iter().all(|sample| tables.status(sample) == "complete")
    );
}

#[test]
fn assembly_without_tables_ends_the_stack_rather_than_skip_a_caller() {
    // Linked so, the assembly comes straight after start-up code that does keep a frame pointer.
    let (tables, summary) =
        record(&format!("{WITH_FRAME_POINTERS} -no-pie -fno-reorder-functions"), "", "assembly");
    for sample in tables.expect(&["spin_assembly"], "broken") {
        assert_eq!(tables.calls(sample), ["spin_assembly"]);
    }
    assert!(summary.contains("% of stacks end early"), "{summary}");
}

#[test]
fn a_program_without_tables_is_followed_by_its_frame_pointers() {
    let compiler =
        format!("{WITH_FRAME_POINTERS} -O1 -fno-asynchronous-unwind-tables -fno-toplevel-reorder");
    record(&compiler, "", "2").0.expect(&["spin_deep", "recurse", "recurse", "main"], "doubtful");
}

#[track_caller]
fn expect_interrupted(tables: &Tables, status: &str, callers: &[&str]) {
    for sample in tables.expect(&["spin_handler", "handler"], status) {
        let calls = tables.calls(sample);
        assert!(calls[3..].starts_with(callers), "{calls:?}");
    }
}

#[test]
fn a_signal_handler_leads_to_the_very_function_that_it_interrupted() {
    expect_interrupted(
        &record("$CC", "", "signal").0,
        "complete",
        &["interrupted", "await_signal", "main"],
    );
    expect_interrupted(&record("$CC", "", "altstack").0, "broken", &["interrupted"]);
}

#[test]
fn so_it_does_with_musl_whose_trampoline_has_no_tables() {
    if machine_has("musl-gcc", "musl-gcc --version") {
        let (tables, _) = record("musl-gcc -O2 -static", "", "signal");
        let status = tables.status(tables.within("spin_handler")[0]);
        expect_interrupted(&tables, status, &["interrupted", "await_signal", "main"]);
    }
}

#[test]
fn kernel_frames_are_named_on_top_of_the_users_or_are_one_frame_where_hidden() {
    if !is_root() || !machine_has("kernel addresses", "grep -q '^f.* _stext' /proc/kallsyms") {
        return;
    }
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
