#!/usr/bin/env bash
# The reference job: SpikeGPT-216M on WikiText-2, on four V100s under ZeRO-2 in fp16.
# Run it again to resume. Flags replace the ones below, except that data flags add to them:
# set DATA, VALID and TEST instead.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
PATH=$here/../.venv/bin:$PATH

exec accelerate launch --config_file "$here/../configs/accelerate/zero2-v100.yaml" \
  --main_process_port 0 -m rwkvtrain.finetune \
  --load_model ridger/SpikeGPT-OpenWebText-216M/SpikeGPT-216M.pth \
  --data_file "${DATA:-wikitext-2}" --valid_file "${VALID:-wikitext-2}" \
  --test_file "${TEST:-wikitext-2}" \
  --ctx_len 1024 --batch_size 12 --epoch_length_fixed 10000 \
  --lr_init 3e-6 --lr_schedule constant --proj_dir runs/spikegpt-wikitext --resume "$@"
