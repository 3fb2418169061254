//! What needs root: namespaces, mounts, cgroups, other users, Docker, MPI, Slurm and ssh.
//! Run `tests/setup cluster`, and then as root `cargo test --test cluster`.

mod accounting;
mod address_spaces;
mod archives;
mod attaching;
mod calls;
mod capabilities;
mod causes;
mod clocks;
mod collectors;
mod comparing;
mod doctor;
mod events;
mod flight_recorder;
mod full_disks;
mod generated_code;
mod hangs;
mod hosts;
mod jobs;
mod launching;
mod limits;
mod markers;
mod monitoring;
mod networks;
mod pid_namespaces;
mod pods;
mod privileges;
mod slurm;
mod ssh;
mod stacks;
mod torchrun;
mod waits;
