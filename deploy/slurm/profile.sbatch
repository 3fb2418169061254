#!/bin/sh
# Records every rank of a job, and ends its output with the report:
#     sbatch profile.sbatch ./app ARGUMENTS...
# fleetprof must be on the PATH of every node, as it is when installed in a shared home folder.
#SBATCH --nodes=2
#SBATCH --ntasks-per-node=2
#SBATCH --time=30
set -u
# A job that is requeued keeps its ID, and a result is never overwritten.
result=profile-$SLURM_JOB_ID${SLURM_RESTART_COUNT:+-$SLURM_RESTART_COUNT}

# At the time limit or on scancel, this leaves `record` the time to write its result.
trap : TERM

# Add --resume-after 30s to leave the start-up out, and --duration 1m to keep the result small.
fleetprof record --job -o "$result" -- srun fleetprof exec "$@"
status=$?

fleetprof report "$result"
exit $status
