//! Reads vendors' names for events, in the JSON of Intel's perfmon or of the kernel's pmu-events.

use std::fs;
use std::path::{Path, PathBuf};

use fleetprof_shared::collection::VendorEvent;
use fleetprof_shared::event_syntax::{nearest, number};
use serde_json::Value;

/// Fields that are one of perf's terms under another name.
const TERMS: [(&str, &str); 7] = [
    ("ConfigCode", "config"),
    ("CounterMask", "cmask"),
    ("Invert", "inv"),
    ("EdgeDetect", "edge"),
    ("AnyThread", "any"),
    ("PortMask", "ch_mask"),
    ("FCMask", "fc_mask"),
];

/// Units whose PMU is not `uncore_` and their name.
const UNITS: [(&str, &str); 9] = [
    ("cbo", "uncore_cbox"),
    ("sbo", "uncore_sbox"),
    ("qpi ll", "uncore_qpi"),
    ("upi ll", "uncore_upi"),
    ("imph-u", "uncore_arb"),
    ("l3pmc", "amd_l3"),
    ("dfpmc", "amd_df"),
    ("umcpmc", "amd_umc"),
    ("core", "cpu"),
];

struct Entry {
    fields: Value,
    table: String,
}

/// The entries that have one of these names, or else come nearest to it. Only they go to the nodes.
pub fn entries_like(names: &[String], tables: &[PathBuf]) -> Result<Vec<VendorEvent>, String> {
    let mut entries = Vec::new();
    for table in tables {
        let found =
            read(table).map_err(|cause| format!("--event-table {}: {cause}", table.display()))?;
        entries.extend(found);
    }
    let known = || entries.iter().filter_map(Entry::name);
    let mut events = Vec::new();
    for name in names {
        let is_known = known().any(|known| known.eq_ignore_ascii_case(name));
        for wanted in if is_known { vec![name.as_str()] } else { nearest(name, known()) } {
            let named = || {
                entries
                    .iter()
                    .filter(|it| it.name().is_some_and(|it| it.eq_ignore_ascii_case(wanted)))
            };
            // An entry of Arm's may only refer to the architecture's, which is in another file.
            let coded: Vec<_> =
                named().filter(|entry| entry.is_coded()).map(Entry::to_event).collect();
            if let Some(entry) = named().next().filter(|_| is_known && coded.is_empty()) {
                let (name, table) = (name.clone(), entry.table.clone());
                events.push(VendorEvent {
                    name,
                    pmu: "cpu".into(),
                    terms: Vec::new(),
                    table,
                    is_uncoded: true,
                });
            }
            for event in coded.into_iter().filter(|event| is_known || event.is_ok()) {
                add(&mut events, event?)?;
            }
        }
    }
    Ok(events)
}

fn add(events: &mut Vec<VendorEvent>, new: VendorEvent) -> Result<(), String> {
    match events.iter().find(|it| it.name.eq_ignore_ascii_case(&new.name) && it.pmu == new.pmu) {
        None => events.push(new),
        Some(known) if known.terms == new.terms => {}
        Some(known) => {
            return Err(format!(
                "{} and {} encode {} differently; give only the tables of one CPU model",
                known.table, new.table, new.name
            ));
        }
    }
    Ok(())
}

fn read(path: &Path) -> Result<Vec<Entry>, String> {
    let entries = match fs::read_dir(path) {
        Ok(listing) => {
            let mut files: Vec<_> = listing.flatten().map(|entry| entry.path()).collect();
            files.retain(|file| file.extension().is_some_and(|end| end == "json"));
            files.sort();
            let each = files.iter().map(|file| {
                read_file(file).map_err(|cause| format!("{}: {cause}", file.display()))
            });
            each.collect::<Result<Vec<_>, _>>()?.into_iter().flatten().collect()
        }
        Err(_) => read_file(path)?,
    };
    match entries.is_empty() {
        true => Err("it has no events; give a JSON file whose entries have EventName and EventCode, or a folder of such files".into()),
        false => Ok(entries),
    }
}

fn read_file(path: &Path) -> Result<Vec<Entry>, String> {
    let bytes =
        fs::read(path).map_err(|error| format!("cannot read it ({error}); check the path"))?;
    let mut json: Value =
        serde_json::from_slice(bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes))
            .map_err(|error| {
                format!("it is not JSON in UTF-8 ({error}); download the raw file again")
            })?;
    let list = json.get_mut("Events").map(Value::take).unwrap_or(json);
    let Value::Array(list) = list else { return Ok(Vec::new()) };
    let table = path.file_name().unwrap_or_default().to_string_lossy();
    let entries = list.into_iter().map(|fields| Entry { fields, table: table.to_string() });
    Ok(entries.filter(|entry| entry.name().is_some()).collect())
}

impl Entry {
    fn name(&self) -> Option<&str> {
        self.fields["EventName"].as_str().or(self.fields["ArchStdEvent"].as_str())
    }

    fn is_coded(&self) -> bool {
        ["EventCode", "UMask", "ConfigCode"].iter().any(|field| !self.fields[field].is_null())
    }

