//! Gives each distinct name a number, so that grouping allocates nothing for each sample.

use rustc_hash::FxHashMap;

use crate::Text;

#[derive(Default)]
pub struct Names {
    numbers: FxHashMap<Text, usize>,
    all: Vec<Text>,
}

impl Names {
    pub fn number(&mut self, name: &str) -> usize {
        self.numbers.get(name).copied().unwrap_or_else(|| {
            let name = Text::from(name);
            self.all.push(name.clone());
            *self.numbers.entry(name).or_insert(self.all.len() - 1)
        })
    }

    pub fn get(&self, number: usize) -> &Text {
        &self.all[number]
    }

    /// In the order of their numbers.
    pub fn all(&self) -> &[Text] {
        &self.all
    }
}
