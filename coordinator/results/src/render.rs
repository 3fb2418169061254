//! Tables, CSV and numbers for people.

use std::borrow::Cow;
use std::fmt::Write;

use anyhow::Result;
use comfy_table::{CellAlignment, presets};
use serde::Serialize;
use serde_json::Value;

const ROOMY_NAME: usize = 40;
const SHORTEST_NAME: usize = 16;

/// A profiled program chooses its own names, and must not be able to drive a terminal with them.
pub fn printable(text: &str) -> Cow<'_, str> {
    let is_unsafe =
        |c: char| c.is_control() || matches!(c, '\u{202a}'..='\u{202e}' | '\u{2066}'..='\u{2069}');
    if !text.contains(is_unsafe) {
        return text.into();
    }
    let escape =
        |c: char| if is_unsafe(c) { c.escape_default().to_string() } else { c.to_string() };
    text.chars().map(escape).collect()
}

/// Aligned columns. A heading that begins with `>` puts its column to the right.
pub fn table(headings: &[impl AsRef<str>], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut table = comfy_table::Table::new();
    table.load_preset(presets::NOTHING);
    table.set_header(
        headings.iter().map(|heading| printable(heading.as_ref().trim_start_matches('>'))),
    );
    for row in rows {
        table.add_row(row.iter().map(|cell| printable(cell)));
    }
    for (column, heading) in table.column_iter_mut().zip(headings) {
        column.set_padding((0, 2));
        if heading.as_ref().starts_with('>') {
            column.set_cell_alignment(CellAlignment::Right);
        }
    }
    table.trim_fmt() + "\n"
}

pub fn json(value: &impl Serialize) -> Result<String> {
    Ok(serde_json::to_string_pretty(value)? + "\n")
}

/// Quotes do not stop a spreadsheet from running such a cell, but an apostrophe before it does.
pub fn is_formula(text: &str) -> bool {
    text.trim_start().starts_with(['=', '+', '-', '@'])
}

/// The named fields of each row. A list or map is written as JSON.
pub fn csv(columns: &[&str], rows: impl IntoIterator<Item = impl Serialize>) -> Result<String> {
    let mut writer = csv::Writer::from_writer(Vec::new());
    writer.write_record(columns)?;
    for row in rows {
        let row = serde_json::to_value(row)?;
        writer.write_record(columns.iter().map(|column| match &row[column] {
            Value::Null => String::new(),
            Value::String(text) if is_formula(text) => format!("'{text}"),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        }))?;
    }
    Ok(String::from_utf8(writer.into_inner()?)?)
}

/// Three or four digits in the unit that suits: `68µs`, `1.50s`, `2h05m00s`.
pub fn duration(ns: i64) -> String {
    let (sign, ns) = (if ns < -500 { "-" } else { "" }, ns.unsigned_abs());
    let seconds = (ns + 500_000_000) / 1_000_000_000;
    match ns {
        0 => "0s".to_owned(),
        1..999_500 => format!("{sign}{:.0}µs", ns as f64 / 1e3),
        999_500..9_950_000 => format!("{sign}{:.1}ms", ns as f64 / 1e6),
        9_950_000..999_500_000 => format!("{sign}{:.0}ms", ns as f64 / 1e6),
        999_500_000..59_995_000_000 => format!("{sign}{:.2}s", ns as f64 / 1e9),
        _ if seconds < 3600 => format!("{sign}{}m{:02}s", seconds / 60, seconds % 60),
        _ => format!("{sign}{}h{:02}m{:02}s", seconds / 3600, seconds / 60 % 60, seconds % 60),
    }
}

