# One process. It keeps ~/.cache/huggingface/accelerate/default_config.yaml out of a launch.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
num_machines: 1
num_processes: 1
