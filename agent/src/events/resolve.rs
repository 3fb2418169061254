//! What one written event is on this machine.

use fleetprof_shared::collection::VendorEvent;
use fleetprof_shared::event_syntax::{EventSpec, number, suggestion, unknown_modifiers};
use fleetprof_shared::problem::Problem;

use super::generic::{self, Generic};
use super::{Catalog, Encoding, Pmu};

/// Each is slow to close, and has descriptors of its own for every thread.
const MOST_TRACEPOINTS: usize = 50;

type Terms = [(String, Option<u64>)];

/// An event with a name, on each PMU that has it.
#[derive(Debug)]
pub struct Resolved {
    pub label: String,
    pub encodings: Vec<Encoding>,
}

pub fn no_pmu() -> Problem {
    Problem::failure(
        "this machine has no PMU, as is usual in a virtual machine; have the hypervisor expose it, \
         or use software events such as cpu-clock and page-faults",
    )
}

impl Catalog {
    /// There are several only for a glob of tracepoints.
    pub fn resolve(
        &self,
        spec: &EventSpec,
        vendor: &[VendorEvent],
    ) -> Result<Vec<Resolved>, Problem> {
        if let Some((before, after)) = spec.head.split_once(':') {
            return match self.find(before, &[], vendor) {
                Ok(Some(_)) => Err(Problem::usage(unknown_modifiers(after))),
                _ if generic::find(before).is_some() => {
                    Err(Problem::usage(unknown_modifiers(after)))
                }
                _ => self.tracepoints(spec),
            };
        }
        let found = self.find(&spec.head, &spec.terms, vendor)?;
        let encodings = found.ok_or_else(|| self.unknown(spec, vendor))?;
        Ok(vec![Resolved { label: spec.label.clone(), encodings }])
    }

    fn find(
        &self,
        head: &str,
        terms: &Terms,
        vendor: &[VendorEvent],
    ) -> Result<Option<Vec<Encoding>>, Problem> {
        let in_table = |it: &&VendorEvent| !it.is_uncoded && it.name.eq_ignore_ascii_case(head);
        let as_term = [&[(head.to_owned(), None)], terms].concat();
        let (pmus, terms): (Vec<_>, _) = match (generic::find(head), vendor.iter().find(in_table)) {
            (Some(Generic::Software(config)), _) => {
                return match terms.first() {
                    None => Ok(Some(vec![Encoding::software(config)])),
                    Some((term, _)) => Err(no_such_term(head, term)),
                };
            }
            (Some(_), _) => (self.pmus_named("cpu"), &as_term[..]),
            (_, Some(_)) => {
                let named =
                    vendor.iter().filter(in_table).flat_map(|event| self.pmus_named(&event.pmu));
                (named.collect(), &as_term[..])
            }
            _ if raw_number(head).is_some() => (self.pmus_named("cpu"), &as_term[..]),
            _ if head == "cpu" || (!terms.is_empty() && !self.pmus_named(head).is_empty()) => {
                (self.pmus_named(head), terms)
            }
            _ => {
                let mut pmus = Vec::from_iter(
                    self.pmus.iter().filter(|pmu| pmu.entry("events", head).is_some()),
                );
                // Arm's cluster PMU has some of the cores' names, for much the same thing.
                let is_on_core = pmus.iter().any(|pmu| pmu.is_core);
                pmus.retain(|pmu| pmu.is_core == is_on_core);
                if pmus.is_empty() {
                    return Ok(None);
                }
                (pmus, &as_term[..])
            }
        };
        match vendor.iter().find(in_table) {
            _ if !pmus.is_empty() => {}
            Some(event) if event.pmu != "cpu" => {
                return Err(Problem::failure(format!(
                    "this machine has no PMU named {}",
                    event.pmu
                )));
            }
            _ => return Err(no_pmu()),
        }
        // Intel has a table for each kind of core, and it does not say which.
        let is_for_any_core = |it: &VendorEvent| {
            let is_named = |(term, _): &(String, _)| it.name.eq_ignore_ascii_case(term);
            it.pmu == "cpu"
                && !it.is_uncoded
                && generic::find(&it.name).is_none()
                && terms.iter().any(is_named)
        };
        if let ([first, second, ..], Some(event)) =
            (&pmus[..], vendor.iter().find(|it| is_for_any_core(it)))
            && first.name.starts_with("cpu_")
            && second.name != first.name
        {
            return Err(Problem::failure(format!(
                "this CPU has several kinds of core, and {} is for one; say which, as in cpu_core/{}/",
                event.table, event.name
            )));
        }
        if terms.is_empty() {
            return Err(Problem::usage(
                "cpu is a PMU; write cpu/event=0xc7,umask=0x10/ or the like",
            ));
        }
        let mut encodings: Vec<Encoding> = Vec::new();
        for pmu in pmus {
            if encodings.iter().all(|known| known.pmu != pmu.name) {
                encodings.push(self.encode(pmu, terms, vendor).map_err(Problem::usage)?);
            }
        }
        Ok(Some(encodings))
    }

