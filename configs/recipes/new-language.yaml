# Learn a tokenizer and an RWKV-7 from one large text file
#
#   rwkvtrain finetune --config new-language --data_file my.txt
#
# Source: ours, sized for a few hundred MB of text and one GPU, and not tuned. Rates and weight
# decay follow the enwik8 recipes. Add --doc_separator if a line parts your documents.
# Run at full size: no.
model_type: RWKV-7
n_layer: 8
n_embd: 512
tokenizer: bpe
vocab_size: 16384
valid_fraction: 0.005
ctx_len: 512
batch_size: auto
global_batch: 64
passes: 2
lr_init: 6e-4
lr_final: 1e-5
warmup_steps: 100
weight_decay: 0.1
eval_every: 500
proj_dir: runs/new-language
resume: true
