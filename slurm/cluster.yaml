# A lab writes this once. Use it with `--cluster FILE`, or set CAFEGAN_CLUSTER to its path.
# Each name is a flag of `cafegan submit`, and flags win over the file.
partition: gpu
account: my-lab
time: 1-00:00:00
mem: 128G
sbatch:
  mail-type: FAIL
  exclusive:
env:
  NCCL_SOCKET_IFNAME: ib0
  # CAFEGAN_CACHE: $SCRATCH/cafegan
  # HF_HOME: $SCRATCH/huggingface
setup:
  - module load cuda
# wrap: apptainer exec --nv /shared/images/cafegan.sif
