//! What is peculiar to a job: its hosts join as its ranks reach them, and its launcher ends it.

use fleetprof_results::render::by_message;
use fleetprof_shared::plan::{Attach, Target};
use fleetprof_shared::problem::Problem;
use fleetprof_shared::time::FleetTime;

use super::Recording;
use super::member::Member;
use crate::raw_log::{Record, SelectedNode};

impl Recording {
    /// Returns its place. The other nodes need not hear of it.
    pub fn enlist(&mut self, node: SelectedNode) -> usize {
        self.append(Record::Joined(node.clone()));
        self.restore(Record::Joined(node));
        self.members.len() - 1
    }

    /// An agent leaves with its host's last rank, and a later step of the job starts another.
    /// Returns whether the node's earlier agent is done with.
    pub fn make_room_for_successor(&mut self, node: usize) -> bool {
        self.members[node].expect_successor()
    }

    pub fn launcher_exited(&mut self, status: u8) {
        self.commit(Record::LauncherExited(status));
    }

    pub(super) fn awaits_launcher(&self) -> bool {
        self.plan.target.is_job() && self.launcher_status.is_none()
    }

    /// Not before the result is in, because a launcher may take the agents with it.
    pub fn wants_launcher_ended(&self) -> bool {
        self.plan.kill && self.has_wrapped_up()
    }

    /// The first host that is ready starts the job, so that no rank waits for another.
    pub(super) fn has_first_host(&mut self, now: FleetTime) -> bool {
        if self.launcher_status.is_none() {
            return self.members.iter().any(Member::is_ready);
        }
        let refusals = self.members.iter().filter_map(|member| {
            Some((member.name.as_str(), member.outcome.refusal.as_ref()?.message.clone()))
        });
        let words = self.plan.target.words();
        let has_exec = words.iter().flat_map(|it| it.split_whitespace()).any(|it| it == "exec");
        let program = words.first().and_then(|it| it.rsplit('/').next());
        let only_queues = matches!(program, Some("sbatch" | "qsub" | "bsub"));
        let cause = match (by_message(refusals), self.launcher_status) {
            (lines, _) if !lines.is_empty() => lines.join("\n  "),
            (_, Some(0)) if only_queues => "the job was only queued, and will run unprofiled; put \
                 `fleetprof record --job` inside the batch script, or use --slurm-job once it runs"
                .into(),
            (_, Some(0)) if !has_exec => {
                "put `fleetprof exec` before the program, as in `mpirun -n 4 fleetprof exec ./app`"
                    .into()
            }
            (_, Some(0)) => {
                "check that each runs under `fleetprof exec`, and see any warning of theirs".into()
            }
            (_, status) => format!("the launcher exited with {}", status.unwrap_or_default()),
        };
        self.fail(now, Problem::failure(format!("no rank joined the recording: {cause}")));
        false
    }

    pub fn slurm_job(&self) -> Option<u32> {
        match self.plan.target {
            Target::Attach(Attach::SlurmJob(id)) => Some(id),
            _ => None,
        }
    }

    /// Its processes were found, and have left every node.
    pub fn slurm_job_has_left(&self) -> bool {
        let has_hosted = |it: &&Member| it.takes_part() && it.outcome.unmatched.is_none();
        let hosts = || self.members.iter().filter(has_hosted);
        hosts().any(|member| member.is_vacant)
            && hosts()
                .all(|member| member.is_vacant || member.outcome.all_stored || !member.is_online())
    }
}
