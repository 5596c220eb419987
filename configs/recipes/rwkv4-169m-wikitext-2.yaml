# Fine-tune RWKV-4 169M on WikiText-2, on one GPU
#
#   rwkvtrain finetune --config rwkv4-169m-wikitext-2
#
# Source: ours: a short decay from our default rate for fine-tuning. They are not tuned.
# Run at full size: no.
load_model: RWKV/rwkv-4-169m-pile
data_file: wikitext-2
valid_file: wikitext-2
test_file: wikitext-2
ctx_len: 1024
batch_size: auto
global_batch: 8
passes: 3
lr_init: 3e-5
warmup_steps: 20
proj_dir: runs/rwkv4-169m-wikitext-2
resume: true
