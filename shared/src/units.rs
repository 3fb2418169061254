//! Sizes and shares, as people type them.

/// Splits `1.5s30ms` into 1.5 and `s30ms`.
pub fn leading_number(text: &str) -> Option<(f64, &str)> {
    let end = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
    Some((text[..end].parse().ok()?, text[end..].trim_start()))
}

pub fn plain_number(text: &str) -> Option<f64> {
    leading_number(text).filter(|(_, rest)| rest.is_empty()).map(|(number, _)| number)
}

/// `GB` counts in thousands, and `GiB` and `G` in 1024s, as in `du`.
pub fn disk_size(text: &str) -> Result<u64, String> {
    let forms = "write a size with its unit, such as 500MB, 10GB or 1.5TiB";
    let (count, unit) = leading_number(text.trim()).ok_or(forms)?;
    let unit = unit.to_lowercase();
    let scale = |(prefix, power)| match unit.strip_prefix(prefix)? {
        "b" => Some(1000f64.powi(power)),
        "" | "i" | "ib" => Some(1024f64.powi(power)),
        _ => None,
    };
    let scale = "kmgtp".chars().zip(1..).find_map(scale).or((unit == "b").then_some(1.0));
    Some((count * scale.ok_or(forms)?) as u64)
        .filter(|bytes| *bytes > 0)
        .ok_or_else(|| "it must be more than zero".into())
}

/// Exactly, and as [`disk_size`] reads it.
pub fn written_size(bytes: u64) -> String {
    let units = ["T", "G", "M", "K"].into_iter().zip([4, 3, 2, 1]).flat_map(|(prefix, power)| {
        [(format!("{prefix}iB"), 1024u64.pow(power)), (format!("{prefix}B"), 1000u64.pow(power))]
    });
    let mut whole = units.filter(|(_, size)| bytes.is_multiple_of(*size));
    whole.next().map_or(format!("{bytes}B"), |(unit, size)| format!("{}{unit}", bytes / size))
}

/// A percentage that may be over 100.
pub fn growth(text: &str) -> Result<f64, &'static str> {
    let percent = text.trim().strip_suffix('%').and_then(plain_number);
    percent.filter(|it| *it > 0.0).ok_or("write a percentage above 0, with its sign, such as 10%")
}

/// In thousandths of one CPU.
pub fn cpu_share(text: &str) -> Result<u32, String> {
    let thousandths = growth(text).ok().map(|percent| (percent * 10.0).round() as u32);
    thousandths.filter(|it| *it > 0).ok_or_else(|| {
        "write a share of one CPU, from 0.1% up and with its sign, such as 5% or 200%".into()
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_written_as_it_was_typed() {
        for typed in ["1GB", "1GiB", "500MB", "64KiB", "1500KB", "12345B"] {
            assert_eq!(written_size(disk_size(typed).unwrap()), typed);
        }
    }
}