    fn encode(&self, pmu: &Pmu, terms: &Terms, vendor: &[VendorEvent]) -> Result<Encoding, String> {
        let mut encoding = Encoding::raw(pmu, 0);
        for (term, value) in terms {
            let is_it = |event: &&VendorEvent| {
                !event.is_uncoded
                    && event.name.eq_ignore_ascii_case(term)
                    && self.pmus_named(&event.pmu).iter().any(|it| it.name == pmu.name)
            };
            if let Some(value) = value {
                pmu.set(term, *value, &mut encoding.config)?;
            } else if let Some(generic) = Encoding::generic(pmu, term).filter(|_| terms.len() == 1)
            {
                encoding = generic;
            } else if let Some(VendorEvent { terms, table, .. }) = vendor.iter().find(is_it) {
                terms
                    .iter()
                    .try_for_each(|(term, value)| pmu.set(term, *value, &mut encoding.config))?;
                encoding.caveat = Some(format!(
                    "encoded as in {table}, which holds only for the CPUs that it describes"
                ));
            } else if let Some(alias) = pmu.entry("events", generic::sysfs_name(term)) {
                for part in alias.split(',') {
                    let (term, value) = part.split_once('=').unwrap_or((part, "1"));
                    // A `?` is for the user to fill in.
                    number(value)
                        .map_or(Ok(()), |value| pmu.set(term, value, &mut encoding.config))?;
                }
                let [scale, unit] =
                    ["scale", "unit"].map(|end| pmu.entry("events", &format!("{term}.{end}")));
                encoding.caveat =
                    scale.map(|scale| format!("one count is {scale} {}", unit.unwrap_or_default()));
            } else if let Some(config) = raw_number(term) {
                encoding.config[0] = config;
            } else {
                pmu.set(term, 1, &mut encoding.config).map_err(|cause| {
                    let names = pmu.names_in("events");
                    suggestion(term, names.iter().map(String::as_str)).map_or(cause, |names| {
                        format!("{} has no event {term:?}; {names}", pmu.name)
                    })
                })?;
            }
        }
        Ok(encoding)
    }

    fn tracepoints(&self, spec: &EventSpec) -> Result<Vec<Resolved>, Problem> {
        if let Some((term, _)) = spec.terms.first() {
            return Err(no_such_term("a tracepoint", term));
        }
        let tracefs = self.tracefs()?;
        let one = |name: &str, label| {
            Some(Resolved { label, encodings: vec![Encoding::tracepoint(tracefs.id_of(name)?)] })
        };
        if let Some(exact) = one(&spec.head, spec.label.clone()) {
            return Ok(vec![exact]);
        }
        let (all, glob) = (tracefs.names(), glob::Pattern::new(&spec.head).unwrap_or_default());
        match Vec::from_iter(all.iter().filter(|name| glob.matches(name))) {
            names if names.is_empty() => {
                let close = suggestion(&spec.head, all.iter().map(String::as_str));
                let fix = close.unwrap_or("`perf list tracepoint` shows them".into());
                Err(Problem::usage(format!("there is no such tracepoint; {fix}")))
            }
            names if names.len() > MOST_TRACEPOINTS => Err(Problem::usage(format!(
                "{} tracepoints match; narrow it to {MOST_TRACEPOINTS} or fewer",
                names.len()
            ))),
            names => Ok(names.into_iter().filter_map(|name| one(name, name.clone())).collect()),
        }
    }

