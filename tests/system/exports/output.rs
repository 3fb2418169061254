//! Where an export goes, and what is refused.

use support::sandbox::Sandbox;
use support::synthetic::Fleet;

const FORMATS: [&str; 6] = ["folded", "pprof", "firefox", "csv", "arrow", "duckdb"];

fn small() -> Sandbox {
    let sandbox = Sandbox::new();
    Fleet::new(4, 1, 500).write(&sandbox.path("out"));
    sandbox
}

#[test]
fn a_closed_pipe_is_no_error_and_a_full_disk_is() {
    let sandbox = small();
    for format in FORMATS {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let run = sandbox
            .fleetprof(&format!("export out --to {format}"))
            .stdout(writer)
            .output()
            .unwrap();
        assert!(run.status.success() && run.stderr.is_empty(), "{format}: {run:?}");
        sandbox
            .run(&format!("export out --to {format} -o /dev/full"))
            .exits(125)
            .says("No space left");
    }
}

#[test]
fn a_file_is_written_whole_or_not_at_all() {
    let sandbox = small();
    sandbox.script("mkdir to; echo earlier > to/file");
    let limited = "ulimit -c 0; ulimit -f 16; exec fleetprof export out --to csv -o to/file";
    sandbox.shell(&format!("trap '' XFSZ; {limited}")).finish().exits(125).says("too large");
    assert_eq!(sandbox.script("ls -A to; cat to/file").stdout, "file\nearlier\n");
    sandbox.shell(limited).finish().exits(-rustix::process::Signal::XFSZ.as_raw());
    assert_eq!(sandbox.read("to/file"), "earlier\n");
    sandbox.run("export out --to csv -o to/file").exits(0);
    assert_eq!(sandbox.read("to/file"), sandbox.run("export out --to csv -o -").exits(0).stdout);
    assert_eq!(sandbox.read("to/file").lines().count(), 4001);
}

#[test]
fn only_text_goes_to_a_terminal() {
    let sandbox = small();
    for (format, status) in FORMATS.into_iter().zip([0, 2, 2, 0, 2, 0]) {
        let command = format!("script -qec 'fleetprof export out --to {format}' /dev/null");
        let screen = sandbox.shell(&command).finish().exits(status).stdout;
        assert_eq!(screen.contains("give -o FILE"), status == 2, "{format}");
    }
}

#[test]
fn mistakes_are_refused_with_their_fix() {
    let sandbox = small();
    sandbox.script(r"cp -r out 'a\b'");
    for (options, fix) in [
        ("absent --to csv", "not a result folder"),
        ("out out --to csv", "one at a time"),
        ("out ./out --to duckdb", "would count twice"),
        (r"'a\b' --to duckdb", "has a backslash; rename it"),
        ("out --to pprof --table nodes", "--table is for"),
        ("out --to csv --by node", "--by is for"),
        ("out --to csv --table nodes --pid 1", "only those of nodes apply"),
        ("out --to folded --event cycles", "one of these: cpu-clock"),
        ("out --to csv -o out", "it is a folder"),
    ] {
        let refused = sandbox.run(&format!("export {options}")).exits(2).says(fix);
        assert_eq!(refused.stdout, "");
    }
}
