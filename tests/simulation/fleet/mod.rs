//! Simulated nodes and a simulated network, around the real state machine.

pub mod checks;
mod clock;
pub mod node;
pub mod world;
