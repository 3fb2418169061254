//! Progress, on a terminal and off one.

use std::io::Write;
use std::process::Stdio;

use crate::support::process::Running;
use crate::support::sandbox::{FLEETPROF, Sandbox};
use crate::support::{machine_has, wait_until};

#[test]
fn without_a_terminal_progress_is_plain_lines_and_stdout_is_the_commands_alone() {
    let sandbox = Sandbox::new();
    let run = sandbox.run("record -- sh -c 'echo out; sleep 1'").exits(0).says("\nrunning ");
    assert!(!run.stderr.contains(['\r', '\x1b']), "{run:?}");
    assert_eq!(run.stdout, "out\n");
}

#[test]
fn on_a_terminal_one_line_is_redrawn_while_the_command_reads_the_keyboard() {
    if !machine_has("script, from util-linux", "script -qec true /dev/null") {
        return;
    }
    let sandbox = Sandbox::new();
    let record = format!(
        "stty rows 24 cols 80; exec '{FLEETPROF}' record -o out -- sh -c 'read word; echo got $word; exec sleep 100'"
    );
    let mut script = sandbox.command("script");
    script
        .args(["-qec", &record, "/dev/null"])
        .env("TERM", "xterm")
        .env("SHELL", "/bin/sh")
        .stdin(Stdio::piped());
    let mut terminal = Running::start(&mut script);
    let mut keyboard = terminal.child.stdin.take().unwrap();
    wait_until("redraws of the last row", || {
        terminal.stdout().matches("\x1b[24;1H\r\x1b[2Krunning").count() >= 3
    });
    keyboard.write_all(b"hello\n").unwrap();
    wait_until("the command's answer", || terminal.stdout().contains("got hello"));
    keyboard.write_all(b"\x03").unwrap();

    let screen = terminal.finish().exits(130).stdout;
    assert!(
        screen.rfind("\x1b[r") > screen.rfind("\x1b[1;23r"),
        "the scrolling region was left set"
    );
    assert!(screen.contains("Result: out") && !screen.contains("\nrunning"), "{screen:?}");
}
