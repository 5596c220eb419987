"""Score a model on a text, on one process or several."""

import sys
from collections.abc import Sequence
from typing import Any

from rwkvtrain.base.errors import UserError
from rwkvtrain.config import cli
from rwkvtrain.config.settings import Settings


def evaluate(settings: Settings) -> dict[str, Any]:
    order = ("test_file", "valid_file", "data_file")
    if not (flag := next((flag for flag in order if getattr(settings, flag)), None)):
        raise UserError("No data. Pass --data_file with a text file, or wikitext-2:test.")

    from rwkvtrain.inference import perplexity

    return perplexity.evaluate(settings, flag)


def _describe(result: dict[str, Any]) -> str:
    from rwkvtrain.inference import scoring

    protocol, rows = result["protocol"], scoring.labelled(result)
    how = ", ".join(f"{key} {protocol[key]}" for key in ("ctx_len", "stride", "precision"))
    if protocol["carry_state"]:
        how += ", carried state"
    if protocol["window_start"] == "bos":
        how += ", each window after BOS"
    rows["tokens scored"] = f"{result['tokens']:,} ({how})"
    rows["data hash, tokenizer"] = "{data_hash}, {tokenizer}".format(**protocol)
    if rates := result.get("firing_rates"):
        rows["firing rate"] = f"{rates['mean']:.2%}"
        for index, layer in enumerate(rates["layers"]):
            rows[f"  block {index}"] = "att {att:.2%}, ffn {ffn:.2%}".format(**layer)
    return "\n".join(f"{name:23}{value}" for name, value in rows.items())


def main(argv: Sequence[str] | None = None) -> int:
    return cli.execute(lambda words: cli.report("evaluate", words, evaluate, _describe), argv)


if __name__ == "__main__":
    sys.exit(main())