/// Three digits, down to nanoseconds: `850ns`, `3.21µs`, `25.0ms`.
pub fn precise_duration(ns: i64) -> String {
    let (unit, scale) = match ns {
        ..1000 => return format!("{ns}ns"),
        1000..999_500 => ("µs", 1e3),
        999_500..999_500_000 => ("ms", 1e6),
        _ => return duration(ns),
    };
    let scaled = ns as f64 / scale;
    let decimals = usize::from(scaled < 99.95) + usize::from(scaled < 9.995);
    format!("{scaled:.decimals$}{unit}")
}

/// `1 node`, `12,345 samples`.
pub fn counted(count: impl Into<i128>, noun: &str) -> String {
    let count = count.into();
    format!("{} {noun}{}", grouped(count), if count == 1 { "" } else { "s" })
}

pub fn grouped(count: impl Into<i128>) -> String {
    let digits = count.into().to_string();
    let mut text = String::new();
    for (place, digit) in digits.chars().enumerate() {
        if text.ends_with(|c: char| c.is_ascii_digit()) && (digits.len() - place).is_multiple_of(3)
        {
            text.push(',');
        }
        text.push(digit);
    }
    text
}

pub fn seconds(ns: i64) -> String {
    format!("{:.2}s", ns as f64 / 1e9)
}

/// That of an event's samples.
pub fn weight(sum: i64, is_time: bool) -> String {
    if is_time { seconds(sum) } else { abbreviated(sum as f64) }
}

/// Three or four digits: `950`, `12.3k`, `4.56G`.
pub fn abbreviated(count: f64) -> String {
    let thousands = ((count.max(1.0) * 1.0005).log10() as usize / 3).min(6);
    let scaled = count / 1000f64.powi(thousands as i32);
    let decimals = if thousands == 0 || scaled >= 99.95 {
        0
    } else if scaled >= 9.995 {
        1
    } else {
        2
    };
    format!("{scaled:.decimals$}{}", ["", "k", "M", "G", "T", "P", "E"][thousands])
}

/// The first few items, and how many more there are.
pub fn abridged(items: &[impl AsRef<str>], most: usize) -> String {
    let mut text = items.iter().take(most).map(AsRef::as_ref).collect::<Vec<_>>().join(", ");
    if items.len() > most {
        let _ = write!(text, " and {} more", items.len() - most);
    }
    text
}

/// Cuts the middle, since a long C++ or Rust name differs from its siblings at the end.
pub fn shortened(name: &str, longest: usize) -> String {
    let characters: Vec<char> = name.chars().collect();
    if characters.len() <= longest {
        return name.to_owned();
    }
    let (head, tail) =
        (&characters[..longest / 2 - 1], &characters[characters.len() - longest / 2..]);
    head.iter().chain(&['…']).chain(tail).collect()
}

/// Breaks a line between words. Those after the first begin with `indent`.
pub fn wrapped(text: &str, width: usize, indent: &str) -> String {
    let (mut lines, mut column) = (String::new(), 0);
    for word in printable(text).split(' ') {
        let length = word.chars().count();
        if column > indent.len() && column + 1 + length > width {
            (lines, column) = (lines + "\n" + indent, indent.len());
        } else if column > 0 {
            (lines, column) = (lines + " ", column + 1);
        }
        (lines, column) = (lines + word, column + length);
    }
    lines + "\n"
}

pub fn noted(notes: &[String], width: usize) -> String {
    notes.iter().map(|note| wrapped(&format!("note: {note}"), width, "      ")).collect()
}

