//! Where something was written.

use std::fmt;
use std::sync::Arc;

/// An option, or a file and perhaps its line.
#[derive(Clone, Debug)]
pub struct Origin {
    source: Arc<str>,
    line: Option<usize>,
}

impl Origin {
    pub fn new(source: &str) -> Self {
        Self { source: source.into(), line: None }
    }

    pub fn at(&self, line: usize) -> Self {
        Self { source: self.source.clone(), line: Some(line) }
    }

    /// Trimmed, and without those that are blank.
    pub fn lines<'a>(&self, text: &'a str) -> impl Iterator<Item = (&'a str, Self)> {
        let numbered = text.lines().map(str::trim).zip(1..).filter(|(line, _)| !line.is_empty());
        numbered.map(|(line, number)| (line, self.at(number)))
    }

    pub fn is_in_a_file(&self) -> bool {
        self.line.is_some()
    }

    pub fn blame(&self, fault: impl fmt::Display) -> String {
        format!("{self}: {fault}")
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.source)?;
        self.line.map_or(Ok(()), |line| write!(formatter, ", line {line}"))
    }
}

/// For a message, since the wrong file may have a line of any length and content.
pub fn quoted(text: &str) -> String {
    match text.char_indices().nth(80) {
        Some((cut, _)) => format!("{:?}...", &text[..cut]),
        None => format!("{text:?}"),
    }
}
