#!/usr/bin/env bash
# The reference job: the recipe spikegpt-216m-wikitext-2, on four V100s under ZeRO-2 in fp16.
# Run it again to resume. Flags win over the recipe.
set -euo pipefail
here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
PATH=$here/../.venv/bin:$PATH

exec accelerate launch --config_file "$here/../configs/accelerate/zero2-v100.yaml" \
  --main_process_port 0 -m rwkvtrain.finetune --config spikegpt-216m-wikitext-2 "$@"
