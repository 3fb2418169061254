//! What is shipped: the static binaries in their packages, units and image, and `cargo install`.
//! Run `tests/setup release`, and then as root `cargo test --test release`.

mod compose;
mod install;
mod packages;
mod publishing;
mod querying;
mod systemd;
