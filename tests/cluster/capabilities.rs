//! What a deployed agent is given: that it is enough, and that none of it can be spared.

use support::cgroup::Cgroup;
use support::deployment::{of_a_container, of_the_unit};
use support::fleet::{TICKET, serve, wait_for_online};
use support::needs;
use support::results::Tables;
use support::sandbox::Sandbox;
use support::wait_until;

const AGENT_USER: u32 = 64001;
const OTHER_USER: u32 = 64002;

/// Shell words that run what follows them with just these capabilities.
fn as_user(user: u32, capabilities: &[String]) -> String {
    let set = String::from_iter(capabilities.iter().map(|it| format!(",+{}", it.to_lowercase())));
    format!(
        "setpriv --reuid {user} --regid {user} --clear-groups --no-new-privs \
         --inh-caps=-all{set} --ambient-caps=-all{set} --bounding-set=-all{set}"
    )
}

#[test]
fn the_agents_capabilities_name_another_users_stacks_and_none_can_be_spared() {
    needs::root();
    needs::usual_paranoid_level();
    let cgroup = Cgroup::new();
    let sandbox = Sandbox::new();
    let _server = serve(&sandbox, "127.0.0.1:0");
    sandbox.hand_over(AGENT_USER);
    // A private program whose library has since been upgraded, and which enters the kernel often.
    sandbox.script(&format!(
        "chmod 755 .; install -o {AGENT_USER} -m 600 state/agent.ticket .; mkdir private; cd private
        $CC -DNAME=spin_private -DLIBRARY -shared -fPIC $SRC/named.c -o lib.so
        $CC $SRC/caller.c $PWD/lib.so -o caller; chown -R {OTHER_USER} .; chmod -R go= ."
    ));
    let as_other = format!("{} {}", cgroup.enter(), as_user(OTHER_USER, &[]));
    let _caller = sandbox.start_target(&format!("{as_other} private/caller done"), "caller");
    let reader = "dd if=/dev/urandom of=/dev/null bs=1M count=100000";
    let _reader = sandbox.start_target(&format!("{as_other} nice -n 10 {reader}"), "dd");
    sandbox.script("rm private/lib.so");

    let record_without = |spared: &str| -> Result<Tables, String> {
        let kept = Vec::from_iter(of_the_unit().into_iter().filter(|name| name != spared));
        let agent = sandbox.shell(&format!(
            "exec {} ./fleetprof agent --ticket agent.ticket --name {spared} --state {spared}",
            as_user(AGENT_USER, &kept)
        ));
        wait_until("the agent to join", || agent.stderr().contains("joined"));
        wait_for_online(&sandbox, spared, true);
        let target = format!("--nodes {spared} --cgroup /{}", cgroup.name);
        let started = sandbox.run(&format!("record {TICKET} {target} --detach"));
        if started.status != 0 {
            return Err(started.stderr);
        }
        let recording = format!("{} {TICKET}", started.stdout.trim());
        sandbox.wait_for_samples(&recording);
        sandbox.script(&format!(
            "fleetprof stop {recording}; fleetprof fetch {recording} -o {spared}.out"
        ));
        let tables = sandbox.tables(&format!("{spared}.out"));
        // So that a missing name is never just a missing sample.
        for process in ["caller", "dd"] {
            let is_sampled = tables.samples.iter().any(|it| it.process.as_deref() == Some(process));
            assert!(is_sampled, "without {spared}, {process} has no samples");
        }
        Ok(tables)
    };

    let tables = record_without("none").unwrap();
    tables.expect(&["spin_private", "outer", "main"], "complete");
    assert!(!tables.under("vfs_read").is_empty());
    for spared in of_the_unit() {
        match (spared.as_str(), record_without(&spared)) {
            ("PERFMON", outcome) => assert!(outcome.unwrap_err().contains("--cgroup is denied")),
            ("SYSLOG", outcome) => assert!(outcome.unwrap().under("vfs_read").is_empty()),
            (_, outcome) => assert!(outcome.unwrap().under("spin_private").is_empty(), "{spared}"),
        }
    }
}

#[test]
fn a_container_with_a_low_limit_on_locked_memory_needs_its_extra_capability() {
    needs::root();
    needs::usual_paranoid_level();
    let sandbox = Sandbox::new();
    // Its own user, since the kernel's allowance is shared by all of a user's processes.
    let user = 64003;
    sandbox.hand_over(user);
    let is_cramped = |capabilities: Vec<String>| {
        let record = "./fleetprof record --stack-size 48KiB -- true";
        let run =
            sandbox.script(&format!("ulimit -l 64; {} {record}", as_user(user, &capabilities)));
        run.stderr.contains("sample buffers are only")
    };
    assert_eq!([of_the_unit(), of_a_container()].map(is_cramped), [true, false]);
}
