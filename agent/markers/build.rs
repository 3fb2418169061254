//! Compiles this crate a second time, as the shared library that `LIBRARY` holds.

use std::env;
use std::path::PathBuf;
use std::process::Command;

fn main() {
    println!("cargo::rerun-if-changed=src");
    println!("cargo::rustc-check-cfg=cfg(standalone)");
    let variable = |name| env::var(name).expect("cargo sets it");
    let (out, linker) =
        (PathBuf::from(variable("OUT_DIR")), env::var("RUSTC_LINKER").unwrap_or("cc".into()));

    let mut rustc = Command::new(variable("RUSTC"));
    rustc.args(["src/lib.rs", "--crate-name=fleetprof_itt", "--crate-type=cdylib"]);
    rustc.args(["--edition=2024", "--cfg=standalone", "--target", &variable("TARGET")]);
    rustc.args(["-Copt-level=3", "-Clto", "-Ccodegen-units=1", "-Cpanic=abort"]);
    // Samples fall in the library too, and need their names and callers.
    rustc.args(["-Cforce-unwind-tables", "-Cstrip=debuginfo", "-Ctarget-feature=-crt-static"]);
    // Linked against no C library, it asks for no symbol versions, and so loads beside any.
    rustc.args([&format!("-Clinker={linker}"), "-Clink-arg=-nostdlib"]);
    rustc.arg("-Clink-arg=-Wl,--build-id,-z,nodelete,-z,undefs,--no-as-needed");
    // Before glibc 2.34 these two were separate. Empty stand-ins put their names in the library.
    for name in ["libpthread.so.0", "libdl.so.2"] {
        let mut stand_in = Command::new(&linker);
        stand_in.args(["-shared", "-nostdlib", "-xc", "/dev/null", &format!("-Wl,-soname,{name}")]);
        run(stand_in.arg("-o").arg(out.join(name)));
        rustc.arg(format!("-Clink-arg={}", out.join(name).display()));
    }
    run(rustc.arg("-o").arg(out.join("library.so")));
}

fn run(command: &mut Command) {
    let status = command.status().unwrap_or_else(|error| panic!("cannot run {command:?}: {error}"));
    assert!(status.success(), "{command:?} failed");
}
