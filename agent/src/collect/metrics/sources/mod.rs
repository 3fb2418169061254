//! The sources of metrics, one in each module.

mod affinity;
pub mod cgroup;
mod connections;
pub mod cpu_time;
pub mod disk;
pub mod frequency;
pub mod gpu;
pub mod infiniband;
pub mod memory;
mod neighbours;
pub mod network;
pub mod numa;
mod own_cost;
pub mod pressure;
mod process;
pub mod settings;
mod speed;
mod traffic;

use super::source::Source;

pub fn all() -> Vec<Box<dyn Source>> {
    vec![
        Box::new(affinity::read),
        Box::new(cgroup::Cgroups::default()),
        Box::new(connections::Connections::default()),
        Box::new(cpu_time::read),
        Box::new(disk::read),
        Box::new(frequency::Frequency::default()),
        Box::new(gpu::Gpus::on_path()),
        Box::new(infiniband::read),
        Box::new(memory::read),
        Box::new(neighbours::Neighbours::default()),
        Box::new(network::read),
        Box::new(numa::read),
        Box::new(pressure::read),
        Box::new(process::read),
        Box::new(settings::Settings::default()),
        Box::new(speed::Speed::default()),
        Box::new(traffic::Traffic::default()),
        Box::new(own_cost::read),
    ]
}

/// The sources that show whether a job's ranks exchange data.
pub fn of_traffic() -> Vec<Box<dyn Source>> {
    vec![Box::new(infiniband::read), Box::new(traffic::Traffic::default())]
}
