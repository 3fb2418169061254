//! The product as `cargo install` delivers it.

use std::process::Command;

use crate::support::itt::marked;
use crate::support::process::{Running, column};
use crate::support::sandbox::project;

#[test]
#[ignore = "it builds the committed code in release mode; .ci/run runs it"]
fn cargo_install_from_git_records_and_reports_outside_the_checkout() {
    let sandbox = marked();
    let mut install = Command::new(env!("CARGO"));
    install.args(["install", "--locked", "fleetprof", "fleetprof-agent", "--git"]);
    install
        .arg(format!("file://{}", project().display()))
        .arg("--root")
        .arg(sandbox.path("installed"));
    // The release build of the checkout has built the same dependencies already.
    install.arg("--target-dir").arg(concat!(env!("CARGO_TARGET_TMPDIR"), "/.."));
    assert!(install.current_dir(sandbox.path("")).status().unwrap().success());

    sandbox.build("split", &[]);
    let installed = |arguments: &str| {
        Running::start(sandbox.command("installed/bin/fleetprof").args(arguments.split(' ')))
            .finish()
    };
    installed("record --local-nodes 2 -- ./split 0.5").exits(0);
    let report = installed("report --format json").json();
    assert_eq!(column(&report["functions"], "function")[..3], ["spin_60", "spin_30", "spin_10"]);
    assert_eq!(column(&report["nodes"], "status"), ["complete", "complete"]);
    installed("record --start-paused -o gated -- ./marked a=0.05 resume b=0.05").exits(0);
    assert_eq!(sandbox.tables("gated").spinners(), "b");
    Running::start(sandbox.command("installed/bin/fleetprof-agent").arg("--version"))
        .finish()
        .exits(0);
}
