//! Notices an interpreter or a JIT that runs without its perf map, and says how to get one.

use std::ops::BitOr;

use fleetprof_shared::batch::ANONYMOUS_MODULE;

/// The beginnings of the names of its processes and modules, and the hint.
const KNOWN: [(&[&str], &str); 4] = [
    (
        &["python", "libpython"],
        "Python functions have no names; run CPython 3.12 or later with -X perf or PYTHONPERFSUPPORT=1",
    ),
    (
        &["node\0", "nodejs\0", "libnode.so"],
        "JavaScript functions have no names; run node with --perf-basic-prof \
         --interpreted-frames-native-stack",
    ),
    (
        &["java\0", "libjvm.so"],
        "Java methods have no names; run java with -XX:+PreserveFramePointer, and either add \
         -XX:+UnlockDiagnosticVMOptions -XX:+DumpPerfMapAtExit or run `jcmd PID Compiler.perfmap` \
         before the recording ends",
    ),
    (
        &[ANONYMOUS_MODULE],
        "generated code has no names, and is shown as [anonymous]; have its runtime write \
         /tmp/perf-PID.map",
    ),
];

/// Fewer samples than this, or than a twentieth of the node's, are not worth a hint.
const NOTABLE_SAMPLES: i64 = 20;

/// A set of the known runtimes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Runtimes(u8);

impl Runtimes {
    /// A perf map has named a frame.
    pub const NAMED_CODE: Self = Self(1 << KNOWN.len());

    pub fn of(process_or_module: &str) -> Self {
        let name = format!("{process_or_module}\0");
        let found =
            KNOWN.iter().position(|(names, _)| names.iter().any(|start| name.starts_with(start)));
        Self(found.map_or(0, |runtime| 1 << runtime))
    }
}

impl BitOr for Runtimes {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

/// One node's samples in each runtime: those without a name from a perf map, and those with one.
#[derive(Default)]
pub struct RuntimeTally([[i64; 2]; KNOWN.len()]);

impl RuntimeTally {
    /// A sample counts for the first of its runtimes, which is the most specific.
    pub fn add(&mut self, Runtimes(set): Runtimes) {
        if let Some(counts) = self.0.get_mut(set.trailing_zeros() as usize) {
            counts[usize::from(set & Runtimes::NAMED_CODE.0 != 0)] += 1;
        }
    }

    /// A runtime with a map still has samples outside its generated code, as in its collector.
    pub fn hints(&self, samples: i64) -> impl Iterator<Item = &'static str> {
        let lacks_map = move |[without, with]: [i64; 2]| {
            without >= NOTABLE_SAMPLES.max(samples / 20) && with < without / 20
        };
        KNOWN
            .iter()
            .zip(self.0)
            .filter(move |(_, counts)| lacks_map(*counts))
            .map(|((_, hint), _)| *hint)
    }
}
