//! What a pair of ITT calls costs, beside perf's control fifo.
//! Run it as root with `cargo bench --bench markers`.

use support::itt::flags;
use support::measure::{measure, sized};
use support::needs;
use support::process::Finished;
use support::sandbox::Sandbox;

fn pair_ns(run: &Finished) -> f64 {
    run.printed("calling") * 1e9 / run.printed("pairs")
}

fn seconds(real: f64) -> f64 {
    sized(real, 0.02)
}

fn main() {
    needs::tool("perf", "perf --version");
    let sandbox = Sandbox::new();
    sandbox.script(&format!("$CC $SRC/pairs.c -o pairs {}; mkfifo orders answers", flags()));
    for (title, wrapper) in [("no library", ""), ("opted in, no agent", "fleetprof exec")] {
        measure(title, ["ns a pause and resume", "ns a frame", "ms to load"], || {
            let [switch, frame] = ["switch", "frame"]
                .map(|how| sandbox.script(&format!("{wrapper} ./pairs {how} 1 {}", seconds(1.0))));
            [pair_ns(&switch), pair_ns(&frame), switch.printed("load") * 1e3]
        });
    }
    recorded(&sandbox, "a million pauses and resumes a second, for 20 s", "switch 1", 20.0);
    recorded(&sandbox, "a million frames a second, for 5 s", "frame 1", 5.0);
    recorded(&sandbox, "pauses and resumes back to back, for 5 s", "switch 100", 5.0);

    let perf = "perf record -q -F 999 --delay=-1 --control fifo:orders,answers";
    measure(perf, ["µs a pair", "thousand pairs a second"], || {
        let run =
            sandbox.script(&format!("rm -f perf.data; {perf} -- ./pairs fifo 1 {}", seconds(2.0)));
        [pair_ns(&run) / 1e3, run.printed("pairs") / run.printed("calling") / 1e3]
    });
}

fn recorded(sandbox: &Sandbox, title: &str, arguments: &str, length: f64) {
    let names = [
        "ns a pair",
        "million pairs a second",
        "calls that the result lacks",
        "lost samples",
        "agent's share of a core",
        "KB of batches",
        "ms to load, with the handshake",
    ];
    measure(title, names, || {
        let run = sandbox.script(&format!(
            "rm -rf out; fleetprof record -q -o out -- ./pairs {arguments} {}",
            seconds(length)
        ));
        let (tables, wall) = (sandbox.tables("out"), run.printed("wall"));
        let node = &tables.nodes[0];
        [
            pair_ns(&run),
            run.printed("pairs") / wall / 1e6,
            2.0 * run.printed("pairs") - node.marker_calls as f64,
            (node.lost_samples + node.unsure_samples) as f64,
            node.agent_cpu_ns as f64 / 1e9 / wall,
            node.wire_bytes as f64 / 1e3,
            run.printed("load") * 1e3,
        ]
    });
}
