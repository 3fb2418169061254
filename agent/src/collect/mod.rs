//! Collectors say what to measure. They know nothing of delays or pauses: the timeline does that
//! for all of them.

pub mod hotspots;
