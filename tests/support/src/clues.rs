//! What a test has seen along the way, printed only if it fails.

use std::cell::RefCell;

/// The latest are the likeliest to matter.
const MOST: usize = 8;

thread_local! {
    static CLUES: RefCell<Vec<String>> = const { RefCell::new(Vec::new()) };
}

pub fn keep(source: &str, text: &str) {
    if !text.is_empty() {
        CLUES.with_borrow_mut(|clues| {
            clues.push(format!("--- {source}\n{text}"));
            clues.drain(..clues.len().saturating_sub(MOST));
        });
    }
}

pub fn print_if_failing() {
    if std::thread::panicking() {
        CLUES.take().iter().for_each(|clue| eprintln!("{clue}"));
    }
}
