//! `finalize`, `archive`, `--no-finalize` and `--discard-raw`.

use rustix::process::Signal;

use crate::support::sandbox::Sandbox;
use crate::support::{fleet::fleet, is_root};

/// `app` is stripped, and its debug file is in `far`.
const STRIPPED: &str =
    "mkdir far; $CC -g $SRC/named.c -o app; objcopy --only-keep-debug app far/app.dbg; strip app";

#[test]
fn finalize_gives_the_very_files_of_the_live_result() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "$CC -g $SRC/split.c -o split
        fleetprof record --local-nodes 3 --window 0s..1s --window 1.5s.. -o out -- ./split 1.2
        cp -r out again; rm -r again/samples again/frames again/raw/names; fleetprof finalize again
        diff -r out again
        rm -r .cache split; fleetprof finalize again; diff -r out again",
    );
    assert!(sandbox.tables("again").under("burst").len() > 500);
}

#[test]
fn among_fifty_thousand_functions_each_inlined_call_has_its_own_line_with_no_outside_tool() {
    const FUNCTIONS: usize = 50_000;
    let sandbox = Sandbox::new();
    let mut source = "static inline __attribute__((always_inline)) void spin(void) { for (int n = 4000; n; n--); }\n".to_owned();
    let lines = 2..FUNCTIONS + 2;
    source.extend(lines.clone().map(|line| format!("void on_line_{line}(void) {{ spin(); }}\n")));
    source += "void (*all[])(void) = {";
    source.extend(lines.map(|line| format!("on_line_{line},")));
    source += "0};\n#include <time.h>\n";
    source +=
        "int main(void) { while (clock() < 2000000) for (int at = 0; all[at]; at++) all[at](); }\n";
    std::fs::write(sandbox.path("many.c"), source).unwrap();
    let mut compiler = sandbox.shell("cc -g many.c -o many");
    while !compiler.has_exited() {
        std::thread::sleep(std::time::Duration::from_millis(100));
    }
    compiler.finish().exits(0);
    sandbox.script("ours=$(command -v fleetprof); PATH=/nowhere $ours record -q -o out -- ./many");

    let tables = sandbox.tables("out");
    let mut callers = std::collections::HashSet::new();
    for sample in &tables.samples {
        if let [inner, outer, ..] = Vec::from_iter(tables.frames_of(sample))[..]
            && &*inner.function == "spin"
        {
            assert!(inner.inlined && inner.line == Some(1), "{inner:?}");
            assert_eq!(*outer.function, format!("on_line_{}", outer.line.unwrap()));
            callers.insert(outer.line);
        }
    }
    assert!(callers.len() > 500, "{}", callers.len());
}

#[test]
fn no_finalize_leaves_all_that_a_later_finalize_needs() {
    let sandbox = Sandbox::new();
    sandbox.build("named", &[]);
    let advice = "`fleetprof finalize fleetprof-001`";
    sandbox.run("record --no-finalize -- sh -c './named 0.2; exit 7'").exits(7).says(advice);
    assert!(!sandbox.has("fleetprof-001/samples"));
    sandbox.run("report").exits(2).says(advice);
    sandbox.script("rm -r .cache named; fleetprof finalize").says("spin_named");
    let tables = sandbox.tables("fleetprof-001");
    tables.expect(&["spin_named", "outer", "main"], "complete");
    assert_eq!(tables.nodes[0].exit_code, Some(7));
}

#[test]
fn symbols_can_be_added_later_and_are_never_taken_away() {
    let sandbox = Sandbox::new();
    let summary = sandbox.script(&format!("{STRIPPED}; fleetprof record -o out -- ./app 0.2"));
    summary
        .says("without symbols, shown as MODULE+0xOFFSET, in app (")
        .says("finalize RESULT --search-dir DIR");
    let before = sandbox.tables("out");
    assert!(before.under("spin_named").is_empty());

    // The binary itself is not needed for that.
    assert!(
        !sandbox
            .script("rm -r .cache app; fleetprof finalize out --search-dir far")
            .stderr
            .contains("without symbols")
    );
    let named = sandbox.tables("out");
    named.expect(&["spin_named", "outer", "main"], "complete");
    assert!(named.under("burst").len() > 100);
    assert!(
        named
            .samples
            .iter()
            .map(|sample| sample.time_ns)
            .eq(before.samples.iter().map(|sample| sample.time_ns))
    );

    sandbox.script("strip --strip-debug far/app.dbg; fleetprof finalize out --search-dir far; rm -r far; fleetprof finalize out");
    assert_eq!(sandbox.tables("out"), named);
    sandbox
        .shell("rm out/raw/names; fleetprof finalize out")
        .finish()
        .exits(125)
        .says("would have fewer names");
    sandbox
        .shell("truncate -s -20 out/raw/log; fleetprof finalize out")
        .finish()
        .exits(125)
        .says("left as they are");
    assert_eq!(sandbox.tables("out"), named);
}

