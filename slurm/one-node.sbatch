#!/bin/bash
# Train on one node:  sbatch slurm/one-node.sbatch --data data/cub --run runs/birds
# Every argument is a flag of `cafegan train`.
#SBATCH --job-name=cafegan
#SBATCH --nodes=1
#SBATCH --time=24:00:00
# Allow 12G for each task.
#SBATCH --mem=12G
# One task for each GPU. For four GPUs, set 4 here and enable the two lines below it.
#SBATCH --ntasks-per-node=1
##SBATCH --gpus-per-node=4
##SBATCH --cpus-per-task=8
# Two minutes before the time limit, the job saves and requeues itself.
#SBATCH --signal=B:USR2@120
#SBATCH --requeue
#SBATCH --open-mode=append

# module load cuda
# source .venv/bin/activate

# `exec` lets the signal reach the supervisor, which calls srun itself.
exec cafegan supervise "$@"
