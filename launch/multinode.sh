#!/usr/bin/env bash
# One node's part of a job. Run it on every node with the same flags; run it again to resume.
#
#   NODES=2 NODE_RANK=0 MASTER_ADDR=node0 launch/multinode.sh --data_file ... --deepspeed zero2
#
# MASTER_PORT defaults to 29500, and PROCESSES_PER_NODE to the number of visible GPUs.
# --proj_dir must be on a disk that all nodes share; the data and --cache_dir need not be.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
PATH=$here/../.venv/bin:$PATH

nodes=${NODES:?set NODES to the number of nodes}
rank=${NODE_RANK:-${SLURM_NODEID:?set NODE_RANK, from 0}}
per_node=${PROCESSES_PER_NODE:-$(python -c 'import torch; print(torch.cuda.device_count() or 1)')}
# The time that workers get to finish their step and save after SIGTERM.
export TORCH_ELASTIC_SHUTDOWN_TIMEOUT=${TORCH_ELASTIC_SHUTDOWN_TIMEOUT:-120}

parallel=(--num_processes $((nodes * per_node)))
if ((nodes * per_node > 1)); then parallel+=(--multi_gpu); fi

exec accelerate launch --config_file "$here/../configs/accelerate/single.yaml" "${parallel[@]}" \
  --num_machines "$nodes" --machine_rank "$rank" --same_network --rdzv_backend static \
  --main_process_ip "${MASTER_ADDR:?set MASTER_ADDR to node 0}" \
  --main_process_port "${MASTER_PORT:-29500}" -m rwkvtrain.finetune --resume "$@"
