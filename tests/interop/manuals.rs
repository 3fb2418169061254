//! `manuals` and `completions`, read by man and by the shells themselves.

use support::help::commands_under;
use support::needs;
use support::sandbox::Sandbox;

#[test]
fn every_command_has_a_page_that_man_shows_without_a_warning() {
    needs::tool("man", "man --version | grep -q '^man [0-9]'");
    let sandbox = Sandbox::new();
    sandbox.run("manuals man/man1").exits(0);
    let show = |page: &str| {
        let shown =
            sandbox.script(&format!("LC_ALL=C.UTF-8 MANWIDTH=200 man --warnings -M man {page}"));
        assert_eq!(shown.stderr, "", "{page}");
        shown.stdout
    };
    let commands = commands_under(&sandbox, "");
    assert!(commands.contains(&" nodes forget".to_owned()), "{commands:?}");
    for words in commands {
        assert!(show(&format!("fleetprof{}", words.replace(' ', "-"))).contains("SYNOPSIS"));
    }
    assert!(show("fleetprof-record").contains("--resume-after"));
    let agent = show("fleetprof-agent");
    assert!(agent.contains("--allow-launch") && !agent.contains("--embedded-in"));

    sandbox.touch("file");
    sandbox.run("manuals file").exits(125).says("cannot write man pages in file");
}

#[test]
fn bash_fish_and_zsh_complete_both_programs() {
    needs::tool("bash, fish and zsh", "bash --version && fish --version && zsh --version");
    let sandbox = Sandbox::new();
    for (program, words, start, whole) in [
        ("fleetprof", "serve", "--forg", "--forget-after"),
        ("fleetprof-agent", "", "--allow", "--allow-launch"),
    ] {
        let completed = |shell: &str, script: &str| {
            let write = format!("fleetprof completions {shell} --program {program} > _{program}");
            std::fs::write(sandbox.path("try"), script).unwrap();
            let offered = sandbox.script(&format!("{write}; {shell} try")).stdout;
            assert!(offered.contains(whole), "{shell} offers {offered:?}");
        };
        let line = format!("{program} {words} {start}");
        let bash = format!(
            "source _{program}; COMP_WORDS=({line}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1))
            $(complete -p {program} | grep -o '_[^ ]*') {program} {start} ''; echo $COMPREPLY"
        );
        completed("bash", &bash);
        completed("fish", &format!("source _{program}; complete -C '{line}'"));
        // zsh completes only on a terminal.
        let zsh = format!(
            "zmodload zsh/zpty; zpty shell zsh -f -i
            zpty -w shell 'fpath=($PWD $fpath); autoload compinit; compinit -u -D; echo rea\"\"dy'
            zpty -r shell seen '*ready*'; zpty -w shell $'{line}\\t\\C-aecho fini\"\"shed '
            zpty -r shell seen '*finished*\n'; zpty -d shell; echo $seen"
        );
        completed("zsh", &zsh);
    }
}
