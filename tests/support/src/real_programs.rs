//! Work for programs that we did not build, and what perf makes of the same work.

use std::collections::BTreeMap;

use crate::sandbox::Sandbox;

pub struct RealProgram {
    pub name: &'static str,
    /// A script that makes its input, or fails if the program is absent.
    pub prepare: &'static str,
    /// About a second, but that depends on the machine.
    pub command: &'static str,
}

impl RealProgram {
    /// Makes the input, and a script `work` that repeats the command until it has had that much CPU.
    pub fn write_work(&self, sandbox: &Sandbox, cpu_seconds: f64) {
        sandbox.script(self.prepare);
        let (command, ticks) = (self.command, (cpu_seconds * 100.0).ceil());
        // These two fields of `stat` are the time of the shell's children.
        let script = format!(
            "until read -r stat </proc/$$/stat; set -- $stat; [ $((${{16}} + ${{17}})) -ge {ticks} ]
            do {command} >/dev/null || exit; done"
        );
        std::fs::write(sandbox.path("work"), script).unwrap();
    }
}

pub const XZ: RealProgram =
    RealProgram { name: "xz", prepare: "seq 500000 > input", command: "xz -T1 -c input" };

pub const PYTHON: RealProgram = RealProgram {
    name: "python3",
    prepare: "true",
    command: "/usr/bin/python3 -c \"import json, re
for turn in range(60):
    rows = [{'id': n, 'name': 'row %d' % n} for n in range(10000)]
    re.findall('[a-z]+ [0-9]+', json.dumps(sorted(rows, key=lambda row: row['name'])))\"",
};

pub const PERL: RealProgram = RealProgram {
    name: "perl",
    prepare: "true",
    command: "/usr/bin/perl -e 'for (1..200) { my %seen; $seen{\"w$_\" =~ s/1/x/r}++ for 1..10000; \
              my @all = sort keys %seen }'",
};

/// A walk, with ignore rules, over many files on two threads.
pub const RIPGREP: RealProgram = RealProgram {
    name: "ripgrep",
    prepare: "mkdir tree; mkdir text; cp -r $SRC/../system $SRC/../cluster text; for copy in $(seq 800); do cp -rl text tree/$copy; done; \
              echo '*.o' > tree/.ignore",
    command: r"$TOOLS/bin/rg -j2 --json -i '(\w+)\s+(\w{3,})\(|\b[a-z]+_\w+\b' tree",
};

/// By perf, and then by us: the share of all samples in each of perf's hottest modules and named
/// functions outside the kernel. `out` must hold our recording of `work`.
pub fn beside_perf(sandbox: &Sandbox) -> Vec<(String, f64, f64)> {
    sandbox.script("perf record -q -N -e cpu-clock -F 999 -o perf.data -- sh work");
    let (report, mut compared) = (sandbox.json("report out"), Vec::new());
    for (key, field) in [("dso", "module"), ("symbol", "function")] {
        let mut shares = BTreeMap::<_, f64>::new();
        let listed =
            sandbox.script(&format!("perf report -i perf.data --stdio -q --sort {key}")).stdout;
        for (percent, name) in listed.lines().filter_map(|line| line.trim().split_once('%')) {
            let name = name.trim().trim_start_matches("[.] ").split("  ").next().unwrap();
            // perf has no names in stripped code, and of libc's several for a function picks another.
            if !["0x", "[", "__", "cfree"].iter().any(|start| name.starts_with(start))
                && !name.contains('@')
            {
                *shares.entry(name.to_owned()).or_default() +=
                    percent.parse::<f64>().unwrap() / 100.0;
            }
        }
        let mut hottest: Vec<_> = shares.into_iter().filter(|(_, share)| *share > 0.02).collect();
        hottest.sort_by(|left, right| right.1.total_cmp(&left.1));
        for (name, share) in hottest.into_iter().take(5) {
            let same =
                report["functions"].as_array().unwrap().iter().filter(|hot| hot[field] == name);
            let ours = same.map(|hot| hot["share"].as_f64().unwrap()).sum();
            compared.push((name, share, ours));
        }
    }
    compared
}

pub fn samples_in_perf_data(sandbox: &Sandbox) -> f64 {
    let count = "perf report --stats | awk '/SAMPLE events/ { print $3; exit }'";
    sandbox.script(count).stdout.trim().parse().unwrap()
}
