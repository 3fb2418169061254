//! SQL that defines a DuckDB view of each table, over one or many results.

use std::collections::BTreeSet;
use std::io::Write;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use super::rows::stack_ids;
use crate::render::printable;
use crate::samples::{Batch, Field, Samples};
use crate::spans::Spans;
use crate::tables::{self, OFF_CPU, RUN_QUEUE, SampleRow, Table};

/// The filter of each result applies to `samples`, and the other views stay whole.
pub fn write_duckdb(results: &[Samples], out: &mut dyn Write) -> Result<()> {
    writeln!(
        out,
        "-- Views of fleetprof results. Load them with `duckdb -init FILE` or `.read FILE`."
    )?;
    for table in tables::NAMES {
        let having =
            Vec::from_iter(results.iter().filter(|it| it.result.path().join(table).exists()));
        let selects =
            if *table == SampleRow::NAME && results.iter().any(|it| !it.filter.keeps_all()) {
                having.into_iter().map(filtered_samples).collect::<Result<_>>()?
            } else if having.is_empty() {
                continue;
            } else {
                vec![format!("from {}", read_parquet(&having, table)?)]
            };
        writeln!(
            out,
            "create or replace view {table} as\n{};",
            selects.join("\nunion all by name\n")
        )?;
    }
    let join = "from samples join stacks using (recording, stack_id)";
    Ok(writeln!(out, "create or replace view samples_with_stacks as\n{join};")?)
}

/// The absolute path of a result as a glob that matches nothing else.
pub fn sql_folder(result: &Path) -> Result<String> {
    let path = std::path::absolute(result)?;
    let cannot = |what: &str| {
        let shown = path.to_string_lossy();
        format!("DuckDB cannot read {}, which {what}; rename it, or link to it", printable(&shown))
    };
    let text = path.to_str().with_context(|| cannot("is not UTF-8"))?;
    // Its globs take one for a slash, and would read another folder.
    ensure!(!text.contains('\\'), cannot("has a backslash"));
    let escape = |c: char| if "*?[".contains(c) { format!("[{c}]") } else { c.into() };
    Ok(text.trim_end_matches('/').chars().map(escape).collect())
}

fn read_parquet(results: &[&Samples], table: &str) -> Result<String> {
    let mut globs = Vec::new();
    for samples in results {
        globs.push(literal(&format!("{}/{table}/*.parquet", sql_folder(samples.result.path())?)));
    }
    // Versions differ in their columns, and a folder named `node=x` must not become one.
    let options = "union_by_name = true, hive_partitioning = false";
    Ok(format!("read_parquet([\n    {}\n], {options})", globs.join(",\n    ")))
}

fn filtered_samples(samples: &Samples) -> Result<String> {
    let mut conditions = listed_values(samples)?;
    let mut columns = "*".to_owned();
    if let Some(time) = &samples.filter.time {
        let [start, weight] = cut_to(time);
        columns = format!("* replace ({start} as time_ns, {weight} as weight)");
        conditions.push(format!("{start} is not null"));
    }
    let filter = if conditions.is_empty() { "true".into() } else { conditions.join("\n    and ") };
    Ok(format!(
        "select {columns}\nfrom {}\nwhere {filter}",
        read_parquet(&[samples], SampleRow::NAME)?
    ))
}

/// But for time, each part of a filter looks at one column. So it is enough to list the values that
/// passed, and SQL need not match globs or look into stacks just as the filter does.
fn listed_values(samples: &Samples) -> Result<Vec<String>> {
    let fields = samples.filter.columns();
    let note = |seen: &mut BTreeSet<(Field, i64)>, batch: &Batch| {
        for field in &fields {
            seen.extend(batch[*field].chunk_by(i64::eq).map(|run| (*field, run[0])));
        }
    };
    let seen =
        BTreeSet::from_iter(samples.fold(&fields, BTreeSet::new, note)?.into_iter().flatten());
    let stack_ids = stack_ids(samples)?;
    let condition = |field: &Field| {
        let values = seen.iter().filter(|it| it.0 == *field).filter_map(|(_, value)| match field {
            Field::Stack => Some(stack_ids[*value as usize].to_string()),
            _ if field.is_text() => samples.spell(*field, *value).map(|text| literal(&text)),
            _ => Some(value.to_string()),
        });
        match Vec::from_iter(BTreeSet::from_iter(values)).join(", ") {
            list if list.is_empty() => "false".to_owned(),
            list => format!("{} in ({list})", field.column()),
        }
    };
    Ok(fields.iter().map(condition).collect())
}

/// A sample's first instant in these spans, which is null if it has none, and its weight there.
fn cut_to(time: &Spans) -> [String; 2] {
    let is_wait = format!("event in ('{OFF_CPU}', '{RUN_QUEUE}')");
    let (mut starts, mut overlaps) = (Vec::new(), Vec::new());
    for span in time.iter() {
        let start = format!("greatest(time_ns, {})", span.start);
        let end = format!("least(time_ns + if({is_wait}, weight, 1), {})", span.end);
        starts.push(format!("if({start} < {end}, {start}, null)"));
        overlaps.push(format!("greatest({end} - {start}, 0)"));
    }
    [
        format!("coalesce({})", starts.join(", ")),
        format!("if({is_wait}, {}, weight)", overlaps.join(" + ")),
    ]
}

/// What could drive a terminal or end a line is written by its number.
fn literal(text: &str) -> String {
    let escape = |c: char| match c.to_string() {
        _ if c == '\'' => "''".to_owned(),
        plain if printable(&plain) == plain => plain,
        _ => format!("' || chr({}) || '", c as u32),
    };
    format!("'{}'", String::from_iter(text.chars().map(escape)))
}
