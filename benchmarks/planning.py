"""What `rwkvtrain plan` says of five small runs, beside what they then take.

python benchmarks/planning.py wiki.valid.tokens
"""

import argparse
import json
import sys
import tempfile

from processes import measure

# By name: processes, and flags.
RUNS = {
    "RWKV-4 4 × 256, ctx 1024, batch 2": (
        1,
        "--n_layer 4 --n_embd 256 --batch_size 2 --max_steps 150",
    ),
    "SpikeGPT 6 × 512, ctx 512, batch 4, `--grad_cp`, validation": (
        1,
        "--model_type SpikeGPT --ctx_len 512 --grad_cp --max_steps 24 --valid_fraction 0.01",
    ),
    "RWKV-7 2 × 128, ctx 256, batch 4 × 4, five validations and saves": (
        1,
        "--model_type RWKV-7 --n_layer 2 --n_embd 128 --ctx_len 256 --grad_accum 4 "
        "--max_steps 200 --valid_fraction 0.05 --eval_every 50",
    ),
    "distilgpt2 with LoRA, ctx 256, batch 2": (
        1,
        "--load_model distilbert/distilgpt2 --lora_rank 8 --ctx_len 256 --batch_size 2 "
        "--max_steps 30",
    ),
    "RWKV-6 4 × 256, ctx 512, batch 2, ZeRO-2 on two processes": (
        2,
        "--model_type RWKV-6 --n_layer 4 --n_embd 256 --ctx_len 512 --batch_size 2 "
        "--deepspeed zero2 --max_steps 80",
    ),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    text = parser.parse_args().text
    print("| Run | Planned s | Real s | Error | Planned MiB | Real MiB | Error |")
    for name, (processes, flags) in RUNS.items():
        start = [sys.executable, "-m"]
        if processes > 1:
            start += (
                f"accelerate.commands.launch --multi_gpu --num_processes {processes} -m".split()
            )
        with tempfile.TemporaryDirectory() as home:
            words = [*flags.split(), "--data_file", text, "--proj_dir", home]
            plan = json.loads(measure(*start, "rwkvtrain.plan", *words, "--json").output)
            run = measure(*start, "rwkvtrain.finetune", *words)
        pairs = (plan["seconds"], run.seconds), (plan["memory_bytes"] / 2**20, run.peak_mib)
        cells = [f"{said:,.0f} | {real:,.0f} | {said / real - 1:+.0%}" for said, real in pairs]
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
