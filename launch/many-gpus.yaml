# accelerate launch --config_file launch/many-gpus.yaml --num_processes 4 train.py ...
# For DeepSpeed, keep this file and give train.py `--backend deepspeed`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
num_machines: 1
num_processes: 2
mixed_precision: "no" # cafegan then chooses the precision itself.
use_cpu: false
