# Train a 4 x 128 model of any family on a CPU, in minutes
#
#   rwkvtrain finetune --config enwik8-small
#
# Source: ours. Add --model_type to compare the families at one token budget.
# Run at full size: yes, on the first 850 kB of enwik8, for RWKV-4, SpikeGPT, RWKV-7 and GPT.
n_layer: 4
n_embd: 128
data_file: enwik8
encoding: raw
tokenizer: bytes
valid_fraction: 0.05
eval_windows: 200
ctx_len: 256
batch_size: 8
max_tokens: 2400000
lr_init: 3e-3
warmup_steps: 50
proj_dir: runs/enwik8-small
resume: true
