//! What a peer may make us hold. Each is above real use, and `docs/limits.md` states them.

pub const MESSAGE_BYTES: usize = 64 << 20;

/// For a hello, which a stranger may send.
pub const HELLO_BYTES: usize = 256 << 10;

/// For any answer of an agent's that has no batches.
pub const ANSWER_BYTES: usize = 4 << 20;

/// All of a batch's sections, and any one of them as rows in memory.
pub const UNPACKED_BYTES: usize = 128 << 20;

/// The largest copy of a stack holds 8,192 frames, and the kernel's go on top.
pub const STACK_FRAMES: usize = 16_384;

/// Of a thread, function, file or event, or a warning that quotes several.
pub const NAME_BYTES: usize = 32 << 10;

/// A node's labels and facts together.
pub const DESCRIPTION_BYTES: usize = 16 << 10;

/// A binary or debug file, and so the cache of them.
pub const BINARY_BYTES: u64 = 4 << 30;

pub const NODES: usize = 20_000;

/// That one agent holds at once.
pub const RECORDINGS: usize = 256;

/// Says that a peer has passed a limit or sent nonsense, so that asking again cannot help.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Breach(pub String);

/// A peer's sentence, as it may be stored and shown.
pub fn tamed(text: &str) -> String {
    let kept = text[..text.floor_char_boundary(NAME_BYTES)].chars();
    kept.map(|it| if it.is_control() { ' ' } else { it }).collect()
}
