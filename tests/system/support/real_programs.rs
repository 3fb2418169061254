//! Work for programs that we did not build, and what perf makes of the same work.

use std::collections::BTreeMap;

use super::sandbox::Sandbox;

pub struct RealProgram {
    pub name: &'static str,
    /// A script that makes its input, or fails if the program is absent.
    pub prepare: &'static str,
    /// About a second and a half.
    pub command: &'static str,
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
    prepare: "mkdir tree; cp -r $SRC/../system text; for copy in $(seq 800); do cp -rl text tree/$copy; done; \
              echo '*.o' > tree/.ignore",
    command: r"$TOOLS/bin/rg -j2 --json -i '(\w+)\s+(\w{3,})\(|\b[a-z]+_\w+\b' tree",
};

/// Each named function's share of all samples, by `perf report`.
pub fn shares_by_perf(sandbox: &Sandbox, command: &str) -> BTreeMap<String, f64> {
    let report = sandbox.script(&format!(
        "perf record -q -N -e cpu-clock -F 999 -o perf.data -- {command} > /dev/null
         perf report -i perf.data --stdio -q --sort symbol"
    ));
    let mut shares = BTreeMap::new();
    for (percent, rest) in report.stdout.lines().filter_map(|line| line.trim().split_once('%')) {
        let name = rest.trim()["[.] ".len()..].split("  ").next().unwrap();
        if !name.starts_with("0x") {
            *shares.entry(name.to_owned()).or_default() += percent.parse::<f64>().unwrap() / 100.0;
        }
    }
    shares
}