    fn unknown(&self, spec: &EventSpec, vendor: &[VendorEvent]) -> Problem {
        if let Some(event) = vendor.iter().find(|it| it.name.eq_ignore_ascii_case(&spec.head)) {
            return Problem::usage(format!(
                "{} has no number for it; if it is an architectural event, also give --event-table \
                 common-and-microarch.json",
                event.table
            ));
        }
        let mut known: Vec<_> = generic::all().map(|(name, _)| name).collect();
        known.extend(vendor.iter().map(|event| event.name.clone()));
        for pmu in &self.pmus {
            known.extend(pmu.names_in("events"));
            known.extend((!spec.terms.is_empty()).then(|| pmu.name.clone()));
        }
        // A tracepoint may have been written without its subsystem.
        let ending = format!(":{}", spec.head);
        let tracepoints = self.tracefs().map(|tracefs| tracefs.names()).unwrap_or_default();
        known.extend(tracepoints.into_iter().filter(|name| name.ends_with(&ending)));
        let fix = match suggestion(&spec.head, known.iter().map(String::as_str)) {
            Some(close) if !spec.head.contains('.') || !vendor.is_empty() => close,
            _ if vendor.is_empty() => {
                "a vendor's names need --event-table FILE, and `perf list` shows the others".into()
            }
            _ => "`perf list` shows the names that need no table".into(),
        };
        let what = if spec.terms.is_empty() { "event" } else { "event or PMU" };
        Problem::usage(format!("there is no such {what}; {fix}"))
    }
}

fn no_such_term(owner: &str, term: &str) -> Problem {
    Problem::usage(format!("{owner} has no term {term:?}; its terms are period, freq and name"))
}

fn raw_number(word: &str) -> Option<u64> {
    let digits = word.strip_prefix('r')?;
    u64::from_str_radix(digits.strip_prefix("0x").unwrap_or(digits), 16).ok()
}

#[cfg(test)]
mod tests {
    use fleetprof_shared::event_syntax::parse;

    use super::*;
    use crate::events::fake::FakeMachine;

    fn resolved(machine: &FakeMachine, text: &str) -> String {
        let entry = |name: &str, pmu: &str| VendorEvent {
            name: name.into(),
            pmu: pmu.into(),
            terms: vec![("event".into(), 0xa3), ("umask".into(), 4), ("cmask".into(), 4)],
            table: "core.json".into(),
            is_uncoded: name.ends_with("ARCH"),
        };
        let vendor = [
            entry("CYCLE_ACTIVITY.STALLS", "cpu"),
            entry("SMALL.ONLY", "cpu_atom"),
            entry("ARCH", "cpu"),
            entry("SYSFS_ARCH", "cpu"),
        ];
        match machine.catalog().resolve(&parse(text).unwrap()[0][0], &vendor) {
            Ok(all) => {
                let each = all.iter().flat_map(|it| &it.encodings);
                Vec::from_iter(each.map(|it| format!("{} {} {:?}", it.pmu, it.describe(), it.cpus)))
                    .join(" + ")
            }
            Err(problem) => problem.message,
        }
    }

    #[track_caller]
    fn check(machine: &FakeMachine, cases: &[(&str, &str)]) {
        for (text, expected) in cases {
            let found = resolved(machine, text);
            assert!(found.contains(expected), "{text} gave {found}");
        }
    }

