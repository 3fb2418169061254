//! Configuration files. A key is named after its flag, and its value goes through the flag's parser.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::Read;
use std::path::{Path, PathBuf};

use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::names::Labels;
use crate::problem::Problem;

const LARGEST: u64 = 1 << 20;

/// The default has no settings, and stands for no file.
#[derive(Debug, Default)]
pub struct ConfigFile {
    path: PathBuf,
    keys: &'static [&'static str],
    settings: BTreeMap<String, Setting>,
}

#[derive(Debug)]
struct Setting {
    line: usize,
    value: Value,
}

#[derive(Debug)]
enum Value {
    /// Numbers and dates are here too, as they were typed, so that 1.10 does not become 1.1.
    Text(String),
    Switch(bool),
    List(Vec<Setting>),
    Table(Vec<Entry>),
}

#[derive(Debug)]
struct Entry {
    key: String,
    key_is_quoted: bool,
    setting: Setting,
}

impl ConfigFile {
    /// Refuses any key that is not among `keys`.
    pub fn read(path: Option<&Path>, keys: &'static [&'static str]) -> Result<Self, Problem> {
        let Some(path) = path else { return Ok(Self::default()) };
        let mut text = String::new();
        let read = std::fs::File::open(path)
            .and_then(|file| file.take(LARGEST + 1).read_to_string(&mut text));
        let cause = match read {
            Ok(length) if length as u64 <= LARGEST => return Self::parse(path, &text, keys),
            Ok(_) => "it is over 1 MiB".to_owned(),
            Err(error) => error.to_string(),
        };
        Err(Problem::usage(format!(
            "cannot read {}: {cause}; give --config a TOML file, saved as UTF-8",
            path.display()
        )))
    }

    fn parse(path: &Path, text: &str, keys: &'static [&'static str]) -> Result<Self, Problem> {
        let mut file = Self { path: path.to_owned(), keys, settings: BTreeMap::new() };
        let text = text.trim_start_matches('\u{feff}');
        let table = DeTable::parse(text).map_err(|error| {
            let line = line_at(text, error.span().map_or(0, |span| span.start));
            let fix = match text.lines().nth(line - 1).is_some_and(|it| it.contains('\u{a0}')) {
                true => "the line has a no-break space, so retype its spaces",
                false => "the file is TOML, with one key = \"value\" on each line",
            };
            file.refuse(line, format!("{}; {fix}", error.message()))
        })?;
        for Entry { key, setting, .. } in entries(table.get_ref(), text) {
            if !keys.contains(&key.as_str()) {
                let hint = hint(&key, &setting.value, keys);
                return Err(file.refuse(setting.line, format!("unknown key {key:?}; {hint}")));
            }
            file.settings.insert(key, setting);
        }
        Ok(file)
    }

    pub fn value<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Option<T>, Problem> {
        self.settings.get(key).map(|setting| self.parsed(key, setting, &parse)).transpose()
    }

    /// One value counts as a list of one.
    pub fn list<T>(
        &self,
        key: &str,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<Vec<T>, Problem> {
        let items = match self.settings.get(key) {
            Some(Setting { value: Value::List(items), .. }) => items.iter().collect(),
            single => Vec::from_iter(single),
        };
        items.into_iter().map(|item| self.parsed(key, item, &parse)).collect()
    }

    /// A relative one starts from the file's folder.
    pub fn path(&self, key: &str) -> Result<Option<PathBuf>, Problem> {
        self.value(key, |text| match text.chars().next() {
            None => Err("write a path, or leave the key out".into()),
            Some('~' | '$') => Err("no shell expands this; write the path in full".into()),
            Some(_) => Ok(self.path.parent().unwrap_or(Path::new("")).join(text)),
        })
    }

    pub fn switch(&self, key: &str) -> Result<Option<bool>, Problem> {
        let read = |setting: &Setting| match setting.value {
            Value::Switch(on) => Ok(on),
            _ => Err(self.refuse(setting.line, format!("{key} takes true or false, unquoted"))),
        };
        self.settings.get(key).map(read).transpose()
    }

    pub fn labels(&self, key: &str) -> Result<Labels, Problem> {
        let entries = match self.settings.get(key) {
            None => return Ok(Labels::new()),
            Some(Setting { value: Value::Table(entries), .. }) => entries,
            Some(Setting { line, .. }) => {
                let form = format!("{key} takes a table, such as {key} = {{ rack = \"12\" }}");
                return Err(self.refuse(*line, form));
            }
        };
        let label = |Entry { key: name, key_is_quoted, setting }: &Entry| {
            let fault = match &setting.value {
                // A line added to the end of a file falls into the table above it.
                _ if !key_is_quoted && self.keys.contains(&&*name.replace('_', "-")) => format!(
                    "{name} is inside {key}; move it above that table, or write \"{name}\" in \
                     quotes if it is a label"
                ),
                _ if name.is_empty() || name.contains('=') => {
                    format!("{name:?} cannot name a label; give a name, without '='")
                }
                Value::Text(text) => return Ok((name.clone(), text.clone())),
                Value::Switch(on) => return Ok((name.clone(), on.to_string())),
                _ => format!("the label {name} takes one value; quote a name that has dots"),
            };
            Err(self.refuse(setting.line, fault))
        };
        entries.iter().map(label).collect()
    }

    /// For a setting that has no default, and that neither its flag nor the file gave.
    pub fn missing(&self, key: &str, form: &str) -> Problem {
        let file = match self.keys {
            [] => "a --config file".to_owned(),
            _ => self.path.display().to_string(),
        };
        Problem::usage(format!("--{key} {form} is required; give it, or set {key} in {file}"))
    }

    fn parsed<T>(
        &self,
        key: &str,
        setting: &Setting,
        parse: impl Fn(&str) -> Result<T, String>,
    ) -> Result<T, Problem> {
        let parsed = match &setting.value {
            Value::Text(text) => parse(text).map_err(|cause| format!("{key} = {text:?}: {cause}")),
            _ => Err(format!("{key} takes one value, in quotes")),
        };
        parsed.map_err(|fault| self.refuse(setting.line, fault))
    }

    fn refuse(&self, line: usize, fault: impl Display) -> Problem {
        Problem::usage(format!("{}, line {line}: {fault}", self.path.display()))
    }
}

