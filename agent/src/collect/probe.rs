//! Reads a thread's present state and stack from `/proc`, without stopping the thread.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use fleetprof_core::batch::{PAGE_FAULT, Pid, STOPPED, Tid};
use fleetprof_core::clock::node_now;
use fleetprof_core::event_syntax::parse_number;
use fleetprof_stacks::StackSample;
use fleetprof_stacks::registers::Registers;

use crate::host::memory::{TaskFile, open_task_file};

/// Unlike the kernel's copies, this one costs the program nothing, so it can be large.
const STACK_BYTES: usize = 64 << 10;

/// Brief waits, as for a fast disk, can end during the copy, and would be missed more often than long ones.
const ATTEMPTS: usize = 4;

/// What `/proc` gives for the system call of a thread that is blocked outside any.
const NO_SYSTEM_CALL: &str = "-1 ";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ThreadState {
    Running,
    Ready,
    Blocked,
}

/// The totals since a thread began.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SchedulerCounts {
    pub running_ns: u64,
    /// The kernel adds each wait in the run queue only when it ends.
    pub queued_ns: u64,
    /// How often the thread was put on a CPU.
    pub turns: u64,
    /// How often it blocked.
    pub blocks: u64,
}

/// Where a thread is blocked.
pub struct ProbedStack {
    /// It is empty if the agent may not trace the process.
    pub user: StackSample,
    /// Kernel functions, each with an offset. Only root gets more than the innermost.
    pub kernel: Vec<(String, u64)>,
    /// The kernel refused the user stack, and logs each such attempt.
    pub is_refused: bool,
}

pub fn read_task_file(pid: Pid, tid: Tid, file: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{}/task/{}/{file}", pid.0, tid.0)).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}

/// The letter of a thread's state, and the CPU on which it last ran.
pub fn state_and_cpu(pid: Pid, tid: Tid) -> Option<(char, u16)> {
    let stat = read_task_file(pid, tid, "stat")?;
    let mut fields = stat.rsplit_once(") ")?.1.split(' ');
    Some((fields.next()?.chars().next()?, fields.nth(35)?.parse().ok()?))
}

/// Leaves `blocks` at zero.
pub fn read_schedstat(pid: Pid, tid: Tid) -> Option<SchedulerCounts> {
    let text = read_task_file(pid, tid, "schedstat")?;
    let mut numbers = text.split_whitespace().map(|word| word.parse().ok());
    let [running_ns, queued_ns, turns] = [(); 3].map(|()| numbers.next().flatten());
    Some(SchedulerCounts {
        running_ns: running_ns?,
        queued_ns: queued_ns?,
        turns: turns?,
        blocks: 0,
    })
}

pub fn read_blocks(pid: Pid, tid: Tid) -> Option<u64> {
    let status = read_task_file(pid, tid, "status")?;
    let mut lines = status.lines().rev();
    lines.find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"))?.trim().parse().ok()
}

/// `/proc` reports runnable threads as running; the next switch-in record corrects this.
pub fn thread_state(pid: Pid, tid: Tid) -> Option<ThreadState> {
    match state_and_cpu(pid, tid)?.0 {
        'R' => Some(ThreadState::Running),
        'Z' | 'X' => None,
        _ => Some(ThreadState::Blocked),
    }
}

/// `None` if the thread is no longer blocked, or nothing of it can be read.
pub fn blocked_stack(pid: Pid, tid: Tid, state: char, may_trace: bool) -> Option<ProbedStack> {
    let open = |file| open_task_file(pid, tid, file);
    let files = may_trace.then(|| Some((open(TaskFile::Syscall)?, open(TaskFile::Memory)?)));
    let (call, user) = match files.flatten().filter(|(file, _)| read_call(file).is_some()) {
        Some((file, memory)) => {
            let (call, user) = (0..ATTEMPTS).find_map(|_| call_and_stack(&file, &memory))?;
            (Some(call), user)
        }
        None => (None, StackSample::default()),
    };
    let mut kernel = kernel_frames(pid, tid);
    let is_in_fault =
        state == 'D' && call.as_ref().is_some_and(|call| call.starts_with(NO_SYSTEM_CALL));
    let stated = [(matches!(state, 'T' | 't'), STOPPED), (is_in_fault, PAGE_FAULT)];
    let stated = stated.into_iter().filter(|(applies, _)| *applies);
    kernel.splice(..0, stated.map(|(_, name)| (name.to_owned(), 0)));
    (call.is_some() || !kernel.is_empty()).then(|| ProbedStack {
        user,
        kernel,
        is_refused: call.is_none(),
    })
}

fn read_call(file: &File) -> Option<String> {
    let mut line = [0; 256];
    let length = file.read_at(&mut line, 0).ok()?;
    Some(String::from_utf8_lossy(&line[..length]).into_owned())
}

/// A thread that has left its call meanwhile may have overwritten its stack.
fn call_and_stack(file: &File, memory: &File) -> Option<(String, StackSample)> {
    let call = read_call(file)?;
    let stack = user_stack(memory, &call)?;
    (read_call(file)? == call).then_some((call, stack))
}

/// `call` ends with the stack pointer and the instruction pointer, or is the word `running`.
fn user_stack(memory: &File, call: &str) -> Option<StackSample> {
    let mut words = call.split_whitespace().rev().map(parse_number);
    let (instruction, stack_pointer) = (words.next()??, words.next()??);
    let mut registers = Registers::default();
    registers.set(Registers::INSTRUCTION, instruction);
    registers.set(Registers::STACK, stack_pointer);

    let mut stack = vec![0; STACK_BYTES];
    let length = memory.read_at(&mut stack, stack_pointer).ok()?;
    stack.truncate(length);
    Some(StackSample {
        time: node_now(),
        user_chain: vec![instruction],
        registers: Some(registers),
        is_stack_truncated: length == STACK_BYTES,
        is_probed: true,
        stack,
        ..StackSample::default()
    })
}

fn kernel_frames(pid: Pid, tid: Tid) -> Vec<(String, u64)> {
    let frame = |line: &str| {
        let (name, position) = line.split_whitespace().nth(1)?.split_once('+')?;
        Some((name.to_owned(), parse_number(position.split('/').next()?)?.saturating_sub(1)))
    };
    match read_task_file(pid, tid, "stack") {
        Some(lines) => lines.lines().filter_map(frame).collect(),
        None => {
            let innermost = read_task_file(pid, tid, "wchan").filter(|name| name != "0");
            Vec::from_iter(innermost.map(|name| (name, 0)))
        }
    }
}
