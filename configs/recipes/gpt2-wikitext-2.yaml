# Fine-tune GPT-2 on WikiText-2, on one GPU
#
#   rwkvtrain finetune --config gpt2-wikitext-2
#
# Source: rate, schedule, batch and passes are the defaults of transformers' Trainer; the dropout
# is GPT-2's own.
# Run at full size: no. Before any tuning, we measure a test perplexity of 29.008.
load_model: openai-community/gpt2
data_file: wikitext-2
valid_file: wikitext-2
test_file: wikitext-2
ctx_len: 1024
batch_size: auto
global_batch: 8
passes: 3
lr_init: 5e-5
lr_final: 0
lr_schedule: linear
dropout: 0.1
proj_dir: runs/gpt2-wikitext-2
resume: true
