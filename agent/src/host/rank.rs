//! Finds a process's rank from the environment variables that launchers set.

use fleetprof_core::batch::{Pid, Rank};
use fleetprof_stacks::LauncherInfo;

use super::proc::{Environment, lineage, live_stat};

/// Each launcher's variables for the rank and the size. Those that usually nest inside come first.
pub const LAUNCHERS: [(&str, Option<&str>); 5] = [
    ("RANK", Some("WORLD_SIZE")),
    ("OMPI_COMM_WORLD_RANK", Some("OMPI_COMM_WORLD_SIZE")),
    ("PMI_RANK", Some("PMI_SIZE")),
    ("PMIX_RANK", None),
    ("SLURM_PROCID", Some("SLURM_STEP_NUM_TASKS")),
];
const LOCAL_SIZES: [&str; 3] =
    ["LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"];
const TORCHRUN: usize = 0;
const SLURM: usize = 4;

/// Slurm numbers its batch, interactive and external steps from here. Their tasks are not ranks.
const FIRST_SPECIAL_STEP: u32 = 0xffff_fff0;

/// `mpirun` starts these daemons through `srun`, which numbers them by node. They are not ranks.
const DAEMONS: [&str; 3] = ["orted", "prted", "hydra_pmi_proxy"];

/// The rank that each of [`LAUNCHERS`] has set.
type Claims = [Option<Rank>; LAUNCHERS.len()];

fn claims_in(environment: &Environment) -> Claims {
    let mut claims = LAUNCHERS.map(|(rank, size)| {
        let size = size.and_then(|name| environment.number(name));
        environment.number(rank).map(|number| Rank { number, size })
    });
    // `RANK` without `LOCAL_RANK` need not come from torchrun.
    claims[TORCHRUN].take_if(|_| environment.number("LOCAL_RANK").is_none());
    claims[SLURM].take_if(|_| !is_task_of_step(environment));
    claims
}

/// Whether the process belongs to an ordinary Slurm step, one that `srun` created.
pub fn is_task_of_step(environment: &Environment) -> bool {
    environment.number("SLURM_STEP_ID").is_some_and(|id| id < FIRST_SPECIAL_STEP)
}

/// `None` if the environment cannot be read. The inner `None` is for a process without a rank.
pub fn rank_of(pid: Pid) -> Option<Option<Rank>> {
    launcher_of(pid).map(|launcher| launcher.rank)
}

/// How many ranks the process's launcher has started on this node.
pub fn local_size(pid: Pid) -> Option<usize> {
    let environment = Environment::read(pid)?;
    let stated = LOCAL_SIZES.iter().find_map(|name| environment.number(name));
    stated
        .map(|size| size as usize)
        .or_else(|| Some(environment.text("SLURM_GTIDS")?.split(',').count()))
}

pub fn launcher_of(pid: Pid) -> Option<LauncherInfo> {
    let environment = Environment::read(pid)?;
    let ancestors = lineage(pid).skip(1).map(|pid| (pid, Environment::read(pid)));
    let is_daemon = || live_stat(pid).is_some_and(|stat| DAEMONS.contains(&stat.comm.as_str()));
    Some(LauncherInfo {
        rank: innermost_rank(pid, &environment, ancestors).filter(|_| !is_daemon()),
        is_torchrun_worker: environment.text("TORCHELASTIC_RESTART_COUNT").is_some(),
    })
}

/// Variables are inherited, so if launchers disagree, the innermost is the one whose variable
/// changed nearest to the process among its ancestors.
fn innermost_rank(
    pid: Pid,
    environment: &Environment,
    ancestors: impl Iterator<Item = (Pid, Option<Environment>)>,
) -> Option<Rank> {
    let claims = claims_in(environment);
    let first = claims.into_iter().flatten().next()?;
    if claims.iter().flatten().all(|claim| claim.number == first.number) {
        return Some(Rank { size: claims.iter().flatten().find_map(|claim| claim.size), ..first });
    }
    let (mut launched, mut inherited) = (pid, Claims::default());
    for (ancestor, environment) in ancestors {
        match environment.as_ref().map(claims_in).unwrap_or_default() {
            same if same == claims => launched = ancestor,
            other => {
                inherited = other;
                break;
            }
        }
    }
    // slurmstepd passes on the variables of an `srun` that is not an ancestor.
    let is_slurm_task = environment.number("SLURM_TASK_PID") == Some(launched.0 as u32);
    let changed =
        claims.into_iter().zip(inherited).find_map(|(own, old)| own.filter(|_| own != old));
    claims[SLURM].filter(|_| is_slurm_task).or(changed).or(Some(first))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each generation adds to its ancestors' variables. The last has pid 1, its parent 2...
    fn rank(generations: &[&str]) -> Option<u32> {
        let environment_of = |count: usize| {
            let newest_first = Vec::from_iter(generations[..count].iter().rev().copied());
            Environment::with(&newest_first.join(" "))
        };
        let ancestors = (1..generations.len())
            .rev()
            .zip(2..)
            .map(|(n, pid)| (Pid(pid), Some(environment_of(n))));
        innermost_rank(Pid(1), &environment_of(generations.len()), ancestors)
            .map(|rank| rank.number)
    }

    #[test]
    fn each_launcher_is_read_and_what_only_looks_like_one_is_not() {
        for set in ["OMPI_COMM_WORLD_RANK=3", "PMI_RANK=3", "PMIX_RANK=3", "RANK=3 LOCAL_RANK=0"] {
            assert_eq!(rank(&[set]), Some(3), "{set}");
        }
        assert_eq!(rank(&["SLURM_PROCID=3 SLURM_STEP_ID=0"]), Some(3));
        let others = ["RANK=3", "PMI_RANK=-1", "MY_PMI_RANK=3", "SLURM_PROCID=0"];
        for set in others.into_iter().chain(["SLURM_PROCID=0 SLURM_STEP_ID=4294967290"]) {
            assert_eq!(rank(&[set]), None, "{set}");
        }
    }

    #[test]
    fn the_innermost_launcher_wins_however_they_nest() {
        let (slurm, ompi, hydra) =
            ("SLURM_PROCID=1 SLURM_STEP_ID=0", "OMPI_COMM_WORLD_RANK=2 PMIX_RANK=2", "PMI_RANK=3");
        assert_eq!(rank(&[slurm, ompi, "A=script"]), Some(2));
        assert_eq!(rank(&[ompi, hydra]), Some(3));
        assert_eq!(rank(&[hydra, ompi]), Some(2));
        assert_eq!(rank(&[slurm, "RANK=4 LOCAL_RANK=0"]), Some(4));
        assert_eq!(
            rank(&["A=slurmstepd", &format!("{ompi} {slurm} SLURM_TASK_PID=2"), "B=1"]),
            Some(1)
        );
    }
}