    /// Zero if it is absent. Of a list, any one will do.
    fn number(&self, field: &str) -> Result<u64, String> {
        let value = &self.fields[field];
        let found = match value {
            Value::Null => Some(0),
            Value::String(text) if ["", "null"].contains(&text.as_str()) => Some(0),
            Value::String(text) => text.split(',').next().and_then(|first| number(first.trim())),
            _ => value.as_u64(),
        };
        let name = self.name().unwrap_or_default();
        found.ok_or_else(|| {
            format!(
                "{} gives {name} the {field} {value}, which is no number; mend the table",
                self.table
            )
        })
    }

    fn to_event(&self) -> Result<VendorEvent, String> {
        let name = self.name().unwrap_or_default();
        let event = self.number("EventCode")? | self.number("ExtSel")? << 8;
        let umask =
            self.number("UMask")? | (self.number("UMaskExt")? | self.number("UMask2")?) << 8;
        // Intel numbers its fixed counters, where the kernel wants the events that they count.
        let (event, umask) = match name.to_uppercase().as_str() {
            "INST_RETIRED.ANY" => (0xc0, 0),
            "CPU_CLK_UNHALTED.THREAD" | "CPU_CLK_UNHALTED.CORE" | "CPU_CLK_UNHALTED.THREAD_ANY" => {
                (0x3c, 0)
            }
            _ => (event, umask),
        };
        let mut terms = vec![("event", event), ("umask", umask)];
        for (field, term) in TERMS {
            terms.push((term, self.number(field)?));
        }
        let register = match self.number("MSRIndex")? {
            0 => None,
            0x1a6 | 0x1a7 => Some("offcore_rsp"),
            0x3f6 => Some("ldlat"),
            0x3f7 => Some("frontend"),
            other => {
                return Err(format!(
                    "{name} needs register {other:#x}, which fleetprof does not know; write it as cpu/TERMS/"
                ));
            }
        };
        terms.extend(register.zip(Some(self.number("MSRValue")?)));
        terms.retain(|(_, value)| *value != 0);
        let mut terms: Vec<_> =
            terms.into_iter().map(|(term, value)| (term.to_owned(), value)).collect();
        let filters = self.fields["Filter"].as_str().unwrap_or_default().split(',');
        terms.extend(
            filters
                .filter_map(|it| it.split_once('='))
                .filter_map(|(term, value)| Some((term.into(), number(value)?))),
        );

        let unit = self.fields["Unit"].as_str().unwrap_or("cpu").to_lowercase();
        let pmu = match UNITS.iter().find(|(known, _)| *known == unit) {
            Some((_, pmu)) => pmu.to_string(),
            None if unit == "cpu" || unit.contains('_') => unit,
            None => format!("uncore_{unit}"),
        };
        Ok(VendorEvent {
            name: name.into(),
            pmu,
            terms,
            table: self.table.clone(),
            is_uncoded: false,
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn found(name: &str, tables: &[&str]) -> String {
        let folder = tempfile::tempdir().unwrap();
        for (index, table) in tables.iter().enumerate() {
            fs::write(folder.path().join(format!("{index}.json")), table).unwrap();
        }
        let show =
            |it: VendorEvent| format!("{} {} {:x?}", it.name, it.pmu, it.terms).replace('"', "");
        entries_like(&[name.into()], &[folder.path().into()])
            .map_or_else(|error| error, |all| all.into_iter().map(show).collect())
    }

    #[test]
    fn both_forms_give_perfs_terms() {
        let intel = "\u{feff}".to_owned()
            + r#"{"Header": {}, "Events": [
            {"EventName": "A.STALLS", "EventCode": "0xA3", "UMask": "0x04", "CounterMask": "12", "Invert": "0", "MSRIndex": "0x00"},
            {"EventName": "OCR.ANY", "EventCode": "0xB7, 0xBB", "UMask": "0x01", "MSRIndex": "0x1a6,0x1a7", "MSRValue": "0x10001"},
            {"EventName": "INST_RETIRED.ANY", "EventCode": "0x00", "UMask": "0x01"},
            {"EventName": "UNC_M.READS", "EventCode": "4", "Unit": "iMC"},
            {"EventName": "BAD", "EventCode": "many"}]}"#;
        assert_eq!(
            found("a.stalls", &[&intel]),
            "A.STALLS cpu [(event, a3), (umask, 4), (cmask, c)]"
        );
        assert_eq!(
            found("OCR.ANY", &[&intel]),
            "OCR.ANY cpu [(event, b7), (umask, 1), (offcore_rsp, 10001)]"
        );
        assert_eq!(found("inst_retired.any", &[&intel]), "INST_RETIRED.ANY cpu [(event, c0)]");
        assert_eq!(found("unc_m.read", &[&intel]), "UNC_M.READS uncore_imc [(event, 4)]");
        assert!(found("bad", &[&intel]).contains("which is no number"));

        let (core, common) = (
            r#"[{"ArchStdEvent": "VFP_SPEC"}, {"MetricName": "ipc"}]"#,
            r#"[{"EventName": "VFP_SPEC", "EventCode": "0x75"}]"#,
        );
        assert_eq!(found("vfp_spec", &[core, common, "{}"]), "VFP_SPEC cpu [(event, 75)]");
        assert_eq!(found("vfp_spec", &[core]), "vfp_spec cpu []");
        assert!(found("vfp_spec", &[common, &common.replace("75", "76")]).contains("differently"));
        assert!(
            found("x", &["<html>"]).contains("not JSON")
                && found("x", &["[]"]).contains("no events")
        );
    }
}
