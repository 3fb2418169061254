//! Stacks are whole, or say that they are not.

use support::programs::{expect_interrupted, record_stacks};
use support::sandbox::Sandbox;

const WITH_FRAME_POINTERS: &str = "$CC -fno-omit-frame-pointer -mno-omit-leaf-frame-pointer";

#[test]
fn a_stack_deeper_than_the_copy_is_marked_and_gets_the_size_that_helps() {
    let (tables, summary) = record_stacks("$CC", "", "26");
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
    record_stacks("$CC", "--stack-size 32KiB", "26").0.expect(&whole, "complete");
}

#[test]
fn a_stack_that_no_copy_can_hold_keeps_its_inner_frames() {
    for (case, caller) in [("200", "recurse"), ("array", "hold_array")] {
        let (tables, summary) = record_stacks("$CC", "", case);
        for sample in tables.expect(&["spin_deep", caller], "truncated") {
            assert_eq!(tables.calls(sample).last(), Some(&caller));
        }
        assert!(summary.contains("no --stack-size is known to help"), "{summary}");
    }
}

#[test]
fn frame_pointers_carry_a_stack_on_past_the_copy() {
    let whole = [&["spin_deep"][..], &["recurse"; 80], &["main"]].concat();
    let (tables, _) = record_stacks(WITH_FRAME_POINTERS, "", "shallow 80");
    let spliced = tables.expect(&whole, "complete");
    let shallow = tables.expect(&["spin_shallow", "main"], "complete");
    assert_eq!(tables.calls(spliced[0])[82..], tables.calls(shallow[0])[2..]);
    record_stacks(WITH_FRAME_POINTERS, "", "shallow array")
        .0
        .expect(&["spin_deep", "hold_array", "main"], "complete");

    // The kernel's chain has at most 127 frames.
    let inner = [&["spin_deep"][..], &["recurse"; 100]].concat();
    record_stacks(WITH_FRAME_POINTERS, "", "shallow 200").0.expect(&inner, "truncated");
}

#[test]
fn dwarf_gets_through_libc_and_frame_pointers_admit_doubt() {
    let (tables, _) = record_stacks(WITH_FRAME_POINTERS, "", "libc");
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

    let (tables, summary) = record_stacks(WITH_FRAME_POINTERS, "--stacks fp", "5 libc");
    tables.expect(&[&["spin_deep"][..], &["recurse"; 5], &["main"]].concat(), "doubtful");
    tables.expect(&["compare"], "doubtful");
    assert!(
        summary.contains("frame pointers are doubtful") && &*tables.nodes[0].stacks == "fp",
        "{summary}"
    );
}

#[test]
fn without_stacks_a_sample_has_only_its_own_function() {
    let (tables, summary) = record_stacks("$CC", "--stacks none", "5");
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
    let (tables, summary) = record_stacks(
        &format!("{WITH_FRAME_POINTERS} -no-pie -fno-reorder-functions"),
        "",
        "assembly",
    );
    for sample in tables.expect(&["spin_assembly"], "broken") {
        assert_eq!(tables.calls(sample), ["spin_assembly"]);
    }
    assert!(summary.contains("% of stacks end early"), "{summary}");
}

#[test]
fn a_program_without_tables_is_followed_by_its_frame_pointers() {
    let compiler =
        format!("{WITH_FRAME_POINTERS} -O1 -fno-asynchronous-unwind-tables -fno-toplevel-reorder");
    record_stacks(&compiler, "", "2")
        .0
        .expect(&["spin_deep", "recurse", "recurse", "main"], "doubtful");
}

#[test]
fn a_signal_handler_leads_to_the_very_function_that_it_interrupted() {
    expect_interrupted(
        &record_stacks("$CC", "", "signal").0,
        "complete",
        &["interrupted", "await_signal", "main"],
    );
    expect_interrupted(&record_stacks("$CC", "", "altstack").0, "broken", &["interrupted"]);
}