fn line_at(text: &str, offset: usize) -> usize {
    1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count()
}

/// In the order of the file.
fn entries(table: &DeTable, text: &str) -> Vec<Entry> {
    let mut entries = Vec::from_iter(table.iter().map(|(key, value)| Entry {
        key: key.get_ref().to_string(),
        key_is_quoted: text[key.span()].starts_with(['"', '\'']),
        setting: Setting { line: line_at(text, key.span().start), ..setting(value, text) },
    }));
    entries.sort_by_key(|entry| entry.setting.line);
    entries
}

fn setting(found: &Spanned<DeValue>, text: &str) -> Setting {
    let value = match found.get_ref() {
        DeValue::String(string) => Value::Text(string.to_string()),
        DeValue::Boolean(on) => Value::Switch(*on),
        DeValue::Array(items) => Value::List(items.iter().map(|it| setting(it, text)).collect()),
        DeValue::Table(table) => Value::Table(entries(table, text)),
        _ => Value::Text(text[found.span()].to_owned()),
    };
    Setting { line: line_at(text, found.span().start), value }
}

fn hint(unknown: &str, value: &Value, keys: &[&str]) -> String {
    let typed = unknown.trim_start_matches('-').to_lowercase();
    let likeness = keys.iter().map(|key| (strsim::jaro_winkler(&typed, key), key));
    let all = keys.join(", ");
    match (likeness.max_by(|a, b| a.0.total_cmp(&b.0)), value) {
        (Some((0.8.., key)), _) => format!("did you mean {key}?"),
        (_, Value::Table(_)) => format!("these keys go at the top, under no [heading]: {all}"),
        _ => format!("the keys are {all}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<ConfigFile, Problem> {
        ConfigFile::parse("etc/a.toml".as_ref(), text, &["state", "hosts", "labels"])
    }

    #[test]
    fn labels_stay_as_they_were_typed() {
        let file = parse("[labels]\nos = 22.10\nid = 0x1F\ngpu = true\n'state' = 'ü'").unwrap();
        let typed = [("os", "22.10"), ("id", "0x1F"), ("gpu", "true"), ("state", "ü")];
        let typed = Labels::from(typed.map(|(name, value)| (name.into(), value.into())));
        assert_eq!(file.labels("labels"), Ok(typed));
    }

    #[test]
    fn a_bad_item_is_blamed_on_its_own_line() {
        let file = parse("\u{feff}hosts = [\r\n  '1',\r\n  'x',\r\n]\r\n").unwrap();
        let refusal = file.list("hosts", |text| text.parse::<u8>().map_err(|_| "no".into()));
        assert_eq!(refusal.unwrap_err().message, "etc/a.toml, line 3: hosts = \"x\": no");
    }
}
