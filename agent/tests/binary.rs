//! Having a test here also makes `cargo test` build `fleetprof-agent`, which the system tests run.

use std::process::Command;

#[test]
fn a_file_that_is_no_ticket_is_refused_before_any_state_is_made() {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("notes"), "not a ticket").unwrap();
    let output = Command::new(env!("CARGO_BIN_EXE_fleetprof-agent"))
        .args(["--ticket", "notes", "--state", "state"])
        .current_dir(folder.path())
        .output()
        .unwrap();
    let message = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(2));
    assert!(
        message.contains("notes is not a fleetprof ticket") && message.contains("agent.ticket"),
        "{message}"
    );
    assert!(!folder.path().join("state").exists());
}
