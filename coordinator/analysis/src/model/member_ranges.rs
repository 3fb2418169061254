//! Writes many members briefly, as in `0-16,18-63` or `cn[01-16]`.

use itertools::Itertools;

/// Ends with the number of names that do not fit in about `max_chars`.
pub fn name_ranges<'a>(names: impl Iterator<Item = &'a str>, max_chars: usize) -> String {
    let split = |name: &'a str| {
        let (stem, digits) =
            name.split_at(name.trim_end_matches(|c: char| c.is_ascii_digit()).len());
        digits.parse::<u64>().map_or((name, None, ""), |number| (stem, Some(number), digits))
    };
    let names = Vec::from_iter(names.map(split).sorted().dedup());
    let runs = names.chunk_by(|one, next| {
        let follows =
            |number: u64| format!("{:01$}", number.saturating_add(1), one.2.len()) == next.2;
        one.0 == next.0 && one.1.is_some_and(follows)
    });
    let (mut parts, mut length, mut left) = (Vec::new(), 0, names.len());
    for run in runs {
        let ((stem, _, first), (.., last)) = (run[0], run[run.len() - 1]);
        let part = match (run.len(), stem) {
            (1, _) => format!("{stem}{first}"),
            (_, "") => format!("{first}-{last}"),
            _ => format!("{stem}[{first}-{last}]"),
        };
        length += part.len() + 1;
        if length > max_chars && !parts.is_empty() {
            return format!("{} and {left} more", parts.join(","));
        }
        parts.push(part);
        left -= run.len();
    }
    parts.join(",")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_of_numbers_are_joined_and_a_long_list_is_cut() {
        let ranges = |names: &str, max| name_ranges(names.split(' '), max);
        assert_eq!(ranges("10 0 1 2 9 4", 80), "0-2,4,9-10");
        assert_eq!(ranges("cn09 cn10 cn11 head n1 n02", 80), "cn[09-11],head,n1,n02");
        assert_eq!(ranges("0 2 4 6 8", 5), "0,2 and 3 more");
    }
}
