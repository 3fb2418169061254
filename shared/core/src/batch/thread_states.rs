//! What a thread's stacks do not show: whether it has moved, and what it waits for.

use serde::{Deserialize, Serialize};

use super::target::{Pid, Tid};
use crate::time::{NodeTime, Span};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ThreadState {
    pub pid: Pid,
    pub tid: Tid,
    pub parent: Option<Pid>,
    pub span: Span<NodeTime>,
    /// The letter in `/proc` at the span's end, or `X` if the thread has exited.
    pub state: char,
    /// How often the thread blocked anew within the span.
    pub wakeups: u64,
    /// The last system call in which it was seen blocked.
    pub call: Option<BlockingCall>,
    pub loop_kind: Option<LoopKind>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct BlockingCall {
    /// The name of the system call's family, as `docs/reference/tables.md` lists them.
    pub name: String,
    /// The path, or a name such as `pipe:[12]`.
    pub file: Option<String>,
    /// The thread that holds the mutex, or that is being joined.
    pub awaited: Option<Tid>,
    /// The longest that the call may still take.
    pub timeout_ns: Option<u64>,
}

/// What the instructions show of the loop that a thread stays in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LoopKind {
    Endless,
    /// It ends only if something else changes a variable.
    OnFlag,
    /// It writes its way through memory, as a copy or a reduction does.
    Sweep,
}

impl LoopKind {
    pub fn name(self) -> &'static str {
        ["endless", "flag", "sweep"][self as usize]
    }
}

impl ThreadState {
    pub(super) fn strings(&self) -> impl Iterator<Item = &String> {
        self.call.iter().flat_map(|call| call.file.iter().chain([&call.name]))
    }
}
