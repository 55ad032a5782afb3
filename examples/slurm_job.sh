#!/bin/bash
# A job that carries on after its time limit, a preemption or a leak. The config needs ResumeHook.
#     sbatch --nodes 2 --ntasks-per-node 8 --gres gpu:8 slurm_job.sh CONFIG --work-dir FOLDER
#SBATCH --requeue
#SBATCH --signal=USR1@120
#SBATCH --open-mode=append

srun --kill-on-bad-exit=1 python -u tools/train.py "$@" --launcher slurm
status=$?

# mmoom exits with 75 before a leak ends the run, and with 138 after SIGUSR1. Both have saved.
if [ $status = 75 ] || [ $status = 138 ]; then
    scontrol requeue "$SLURM_JOB_ID"
fi
exit $status
