"""Score a model on a text."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from rwkvtrain import command, console
from rwkvtrain.config import Settings
from rwkvtrain.errors import RunError, UserError


def evaluate(settings: Settings) -> dict[str, Any]:
    order = ("test_file", "valid_file", "data_file")
    if not (flag := next((flag for flag in order if getattr(settings, flag)), None)):
        raise UserError("No data. Pass --data_file with a text file, or wikitext-2:test.")

    import torch

    from rwkvtrain import hardware, stopping, tuning
    from rwkvtrain.data import loading, rows
    from rwkvtrain.engine.meeting import World
    from rwkvtrain.models import opening
    from rwkvtrain.models.loss import Objective
    from rwkvtrain.scoring import perplexity, score_share

    settings, device, stored = opening.for_inference(settings)
    held_out = settings.valid_fraction if flag == "data_file" else None
    split = "train" if held_out else "valid" if flag == "valid_file" else "test"
    tokenizer = loading.choose_tokenizer(settings, opening.vocabulary_of(stored), flag, split)
    corpus = loading.load(settings, flag, tokenizer, split)
    part = rows.hold_out(corpus, held_out)[1] if held_out else rows.Part.whole(corpus)
    name, stride = " ".join(getattr(settings, flag)[:3]), settings.stride or settings.ctx_len
    if settings.carry_state and (stride != settings.ctx_len or corpus.facts.chat):
        raise UserError(
            "--carry_state reads plain text straight through, so it takes no --stride or chat data."
        )
    windows = rows.scoring_rows(part, settings.ctx_len, stride, name)
    console.say(f"Data: {name}, {loading.describe(part, windows)}")
    kernel = opening.start_kernels(settings, device, stored.spec.head_size)
    tuned = tuning.tuned(opening.kernels(settings, device, stored.spec.head_size).backend)
    with stopping.memory_explained(settings, training=False), torch.no_grad(), tuned:
        model = opening.open_stored(stored, settings, device, lambda: windows)
        objective = Objective(model.cast(device, hardware.DTYPES[settings.precision])).eval()
        state, batch_size = None, 1 if settings.carry_state else settings.batch_size

        def entropy(batch: rows.Row) -> torch.Tensor:
            nonlocal state
            inputs, targets = (torch.from_numpy(array).to(device) for array in batch)
            _, nats, after = objective.score(inputs, targets, state)
            state = after if settings.carry_state else None
            return nats

        with console.progress("Scoring", len(windows)) as advance:
            score = score_share(windows, entropy, batch_size, World(), advance=advance)
    if not math.isfinite(score.loss):
        raise RunError("The loss is not finite: the model overflows. Try --precision fp32.")
    size, words = loading.scored_text_size(part, tokenizer)
    return {
        "loss": score.loss,
        "ppl": perplexity(score.loss),
        "bits_per_byte": score.nats / math.log(2) / size if size else None,
        "word_ppl": perplexity(score.nats / words) if words else None,
        "tokens": score.tokens,
        "protocol": {
            "model_type": model.spec.model_type,
            "spike_embedding": model.spec.spike_embedding,
            "data": list(getattr(settings, flag)),
            "data_hash": corpus.facts.fingerprint,
            "valid_fraction": held_out,
            "bytes": size,
            "words": words,
            "tokenizer": tokenizer.kind,
            "tokenizer_hash": tokenizer.fingerprint,
            "ctx_len": settings.ctx_len,
            "stride": stride,
            "carry_state": settings.carry_state,
            "precision": settings.precision,
            "kernel": kernel,
        },
    }


def _describe(result: dict[str, Any]) -> str:
    labels = {
        "loss": "loss (nats per token)",
        "ppl": "perplexity per token",
        "bits_per_byte": "bits per byte",
        "word_ppl": "perplexity per word",
    }
    lines = [
        f"{text:23}{result[key]:.6g}" for key, text in labels.items() if result[key] is not None
    ]
    protocol = result["protocol"]
    how = ", ".join(f"{key} {protocol[key]}" for key in ("ctx_len", "stride", "precision"))
    return "\n".join([*lines, f"{'tokens scored':23}{result['tokens']:,} ({how})"])


def main(argv: Sequence[str] | None = None) -> int:
    return command.execute(
        lambda words: command.report("evaluate", words, evaluate, _describe), argv
    )


if __name__ == "__main__":
    sys.exit(main())
