model_type: RWKV-7
n_layer: 1
n_embd: 8
ctx-len: 16
micro_bsz: 2
max_steps: 3
data_file: [texts/a.txt]
