# Four processes on one machine; change that with `accelerate launch --num_processes N`.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
num_machines: 1
num_processes: 4
deepspeed_config:
  # rwkvtrain finds a preset by name from any folder. A path to your own JSON works too.
  deepspeed_config_file: zero3
