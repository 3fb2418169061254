//! This also makes `cargo test` build the example, which the system tests record.

#[test]
fn it_runs_without_a_profiler() {
    let mut example = std::process::Command::new(env!("CARGO_BIN_EXE_markers-example"));
    assert!(example.env_remove("INTEL_LIBITTNOTIFY64").status().unwrap().success());
}
