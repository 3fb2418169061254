//! `--keep-last` and `snapshot`, on an MPI job.

use crate::hosts::Cluster;
use crate::jobs::with_mpi;
use support::flight_recorder::{check_last_two_seconds, wait_for_turnover};
use support::programs::WAITING;

#[test]
fn a_jobs_snapshot_has_its_ranks_after_their_arrival_was_evicted() {
    let cluster = with_mpi(Cluster::new(0), "mpich");
    let mut record = cluster.shell(
        "mkdir spools; TMPDIR=$PWD/spools exec fleetprof record --job --keep-last 2s -o out -- \
         mpiexec.mpich -n 2 fleetprof exec ./waiter",
    );
    wait_for_turnover(&cluster.path("spools"));
    cluster.run("snapshot -o snapshot").exits(0);
    cluster.touch("done");
    record.finish().exits(0);
    for tables in ["snapshot", "out"].map(|result| cluster.tables(result)) {
        check_last_two_seconds(&tables);
        assert_eq!(tables.ranks_in(&WAITING), ["0 head", "1 head"]);
        assert_eq!([0, 1].map(|rank| tables.windows_of_rank(rank)), [[(0.0, 2000.0)]; 2]);
    }
    assert!(!cluster.has("out/.snapshots"));
}
