# accelerate launch --config_file launch/one-gpu.yaml train.py ...
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
mixed_precision: "no" # cafegan then chooses the precision itself.
use_cpu: false
