# Train RWKV-4 at 12 x 512 on enwik8, on one GPU
#
#   rwkvtrain finetune --config rwkv4-enwik8
#
# Source: size, context, batch, peak rate, weight decay and dropout are those of RWKV-4's
# published enwik8 run. Final rate, warm-up and length are ours.
# Run at full size: no. The published figure is 1.178 test bits per character; we have not
# reproduced that.
model_type: RWKV-4
n_layer: 12
n_embd: 512
data_file: enwik8
valid_file: enwik8
test_file: enwik8
tokenizer: bytes
ctx_len: 1024
batch_size: auto
global_batch: 16
passes: 10
lr_init: 6e-4
lr_final: 1e-5
warmup_steps: 100
weight_decay: 0.1
dropout: 0.1
proj_dir: runs/rwkv4-enwik8
resume: true
