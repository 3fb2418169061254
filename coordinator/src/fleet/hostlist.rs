//! Host lists as Slurm and pdsh write them: `cn[01-16,20],rack[1-2]-gpu[0-3]`.

use fleetprof_shared::names::NodeName;

const MOST_NODES: u64 = 100_000;

pub fn expand(list: &str) -> Result<Vec<NodeName>, String> {
    let mut names = Vec::new();
    let mut in_brackets = false;
    let separates = |c: char| {
        in_brackets = c == '[' || (in_brackets && c != ']');
        !in_brackets && (c == ',' || c.is_whitespace())
    };
    for pattern in list.split(separates).filter(|pattern| !pattern.is_empty()) {
        for name in expand_pattern(pattern, MOST_NODES - names.len() as u64)? {
            names.push(name.parse()?);
        }
    }
    if names.is_empty() {
        return Err("the list is empty; write names such as cn01,cn02 or 'cn[01-16]'".into());
    }
    Ok(names)
}

fn expand_pattern(pattern: &str, room: u64) -> Result<Vec<String>, String> {
    let too_many = || format!("the list has more than {MOST_NODES} nodes; check its ranges");
    let (mut names, mut rest) = (vec![String::new()], pattern);
    while let Some((text, after)) = rest.split_once('[') {
        let (ranges, after) =
            after.split_once(']').ok_or_else(|| format!("{pattern:?} lacks a closing ']'"))?;
        let mut numbers = Vec::new();
        for range in ranges.split(',').map(str::trim) {
            let (from, to) = range.split_once('-').unwrap_or((range, range));
            let number =
                |digits: &str| digits.parse::<u64>().ok().filter(|_| !digits.starts_with('+'));
            let (first, last) = number(from)
                .zip(number(to))
                .filter(|(first, last)| first <= last)
                .ok_or_else(|| {
                    format!(
                        "{range:?} in {pattern:?} is not a rising range of numbers, such as 01-16"
                    )
                })?;
            if (last - first)
                .saturating_add(numbers.len() as u64 + 1)
                .saturating_mul(names.len() as u64)
                > room
            {
                return Err(too_many());
            }
            numbers.extend(
                (first..=last)
                    .map(|number| format!("{number:0width$}", width = from.len().min(200))),
            );
        }
        names = names
            .iter()
            .flat_map(|name| numbers.iter().map(move |number| format!("{name}{text}{number}")))
            .collect();
        rest = after;
    }
    if names.len() as u64 > room {
        return Err(too_many());
    }
    Ok(names.into_iter().map(|name| name + rest).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    fn expanded(list: &str) -> String {
        expand(list).unwrap().iter().map(NodeName::as_str).collect::<Vec<_>>().join(" ")
    }

    #[test]
    fn ranges_keep_their_width_and_multiply_out() {
        assert_eq!(expanded("cn[08-10,3], login"), "cn08 cn09 cn10 cn3 login");
        assert_eq!(expanded("r[1-2]-n[9-10].x"), "r1-n9.x r1-n10.x r2-n9.x r2-n10.x");
    }

    #[test]
    fn bad_lists_are_refused_at_once() {
        let cases = [
            ("cn[1-", "closing"),
            ("cn[5-2]", "rising"),
            ("cn[1:4]", "rising"),
            ("cn1]", "not a node name"),
            (" , ", "empty"),
            ("cn[0-18446744073709551615]", "more than"),
            ("a[1-1000]b[1-1000]", "more than"),
        ];
        for (list, expected) in cases {
            assert!(expand(list).unwrap_err().contains(expected), "{list}");
        }
    }
}
