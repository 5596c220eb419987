#!/usr/bin/env bash
# Sets up .venv, trains a small model for about a minute, and prints a sample.
# Further flags go to `rwkvtrain finetune`, as in: launch/quickstart.sh --model_type SpikeGPT
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
launch/setup.sh

mkdir -p runs
run=$(mktemp -d "runs/quickstart-$(date +%Y%m%d-%H%M)-XXX")
.venv/bin/python -m rwkvtrain.data.readers.english >"$run/python-reference.txt"

.venv/bin/rwkvtrain finetune --data_file "$run/python-reference.txt" --valid_fraction 0.03 \
  --n_layer 2 --n_embd 128 --ctx_len 128 --batch_size 8 --max_steps 1100 \
  --lr_init 4e-3 --warmup_steps 20 --eval_every 275 --proj_dir "$run" "$@"
[[ -d $run/final ]] || exit 0 # it was stopped early, and has said how to go on

printf '\nA sample:\n\n'
.venv/bin/rwkvtrain generate --load_model "$run" --prompt 'A function is ' \
  --temperature 0.7 --max_new_tokens 300
printf '\nNext, your own text:\n  .venv/bin/rwkvtrain finetune --data_file my.txt --proj_dir runs/mine\n'
