//! Files of a host on each line, as Slurm, Open MPI, Hydra, PBS and pdsh have them.

use super::list::HostList;
use super::login::{Field, Login};
use super::origin::{Origin, quoted};
use super::ranges::items;
use super::word::{Suffix, Word, is_number};

/// Stands for a comment that runs to the end of the file.
const UNCLOSED: &str = "/*";

/// Keeps each line at its number.
pub fn without_comments(text: &str) -> String {
    let (mut kept, mut rest) = (String::new(), text);
    while let Some(sign) = rest.find(['#', ';', '/']) {
        kept += &rest[..sign];
        rest = &rest[sign..];
        let begins_line =
            kept.trim_end_matches([' ', '\t']).bytes().last().is_none_or(|it| it == b'\n');
        let begins_word = begins_line || kept.ends_with([' ', '\t']);
        let line_end = || rest.find('\n').unwrap_or(rest.len());
        let end = match rest.as_bytes() {
            [b'#', ..] => line_end(),
            [b';', ..] if begins_line => line_end(),
            [b'/', b'/', ..] if begins_word => line_end(),
            [b'/', b'*', ..] if begins_word => match rest[2..].find("*/") {
                Some(length) => length + 4,
                None => return kept + UNCLOSED,
            },
            _ => {
                kept += &rest[..1];
                1
            }
        };
        kept.extend(rest[..end].matches('\n'));
        rest = &rest[end..];
    }
    kept + rest
}

pub fn read(text: &str, file: &Origin) -> Result<HostList, String> {
    let is_include = |line: &str| line.starts_with("#include ") && line.split(' ').count() == 2;
    if let Some((line, origin)) = file.lines(text).find(|(line, _)| is_include(line)) {
        return Err(origin.blame(format!(
            "{} could be a comment, or pdsh's way to read another file; give that file as a second \
             --hostfile, and put a space after the #",
            quoted(line)
        )));
    }
    let (text, mut list, mut previous) = (without_comments(text), HostList::default(), "");
    for (line, origin) in file.lines(&text) {
        if std::mem::replace(&mut previous, line) != line {
            read_line(line, &origin, &mut list)?;
        }
    }
    Ok(list)
}

fn read_line(line: &str, origin: &Origin, list: &mut HostList) -> Result<(), String> {
    let refuse = |fault: &str| origin.blame(format!("{} {fault}", quoted(line)));
    if line.ends_with(UNCLOSED) {
        return Err(origin.blame("a comment begins here and never ends; close it with */"));
    }
    let words = shlex::split(&tightened(line)).ok_or_else(|| refuse("has an open quote"))?;
    let (hosts, settings) =
        words.split_at(words.iter().position(|word| word.contains('=')).unwrap_or(words.len()));
    let Some(first) = hosts.first() else {
        return Err(refuse("does not begin with a host; write a line such as `cn01 slots=4`"));
    };
    let letters = |word: &str| word.replace(|c: char| c.is_ascii_digit(), "").to_lowercase();
    if hosts.iter().any(|host| letters(host) != letters(first)) {
        return Err(refuse(
            "could be several hosts, or one host and something about it; put commas between hosts, \
             or a # before the rest",
        ));
    }
    let (login, suffix) = read_settings(settings, origin).map_err(refuse)?;
    // A spreadsheet's empty row is nothing but commas.
    for item in hosts.iter().flat_map(|word| items(word).unwrap_or_default()) {
        if let Some(fault) = ambiguity(item) {
            return Err(origin.blame(format!("{} {fault}", quoted(item))));
        }
        let (roll, item) = match item.strip_prefix('^') {
            Some(item) => (&mut list.struck_out, item),
            None => (&mut list.listed, item),
        };
        let mut word = Word::parse(item, suffix, origin)?;
        word.login.merge(&login);
        roll.add(word)?;
    }
    Ok(())
}

/// Drops the blanks in `slots = 4`, `cn1, cn2` and `cn1 : 4`.
fn tightened(line: &str) -> String {
    let mut tight = String::new();
    for word in line.split_whitespace() {
        let joins = tight.ends_with(['=', ',', ':']) || word.starts_with(['=', ',', ':']);
        tight.extend([if joins { "" } else { " " }, word]);
    }
    tight
}

fn read_settings(words: &[String], origin: &Origin) -> Result<(Login, Suffix), &'static str> {
    let (mut login, mut suffix) = (Login::default(), Suffix::Unknown);
    for word in words {
        let (key, value) = word.split_once('=').ok_or(
            "has a word that is no KEY=VALUE after its settings; put each host on a line of its own",
        )?;
        match key.to_lowercase().as_str() {
            "user" | "username" | "user-name" | "user_name" => {
                login.set(Field::User, value, origin)
            }
            "port" => login.set(Field::Port, value, origin),
            "slots" | "cpu" | "count" | "max_slots" | "max-slots" if !is_number(value) => {
                return Err("has a count that is not a number; write one such as slots=4");
            }
            "slots" | "ifhn" | "binding" => {}
            _ => continue,
        }
        suffix = Suffix::Ranks;
    }
    Ok((login, suffix))
}

fn ambiguity(item: &str) -> Option<&'static str> {
    match item.as_bytes() {
        [b'^', ..] if item.contains('/') => Some(
            "would leave out a host in Open MPI, and read a file in pdsh; give the file as a second \
             --hostfile",
        ),
        [b'-', ..] => {
            Some("could be a host to take or to leave out; drop the -, or write ^ in its place")
        }
        _ if is_number(item) => {
            Some("could be a host or a count; write a count as in `cn01 slots=4`")
        }
        _ => None,
    }
}
