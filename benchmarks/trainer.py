"""distilgpt2 under rwkvtrain and under transformers' Trainer, in turns, with the same settings.

python benchmarks/trainer.py wiki.valid.tokens
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path

from processes import measure

MODEL, CTX_LEN, BATCH, STEPS = "distilbert/distilgpt2", 1024, 2, 5


def ours(text: str, dropout: float) -> tuple[list[float], float]:
    """(tokens/s of each step but the first, peak MiB)."""
    flags = f"--load_model {MODEL} --ctx_len {CTX_LEN} --batch_size {BATCH} --max_steps {STEPS}"
    with tempfile.TemporaryDirectory() as home:
        more = "--data_file", text, "--dropout", dropout, "--proj_dir", home
        run = measure(sys.executable, "-m", "rwkvtrain.finetune", *flags.split(), *more)
        lines = Path(home, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["tokens_per_s"] for line in lines[1:]], run.peak_mib


def theirs(text: str, dropout: float) -> tuple[list[float], float]:
    run = measure(sys.executable, __file__, text, "--dropout", dropout, "--as_trainer")
    return json.loads(run.output.splitlines()[-1]), run.peak_mib


def run_trainer(text: str, dropout: float) -> None:
    import transformers as hf

    ends: list[float] = []

    class Clock(hf.TrainerCallback):
        def on_step_end(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

    rates = dict.fromkeys(("attn_pdrop", "embd_pdrop", "resid_pdrop"), dropout)
    model = hf.AutoModelForCausalLM.from_pretrained(MODEL, **rates)
    ids = hf.AutoTokenizer.from_pretrained(MODEL)(Path(text).read_text()[:200_000])["input_ids"]
    windows = (ids[n * CTX_LEN :][:CTX_LEN] for n in range(STEPS * BATCH))
    rows = [{"input_ids": window, "labels": window} for window in windows]
    with tempfile.TemporaryDirectory() as home:
        options = {"max_steps": STEPS, "save_strategy": "no", "report_to": "none"}
        arguments = hf.TrainingArguments(home, per_device_train_batch_size=BATCH, **options)
        hf.Trainer(model, arguments, train_dataset=rows, callbacks=[Clock()]).train()
    print(json.dumps([BATCH * CTX_LEN / (after - before) for before, after in pairwise(ends)]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--as_trainer", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_trainer:
        run_trainer(options.text, options.dropout)
        return
    rounds = [[rival(options.text, options.dropout) for rival in (ours, theirs)] for _ in range(2)]
    for name, results in zip(("rwkvtrain", "Trainer"), zip(*rounds, strict=True), strict=True):
        speed = statistics.median(rate for rates, _ in results for rate in rates)
        print(f"{name}: {speed:,.0f} tokens/s, {max(peak for _, peak in results):,.0f} MiB at peak")


if __name__ == "__main__":
    main()
