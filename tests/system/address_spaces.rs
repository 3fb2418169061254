//! Each sample is named from the very file that was mapped at its address, at its time.

use std::collections::BTreeSet;

use crate::support::results::Tables;
use crate::support::sandbox::Sandbox;
use crate::support::{is_root, machine_has};

/// The agent then has no `/proc/PID/map_files`, and must find files by their paths.
const WITHOUT_MAP_FILES: &str = "setpriv --bounding-set=-sys_admin,-checkpoint_restore";

const OLD_AND_NEW: &str = "for age in old new; do
    $CC -DNAME=spin_$age $SRC/named.c -o app.$age
    $CC -DNAME=library_$age -DLIBRARY -shared -fPIC $SRC/named.c -o lib.$age
done
cp app.old app; cp lib.old lib.so; $CC $SRC/caller.c ./lib.so -o caller";

const UPGRADE: &str = "cp app.new next; mv next app; cp lib.new next; mv next lib.so";

#[track_caller]
fn expect_only_old(tables: &Tables) {
    tables.expect(&["spin_old", "outer", "main"], "complete");
    tables.expect(&["library_old", "outer", "main"], "complete");
    assert!(tables.frames.values().all(|frame| !frame.function.ends_with("_new")));
}

#[test]
fn a_binary_replaced_while_it_runs_or_before_finalization_keeps_its_old_names() {
    let sandbox = Sandbox::new();
    sandbox.script(OLD_AND_NEW);
    let mut record = sandbox.start("record -o out -- sh -c './app done & ./caller done; wait'");
    sandbox.wait_for_samples("out");
    sandbox.script(UPGRADE);
    sandbox.wait_for_samples("out");
    sandbox.touch("done");
    record.finish().exits(0);
    expect_only_old(&sandbox.tables("out"));

    sandbox.script(&format!(
        "cp app.old app; cp lib.old lib.so
        fleetprof record --no-finalize -o later -- ./app 0.1 ./caller 0.1
        {UPGRADE}; rm -r .cache app.old lib.old; fleetprof finalize later --search-dir ."
    ));
    expect_only_old(&sandbox.tables("later"));
}

#[test]
fn a_binary_replaced_before_the_attach_has_its_old_names_or_none_with_a_reason() {
    if !is_root() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.script(OLD_AND_NEW);
    let targets = [
        sandbox.start_target("./app done", "app"),
        sandbox.start_target("./caller done", "caller"),
    ];
    sandbox.script(UPGRADE);
    let record = format!("fleetprof record --pid {},{}", targets[0].pid(), targets[1].pid());
    sandbox.sample(&record);
    expect_only_old(&sandbox.tables("out"));

    sandbox
        .sample(&format!("{WITHOUT_MAP_FILES} {record}"))
        .says("no names for lib.so, because it was deleted or replaced");
    let tables = sandbox.tables("out");
    tables.expect(&["spin_old", "outer", "main"], "complete");
    let in_library: Vec<_> =
        tables.samples.iter().filter(|sample| &*sample.module == "lib.so").collect();
    assert!(
        in_library.len() > 20
            && in_library.iter().all(|sample| sample.function.starts_with("lib.so+0x"))
    );
}

/// Launches `command SECONDS`, and attaches to `command done` with and without `map_files`.
#[track_caller]
fn expect_in_each_mode(sandbox: &Sandbox, command: &str, function: &str) {
    sandbox.script(&format!("rm -rf out; fleetprof record -o out -- {command} 0.2"));
    sandbox.tables("out").expect(&[function, "outer", "main"], "complete");
    let target = sandbox.start_target(&format!("{command} done"), "caller");
    for wrapper in ["", WITHOUT_MAP_FILES] {
        sandbox.sample(&format!("{wrapper} fleetprof record --pid {}", target.pid()));
        sandbox.tables("out").expect(&[function, "outer", "main"], "complete");
    }
}

#[test]
fn a_file_in_another_mount_namespace_is_not_taken_for_the_decoy_at_its_path() {
    if !is_root() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.script(&format!("{OLD_AND_NEW}; mkdir mnt; cp lib.new mnt/lib.so; cp caller mnt"));
    let inside = "mount -t tmpfs none mnt; cp lib.so caller mnt; cd mnt; exec ./caller $0";
    expect_in_each_mode(&sandbox, &format!("unshare --mount sh -c '{inside}'"), "library_old");
}

#[test]
fn a_file_in_a_chroot_is_found_by_either_form_of_its_path() {
    if !is_root() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.script(&format!(
        "{OLD_AND_NEW}; mkdir jail; cp caller lib.so jail
        cp --parents -L $(ldd caller | grep -o ' /[^ ]*\\|\t/[^ ]*') jail
        $CC -static -DNAME=spin_static $SRC/named.c -o jail/static
        fleetprof record -o static -- chroot jail /static 0.1"
    ));
    sandbox.tables("static").expect(&["spin_static", "outer", "main"], "complete");
    expect_in_each_mode(&sandbox, "chroot jail /caller", "library_old");
}