/// A [`table`] that gives up, while it is too wide, the `spare` columns in turn and then the middle
/// of the names in one column.
pub fn fitted_table(
    headings: &[impl AsRef<str>],
    rows: &[Vec<String>],
    (names, spare): (usize, &[usize]),
    width: usize,
) -> String {
    let length = |text: &str| printable(text).chars().count();
    let mut widths = Vec::from_iter(headings.iter().enumerate().map(|(column, heading)| {
        let cells = rows.iter().filter_map(|row| row.get(column)).map(|cell| length(cell));
        Some(cells.fold(length(heading.as_ref().trim_start_matches('>')), usize::max))
    }));
    let excess = |widths: &[Option<usize>]| {
        widths
            .iter()
            .flatten()
            .map(|it| it + 2)
            .sum::<usize>()
            .saturating_sub(width.saturating_add(2))
    };
    let shorten = |widths: &mut [Option<usize>], least: usize| {
        let over = excess(widths);
        widths[names] = widths[names].map(|now| now.saturating_sub(over).max(least.min(now)));
    };
    shorten(&mut widths, ROOMY_NAME);
    for column in spare {
        widths[*column] = widths[*column].filter(|_| excess(&widths) == 0);
    }
    // What the spare columns freed goes back to the names.
    widths[names] = rows.iter().map(|row| length(&row[names])).max().max(widths[names]);
    shorten(&mut widths, SHORTEST_NAME);
    let kept = |cells: Vec<String>| {
        let cells = cells.into_iter().zip(&widths).enumerate();
        Vec::from_iter(cells.filter_map(|(column, (cell, width))| {
            width.map(
                |width| if column == names { shortened(&printable(&cell), width) } else { cell },
            )
        }))
    };
    let headings = headings.iter().zip(&widths).filter(|it| it.1.is_some());
    table(&Vec::from_iter(headings.map(|it| it.0.as_ref())), rows.iter().cloned().map(kept))
}

/// The values of each distinct key, in the order that the keys first come.
pub fn by_key<K: PartialEq, V>(pairs: impl IntoIterator<Item = (K, V)>) -> Vec<(K, Vec<V>)> {
    let mut groups: Vec<(K, Vec<V>)> = Vec::new();
    for (key, value) in pairs {
        match groups.iter_mut().find(|(known, _)| *known == key) {
            Some((_, values)) => values.push(value),
            None => groups.push((key, vec![value])),
        }
    }
    groups
}

/// Each once, in the order that they first come.
pub fn distinct<T: PartialEq>(items: impl IntoIterator<Item = T>) -> Vec<T> {
    by_key(items.into_iter().map(|item| (item, ()))).into_iter().map(|(item, _)| item).collect()
}

/// One line for each distinct message, after the nodes that it is about.
pub fn by_message<'a>(notes: impl IntoIterator<Item = (&'a str, String)>) -> Vec<String> {
    let groups = by_key(notes.into_iter().map(|(node, message)| (message, node)));
    let line = |(message, nodes): (String, Vec<_>)| {
        printable(&format!("{}: {message}", abridged(&nodes, 4))).into_owned()
    };
    groups.into_iter().map(line).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_cannot_drive_the_terminal_or_break_a_row() {
        let name = "a\x1b[2J\n,\"b\"";
        assert_eq!(table(&["name"], [vec![name.to_owned()]]), "name\na\\u{1b}[2J\\n,\"b\"\n");
        let row = serde_json::json!({ "name": name });
        assert_eq!(csv(&["name"], [row]).unwrap(), "name\n\"a\x1b[2J\n,\"\"b\"\"\"\n");
    }

    #[test]
    fn numbers_read_well() {
        let shown =
            [68_400, 999_999, 250_000_000, 1_500_000_000, 59_999_000_000, -7_500_000_000_000]
                .map(duration);
        assert_eq!(
            [0.0, 950.0, 12_340.0, 999_999.0, 4.561e9].map(abbreviated),
            ["0", "950", "12.3k", "1.00M", "4.56G"]
        );
        assert_eq!(
            [850, 3_214, 999_600, 25_000_000, 1_500_000_000].map(precise_duration),
            ["850ns", "3.21µs", "1.00ms", "25.0ms", "1.50s"]
        );
        assert_eq!(shown, ["68µs", "1.0ms", "250ms", "1.50s", "1m00s", "-2h05m00s"]);
        assert_eq!(
            [counted(1, "node"), counted(1_234_567, "sample")],
            ["1 node", "1,234,567 samples"]
        );
    }
}
