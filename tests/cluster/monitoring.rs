//! `serve --metrics`, as Prometheus's own checker reads it.

use support::fleet::join;
use support::monitoring::Monitored;
use support::needs;
use support::sandbox::Sandbox;

#[test]
fn promtool_accepts_what_curl_gets_even_with_an_awkward_host_name() {
    let probe = "$TOOLS/bin/promtool --version && curl --version && python3 --version";
    needs::tool("promtool, curl and Python", probe);
    needs::root();
    let sandbox = Sandbox::new();
    let fleet = Monitored::start(&sandbox);
    let rename = r#"import os, socket, sys
socket.sethostname('a"} 1\n\\b')
os.execv(sys.argv[1], sys.argv[1:])"#;
    std::fs::write(sandbox.path("rename.py"), rename).unwrap();
    let _agent = join(&sandbox, "unshare --uts python3 rename.py", "n1", "");
    sandbox.script(&format!(
        "curl -fsS --noproxy '*' -o page http://{}/metrics; $TOOLS/bin/promtool check metrics < page",
        fleet.address
    ));
    assert!(sandbox.read("page").contains(r#"{node="n1",host="a\"} 1\n\\b",kernel="#));
}
