//! The units.

use super::{lacks, long_script, script};
use crate::packages::build_packages;
use crate::support::machine_has;
use crate::support::sandbox::Sandbox;

#[test]
fn systemd_analyze_finds_no_fault_and_little_exposure() {
    if !machine_has("systemd 250 or later", "systemd-analyze --help | grep -q -- --offline") {
        return;
    }
    let sandbox = Sandbox::new();
    script(
        &sandbox,
        r#"cp "$DEPLOY"/systemd/*.service .
        sed -i "s|=/usr/bin/|=$(dirname "$(command -v fleetprof)")/|" *.service
        mkdir -p man/man1; fleetprof manuals man/man1
        sed 's/^ProtectClock/ProtectCloak/' fleetprof-agent.service > misspelt.service"#,
    );
    // It only warns of a setting that it does not know.
    let remarks = |units: &str| {
        let said =
            script(&sandbox, &format!("MANPATH=$PWD/man systemd-analyze verify {units} 2>&1"));
        let is_ours = |line: &&str| line.contains("fleetprof");
        Vec::from_iter(said.stdout.lines().filter(is_ours)).join("\n")
    };
    assert_eq!(remarks("./fleetprof-*.service"), "");
    assert!(remarks("./misspelt.service").contains("ProtectCloak"));
    // In tenths. A service with no hardening has 96.
    for (unit, most) in [("coordinator", 20), ("agent", 35)] {
        let options = format!("--offline=true --threshold={most}");
        script(&sandbox, &format!("systemd-analyze security {options} ./fleetprof-{unit}.service"));
    }
}

#[test]
#[ignore = "it needs the static release build; .ci/run runs it"]
fn the_debs_units_record_under_a_running_systemd_and_follow_an_upgrade_and_a_removal() {
    let probe = "test -e $TOOLS/guest/kernel && test -x /lib/systemd/systemd && dpkg --version";
    if !machine_has("QEMU, a guest kernel, systemd and dpkg", probe) {
        return;
    }
    let sandbox = Sandbox::new();
    build_packages(&sandbox);
    long_script(&sandbox, "$SRC/../system/deployment/boot-systemd packages/*.deb job");
    for result in ["process", "machine"] {
        let tables = sandbox.tables(&format!("job/out/{result}"));
        tables.expect(&["spin_named", "outer", "main"], "complete");
        assert_eq!(tables.node_statuses(), ["complete"]);
    }
    assert!(!sandbox.tables("job/out/machine").under("do_syscall_64").is_empty());

    let doctor = |when| sandbox.read(&format!("job/out/doctor-{when}"));
    assert!(doctor("as-installed").contains("sysctl kernel.perf_event_paranoid=2"));
    let lacking = |when| lacks(&serde_json::from_str(&doctor(when)).unwrap());
    assert!(lacking("as-installed").contains(&"hotspots"));
    assert_eq!(["with-sys-admin", "at-level-2"].map(lacking), [[""; 0]; 2]);

    let refused = |place| sandbox.read(&format!("job/out/filtered-{place}"));
    assert_eq!(refused("outside"), "");
    assert_eq!(refused("inside"), "ptrace\nprocess_vm_readv\nsyslog\nopen_by_handle_at\n");
    let status = sandbox.read("job/out/agent-status");
    assert!(status.contains("Seccomp:\t2") && !status.contains("Uid:\t0\t"), "{status}");
}
