//! `deploy/package/build`, as far as it goes without static binaries.

use support::deployment::{script, shell};
use support::needs;
use support::sandbox::Sandbox;

#[test]
fn binaries_that_are_not_static_are_not_packaged() {
    needs::tool("dpkg-deb", "dpkg-deb --version");
    let sandbox = Sandbox::new();
    let build =
        "FLEETPROF_BINARIES=$(dirname $(command -v fleetprof)) \"$DEPLOY/package/build\" out";
    shell(&sandbox, build).finish().exits(2).says("no statically linked fleetprof");
    assert_eq!(script(&sandbox, "ls out").stdout, "");
}