#[test]
fn a_file_on_an_overlay_is_accepted_with_or_without_a_build_id() {
    if !is_root()
        || !machine_has("overlayfs", "grep -q overlay /proc/filesystems || modprobe overlay")
    {
        return;
    }
    for build_id in ["sha1", "none"] {
        let sandbox = Sandbox::new();
        sandbox.script(&format!(
            "CC=\"$CC -Wl,--build-id={build_id}\"; {OLD_AND_NEW}; mkdir lower top merged; cp caller lib.so lower"
        ));
        let inside = "mount -t tmpfs none top; mkdir top/upper top/work; mount -t overlay none merged \
                      -o lowerdir=lower,upperdir=top/upper,workdir=top/work; cd merged; exec ./caller $0";
        expect_in_each_mode(&sandbox, &format!("unshare --mount sh -c '{inside}'"), "library_old");
    }
}

#[test]
fn libraries_at_one_address_split_the_time_though_loaded_on_another_cpu() {
    let sandbox = Sandbox::new();
    let loaded = sandbox.script(
        "for name in a b; do $CC -DNAME=spin_$name -DLIBRARY -shared -fPIC $SRC/named.c -o $name.so; done
        $CC $SRC/loader.c -ldl -o loader
        fleetprof record -o out -- ./loader ./a.so 0.2 ./b.so 0.3 ./a.so 0.1",
    );
    assert_eq!(loaded.stdout.lines().collect::<BTreeSet<_>>().len(), 1, "they were loaded apart");
    let tables = sandbox.tables("out");
    let mut runs: Vec<(&str, usize)> = Vec::new();
    let mut samples = ["spin_a", "spin_b"]
        .map(|name| tables.expect(&[name, "outer", "main"], "complete"))
        .concat();
    samples.sort_by_key(|sample| sample.time_ns);
    for sample in samples {
        match runs.last_mut() {
            Some((module, count)) if **module == *sample.module => *count += 1,
            _ => runs.push((&sample.module, 1)),
        }
    }
    assert!(
        matches!(runs[..], [("a.so", 160..=220), ("b.so", 250..=330), ("a.so", 75..=110)]),
        "{runs:?}"
    );
}

#[test]
fn an_exec_during_a_pause_begins_a_new_image() {
    let sandbox = Sandbox::new();
    sandbox.script("for name in a b; do $CC -no-pie -DNAME=spin_$name $SRC/named.c -o $name; done");
    let mut record = sandbox.start("record -o out -- ./a go ./b done");
    sandbox.wait_for_samples("out");
    sandbox.run("pause out").exits(0);
    sandbox.touch("go");
    sandbox.wait_for_nodes("out", "processes", |_, listed| listed.contains("\"b\""));
    sandbox.run("resume out").exits(0);
    sandbox.wait_for_samples("out");
    sandbox.touch("done");
    record.finish().exits(0);
    let tables = sandbox.tables("out");
    let [(_, paused), (resumed, _)] = tables.windows_of(&tables.nodes[0].node)[..] else {
        panic!()
    };
    for (function, process, times) in
        [("spin_a", "a", 0..paused), ("spin_b", "b", resumed..i64::MAX)]
    {
        for sample in tables.expect(&[function, "outer", "main"], "complete") {
            assert!(sample.process.as_deref() == Some(process) && times.contains(&sample.time_ns));
        }
    }
}

#[test]
fn in_a_storm_of_forks_and_execs_no_name_lands_in_the_wrong_process() {
    let sandbox = Sandbox::new();
    sandbox.script(
        "for name in a b; do $CC -no-pie -DNAME=spin_$name $SRC/named.c -o $name; done
        fleetprof record -o out -- sh -c 'for lane in 1 2 3; do
            (for turn in $(seq 40); do ./a 0.003 ./b 0.003; done) &
        done; wait'",
    );
    let tables = sandbox.tables("out");
    for (function, process) in [("spin_a", "a"), ("spin_b", "b")] {
        let samples = tables.expect(&[function, "outer", "main"], "complete");
        assert!(samples.iter().all(|sample| sample.process.as_deref() == Some(process)));
    }
    assert!(tables.within("[unknown]").is_empty());
}

#[test]
fn a_pid_that_is_used_again_is_another_process() {
    if !is_root() {
        return;
    }
    let sandbox = Sandbox::new();
    sandbox.script(
        r#"for name in a b; do $CC -no-pie -DNAME=spin_$name $SRC/named.c -o $name; done
        unshare --pid --fork --mount-proc fleetprof record -o out -- sh -c '
            for name in a b; do
                # Another thread may take the number first.
                until echo 4999 > /proc/sys/kernel/ns_last_pid && sh -c "[ \$\$ = 5000 ] && exec ./$name 0.2"
                do :; done
            done'"#,
    );
    let tables = sandbox.tables("out");
    for (function, process) in [("spin_a", "a"), ("spin_b", "b")] {
        for sample in tables.expect(&[function, "outer", "main"], "complete") {
            assert_eq!(
                (sample.pid, sample.process.as_deref(), &*sample.module),
                (5000, Some(process), process)
            );
        }
    }
}
