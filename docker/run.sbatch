#!/usr/bin/env bash
# sbatch docker/run.sbatch level3 --data /shared/catalog.csv --out /shared/runs/first
# What follows the script's name goes to `pmtl-stage run`. sbatch's own options, before the name, win over these.
#SBATCH --job-name=pmtl-stage
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=8
#SBATCH --gres=gpu:8
#SBATCH --cpus-per-task=8
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
#SBATCH --signal=B:USR1@120

# SLURM requeues a pre-empted job by itself, but not one that runs out of time. USR1 warns of that.
trap 'scontrol requeue "$SLURM_JOB_ID"' USR1

# In the background, since a shell runs no trap while a command is in the foreground.
srun --kill-on-bad-exit=1 --cpus-per-task="$SLURM_CPUS_PER_TASK" pmtl-stage run "$@" &
step=$!
wait "$step"
status=$?
while kill -0 "$step" 2>/dev/null; do # the trap cut the wait short
    wait "$step"
    status=$?
done
exit "$status"
