//! The blocks of data in the page, which `page/data.js` reads: a line of JSON, and then numbers.

use std::io::Write;

use anyhow::Result;
use flate2::Compression;
use flate2::write::ZlibEncoder;
use serde::Serialize;

use crate::render::printable;

/// A C++ name can run to many kilobytes.
pub const NAME_LENGTH: usize = 300;
pub const SENTENCE_LENGTH: usize = 1500;

#[derive(Default)]
pub struct Block(Vec<u8>);

impl Block {
    pub fn headed(head: &impl Serialize) -> Result<Self> {
        let mut bytes = serde_json::to_vec(head)?;
        bytes.push(b'\n');
        Ok(Self(bytes))
    }

    /// Seven bits in each byte, lowest first.
    pub fn push(&mut self, mut number: u64) {
        while number >= 128 {
            self.0.push(number as u8 | 128);
            number >>= 7;
        }
        self.0.push(number as u8);
    }

    pub fn followed_by(mut self, columns: impl IntoIterator<Item = Self>) -> Self {
        self.0.extend(columns.into_iter().flat_map(|column| column.0));
        self
    }

    /// Deflate is what every browser can undo by itself.
    pub fn deflated(&self) -> Result<Vec<u8>> {
        let mut encoder = ZlibEncoder::new(Vec::new(), Compression::new(4));
        encoder.write_all(&self.0)?;
        Ok(encoder.finish()?)
    }
}

/// Text from a recording, with its control characters escaped, and cut to so many bytes.
pub fn shortened(text: &str, most: usize) -> String {
    let text = printable(text);
    match text.len() > most {
        true => format!("{}…", &text[..text.floor_char_boundary(most)]),
        false => text.into_owned(),
    }
}

/// What the page has less of than the result does, as sentences for its reader.
#[derive(Default, Serialize)]
pub struct Coarsened(Vec<String>);

impl Coarsened {
    pub fn say(&mut self, sentence: String) {
        self.0.push(sentence);
    }

    pub fn keep_first<T>(&mut self, items: &mut Vec<T>, most: usize, what: &str) {
        if items.len() > most {
            let [kept, all] = [most, items.len()].map(|it| crate::render::grouped(it as u64));
            self.say(format!("It has only {kept} of the {all} {what}."));
            items.truncate(most);
        }
    }
}