#[test]
fn finalize_can_be_killed_at_any_point_and_run_again() {
    let sandbox = Sandbox::new();
    sandbox.script(&format!(
        "{STRIPPED}; fleetprof record --stacks none -o out -- ./app 0.2; cp -r out whole; fleetprof finalize whole --search-dir far"
    ));
    let (before, after) = (sandbox.tables("out"), sandbox.tables("whole"));
    // Each file shows that it has got to another stage.
    for file in [
        "raw/names.staged",
        "raw/samples-0.staged",
        "raw/calls-0.staged",
        "raw/recordings-0.staged",
    ] {
        sandbox.script("rm -rf copy; cp -r out copy");
        let mut finalize = sandbox.start("finalize copy --search-dir far");
        while !sandbox.has(&format!("copy/{file}")) && !finalize.has_exited() {
            std::thread::yield_now();
        }
        drop(finalize);
        let report = sandbox.run("report copy");
        if report.status == 0 {
            assert!([&before, &after].contains(&&sandbox.tables("copy")), "killed at {file}");
        } else {
            report.says("fleetprof finalize copy");
        }
        sandbox.script("fleetprof finalize copy --search-dir far; diff -r copy whole");
    }
}

#[test]
fn a_running_recording_is_left_alone_and_a_killed_one_is_completed() {
    let sandbox = Sandbox::new();
    sandbox.build("named", &[]);
    let mut record = sandbox.start("record --duration 1h --discard-raw -o out -- ./named done");
    sandbox.wait_for_samples("out");
    sandbox.wait_for_samples("out");
    sandbox.run("finalize out").exits(2).says("still being recorded");
    sandbox.run("archive out").exits(2).says("still being recorded");
    record.signal(Signal::KILL);
    record.finish();
    sandbox.run("report out").exits(2).says("`fleetprof finalize RESULT`");
    sandbox.script("printf torn >> out/raw/log; fleetprof finalize out").says("cut short");
    let tables = sandbox.tables("out");
    tables.expect(&["spin_named", "outer", "main"], "complete");
    assert_eq!(
        (tables.recording.end_ns, tables.node_statuses()),
        (tables.windows[0].end_ns, vec!["partial"])
    );
    let torn = "printf torn >> out/raw/log; fleetprof finalize --discard-raw out";
    sandbox.shell(torn).finish().exits(125).says("not discarded unread");
    sandbox.script(
        "fleetprof report out; fleetprof archive out; fleetprof finalize out.tar.gz -o again",
    );
    assert_eq!(sandbox.tables("again"), tables);
    assert_eq!(sandbox.json("list")[0]["state"], "finished");
}

#[test]
fn discard_raw_leaves_the_tables_alone_here_and_on_a_standing_coordinator() {
    let sandbox = Sandbox::new();
    sandbox.build("named", &[]);
    sandbox.script(
        "fleetprof record --discard-raw -o out -- ./named 0.1
        fleetprof record --no-finalize -o later -- ./named 0.1; fleetprof finalize --discard-raw later",
    );
    let _fleet = fleet(&sandbox, 1);
    sandbox.script("fleetprof record --ticket state/operator.ticket --all --discard-raw -o far -- ./named 0.1; ln -s state/recordings/* kept");
    for result in ["out", "later", "far", "kept"] {
        sandbox.tables(result).expect(&["spin_named", "outer", "main"], "complete");
        assert!(
            !sandbox.has(&format!("{result}/raw")) && !sandbox.has(&format!("{result}/binaries")),
            "{result}"
        );
    }
    sandbox.run("finalize out").exits(2).says("discarded");
}

#[test]
fn an_archive_finalizes_where_there_is_no_binary_cache_or_debug_file() {
    if !is_root() {
        return;
    }
    let (sandbox, elsewhere) = (Sandbox::new(), Sandbox::new());
    let packed = sandbox.script(&format!(
        "{STRIPPED}; $CC -g -gsplit-dwarf -DNAME=spin_split -c $SRC/named.c; $CC named.o -o split; mv named.dwo far
        fleetprof record -o out -- ./app 0.1 ./split 0.1; cp -r out before
        fleetprof archive out --search-dir far; diff -r out before
        fleetprof finalize out --search-dir far"
    ));
    assert_eq!(packed.stdout, "out.tar.gz\n");
    sandbox.run("archive out").exits(2).says("never overwritten");
    let expected = sandbox.tables("out");
    assert!(expected.within("spin_split").iter().any(|sample| &*sample.function == "burst"));
    std::fs::copy(sandbox.path("out.tar.gz"), elsewhere.path("out.tar.gz")).unwrap();
    drop(sandbox);

    // Without the journal and the tables, the names can come only from the packed files.
    elsewhere.script(
        "unshare --mount sh -ec '! test -d /usr/lib/debug || mount -t tmpfs none /usr/lib/debug
            fleetprof finalize out.tar.gz
            mkdir bare; tar -xzf out.tar.gz -C bare; rm -r bare/out/raw/names bare/out/frames; fleetprof finalize bare/out'",
    );
    assert_eq!(elsewhere.tables("out"), expected);
    assert_eq!(elsewhere.tables("bare/out"), expected);
    let cut = "head -c 5000 out.tar.gz > cut.tar.gz; fleetprof finalize cut.tar.gz";
    elsewhere.shell(cut).finish().exits(2).says("cannot unpack cut.tar.gz");
    assert!(!elsewhere.has("cut"));
}
