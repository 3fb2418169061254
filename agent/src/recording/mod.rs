//! The life of recordings on this node, from arming to release. They outlive connections.
//!
//! The [`RecordingRegistry`] holds each [`NodeRecording`](node_recording::NodeRecording). [`arm`]
//! opens its events and starts its [pipeline](crate::pipeline) and its [`supervisor`] thread.

mod arm;
mod arm_dump;
mod launcher;
mod node_recording;
mod registry;
mod settings;
mod supervisor;

pub use registry::RecordingRegistry;
pub use settings::{AgentMode, AgentSettings};
