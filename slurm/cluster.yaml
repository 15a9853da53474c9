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
  GLOO_SOCKET_IFNAME: ib0 # Needed where a node's own name resolves to 127.0.1.1, or not at all.
setup:
  - module load cuda