    #[test]
    fn every_form_is_encoded_as_perf_does() {
        let machine = FakeMachine::intel(0x55);
        machine.pmu(
            "uncore_imc_0",
            20,
            &[("cpumask", "0,2"), ("format/event", "config:0-7"), ("events/reads", "event=4")],
        );
        machine.write("tracing/events/sched/sched_switch/id", "316");
        machine.write("tracing/available_events", "sched:sched_switch\n");
        check(
            &machine,
            &[
                ("instructions:u", "cpu type=0,config=0x1 []"),
                ("LLC-load-misses", "cpu type=3,config=0x10002 []"),
                ("dTLB-stores", "cpu type=3,config=0x103 []"),
                ("faults", "software type=1,config=0x2 []"),
                ("r01c7", "cpu type=4,config=0x1c7 []"),
                ("cpu/event=0xc7,umask=0x10/", "cpu type=4,config=0x10c7 []"),
                ("cpu/event=0xc7,inv,cmask=2/", "config=0x28000c7 "),
                ("cpu/cycles,cmask=1/", "type=4,config=0x100003c "),
                ("mem-loads", "type=4,config=0x1cd,config1=0x3 "),
                ("cpu/mem-loads,ldlat=30/p", "config=0x1cd,config1=0x1e "),
                ("cycle_activity.stalls", "config=0x40004a3 "),
                ("uncore_imc/reads/", "uncore_imc_0 type=20,config=0x4 [0, 2]"),
                ("sched:sched_switch", "tracepoint type=2,config=0x13c"),
                ("sched:*", "tracepoint type=2,config=0x13c"),
            ],
        );
        check(
            &machine,
            &[
                ("cylces", "did you mean cycles"),
                ("mem-load", "did you mean mem-loads"),
                ("cycle_activity.stall", "did you mean CYCLE_ACTIVITY.STALLS"),
                ("sched:sched_swich", "did you mean sched:sched_switch"),
                ("sched_switch", "did you mean sched:sched_switch"),
                ("cycles:x", "not among the modifiers"),
                ("cpu/event=0x1c7/", "at most 8 bits"),
                ("cpu/evnt=1/", "its terms are config, cmask, event"),
                ("small.only", "no PMU named cpu_atom"),
                ("sched:sched_switch/event=1/", "has no term"),
                ("arch", "common-and-microarch.json"),
            ],
        );
    }

    #[test]
    fn amd_keeps_the_top_of_an_event_number_apart() {
        check(&FakeMachine::amd(0x19, 1), &[("cpu/event=0x1c7,umask=2/", "config=0x1000002c7 ")]);
    }

    #[test]
    fn a_hybrid_cpu_gets_one_event_for_each_pmu_on_its_own_cpus() {
        check(
            &FakeMachine::hybrid(0x97),
            &[
                (
                    "cycles",
                    "cpu_atom type=0,config=0xa00000000 [2, 3] + cpu_core type=0,config=0x400000000 [0, 1]",
                ),
                ("r3c", "cpu_atom type=10,config=0x3c [2, 3] + cpu_core type=4,config=0x3c [0, 1]"),
            ],
        );
        check(&FakeMachine::hybrid(0x97), &[("cycle_activity.stalls", "as in cpu_core/CYCLE")]);
        let big_only = FakeMachine::hybrid(0x97);
        big_only.pmu("cpu_atom", 10, &[("cpus", "")]);
        assert_eq!(resolved(&big_only, "cycles"), "cpu_core type=0,config=0x0 []");
        for only in ["cpu_atom/instructions/", "small.only", "cpu_atom/cycle_activity.stalls/"] {
            let found = resolved(&FakeMachine::hybrid(0x97), only);
            assert!(found.starts_with("cpu_atom ") && !found.contains('+'), "{found}");
        }
    }

    #[test]
    fn arm_answers_to_cpu_and_a_virtual_machine_says_what_it_lacks() {
        let on_arm = "armv8_pmuv3_0 type=8,config=0x8005 []";
        check(&FakeMachine::arm(0xd40), &[("cpu/event=0x8005/", on_arm), ("r8005", on_arm)]);
        let with_cluster = FakeMachine::arm(0xd40);
        let alias = ("events/sysfs_arch", "event=0x8005");
        with_cluster.pmu("armv8_pmuv3_0", 8, &[alias]);
        with_cluster.pmu("arm_dsu_0", 9, &[alias, ("cpumask", "0")]);
        assert_eq!(resolved(&with_cluster, "sysfs_arch"), on_arm);
        let lacking = ["cycles", "r01c7", "cpu/event=1/", "cycle_activity.stalls"];
        check(&FakeMachine::empty(), &lacking.map(|text| (text, "has no PMU, as is usual")));
    }
}
