//! `view`: the file that it writes.

use std::fs;

use support::synthetic::Fleet;

#[test]
fn the_page_goes_to_a_file_or_to_stdout() {
    let sandbox = Fleet::new(2, 1, 10).in_sandbox();
    let name = "fleetprof-20260921-141320-5eed01.html";
    assert_eq!(sandbox.run("view out").exits(0).stdout, format!("{name}\n"));
    let page = sandbox.read(name);
    assert!(page.contains("content=\"default-src 'none'; script-src 'sha256-"));
    assert!(sandbox.run("view out -o -").exits(0).stdout == page);

    sandbox
        .script("echo old >real.html; ln -s real.html link.html; fleetprof view out -o link.html");
    assert!(sandbox.read("real.html") == page);
    sandbox.script("mkfifo pipe; cat pipe >piped & fleetprof view out -o pipe; wait; test -p pipe");
    assert!(sandbox.read("piped") == page);
}

#[test]
fn a_page_never_harms_a_result_and_is_whole_or_absent() {
    let sandbox = Fleet::new(2, 1, 10).in_sandbox();
    sandbox.script("ln -s out/stacks elsewhere; mkdir pages; echo old >pages/page.html");
    for path in ["out/samples/page.html", "elsewhere/page.html"] {
        sandbox.run(&format!("view out -o {path}")).exits(2).says("only Parquet");
    }
    sandbox.shell("cd out/nodes; fleetprof view ..").finish().exits(2).says("only Parquet");
    sandbox.run("view out -o out/manifest.json").exits(2).says("manifest");
    sandbox.run("view out -o pages").exits(2).says("it is a folder");
    sandbox.run("view out -o absent/page.html").exits(2).says("No such file");

    let too_small = "trap '' XFSZ; ulimit -f 8; fleetprof view out -o pages/page.html";
    sandbox.shell(too_small).finish().exits(125).says("cannot write");
    assert_eq!(sandbox.read("pages/page.html"), "old\n");
    assert_eq!(fs::read_dir(sandbox.path("pages")).unwrap().count(), 1);
}
