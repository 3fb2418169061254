//! The real binaries, with real perf events and real QUIC, on programs whose answer is known.

mod bad_input;
mod clocks;
mod control;
mod faults;
mod install;
mod launching;
mod profiles;
mod standing;
mod support;
mod terminal;
mod timeline;
