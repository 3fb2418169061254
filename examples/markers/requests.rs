//! Serves made-up requests, each as a task. Only the serving is profiled, and not the warm-up.

use std::hint::black_box;

use ittapi::{Domain, Task};

#[inline(always)]
fn churn(rounds: u64) -> u64 {
    (0..rounds).fold(1, |state: u64, round| black_box(state.rotate_left(5) ^ round))
}

#[inline(never)]
fn warm_up() -> u64 {
    churn(100_000_000)
}

#[inline(never)]
fn look_up() -> u64 {
    churn(100_000)
}

#[inline(never)]
fn rebuild_index() -> u64 {
    churn(5_000_000)
}

fn main() {
    let domain = Domain::new("store");
    black_box(warm_up());

    ittapi::resume();
    for request in 0..2000 {
        let is_write = request % 50 == 0;
        let _task = Task::begin(&domain, if is_write { "write" } else { "read" });
        black_box(if is_write { rebuild_index() } else { look_up() });
    }
    ittapi::pause();
}
