"""What `evaluate --json` has printed, read back from a file."""

import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rwkvtrain.base import files, sharing
from rwkvtrain.base.errors import UserError
from rwkvtrain.base.provenance import SPLIT_TITLES
from rwkvtrain.config.objectives import NEXT_TOKEN
from rwkvtrain.tools.report import naming, results

_MAX_FILE = 64 << 20
_TITLES = {
    "ppl": "Perplexity/token",
    "word_ppl": "Perplexity/word",
    "bits_per_byte": "Bits/byte",
    "exact_match": "Exact match",
}
_TASK_KEYS = ("rewards", "environment", "reward_code", "max_new_tokens", "max_turns")
_SWITCHES = {"carry_state": "carried state", "isolate_documents": "each document by itself"}


@dataclass(frozen=True)
class Evaluation:
    name: str
    model_type: str
    data: str
    protocol: str  # how the figures were taken, and how much they cover
    figures: dict[str, float]  # by title
    firing_rates: list[tuple[float, float]]  # for each block, after its two mixers


def is_named(name: str) -> bool:
    return name.lower().endswith(".json") and not Path(name).expanduser().is_dir()


def read_all(names: Sequence[str]) -> list[Evaluation]:
    paths = list(dict.fromkeys(Path(name).expanduser().absolute() for name in names))
    shown = naming.told_apart([path.stem for path in paths], paths)
    return [_read(name, path) for name, path in zip(shown, paths, strict=True)]


def _read(name: str, path: Path) -> Evaluation:
    text = files.read_small_text(path, _MAX_FILE)
    try:
        return _parsed(name, json.loads(text))
    except (ValueError, KeyError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UserError(
            f"{path} is not what `rwkvtrain evaluate --json` prints. Redirect that command's "
            "output to the file, or name a run's folder."
        ) from None


def _parsed(name: str, result: dict[str, Any]) -> Evaluation:
    protocol = result["protocol"]
    layers = (result.get("firing_rates") or {}).get("layers", ())
    return Evaluation(
        name,
        str(protocol["model_type"]),
        " ".join(map(sharing.source_name, protocol.get("data", ()))),
        _describe(result),
        _figures(result),
        [(float(layer["att"]), float(layer["ffn"])) for layer in layers],
    )


def _figures(result: dict[str, Any]) -> dict[str, float]:
    objective = result["protocol"].get("objective", NEXT_TOKEN)
    ending = "" if objective == NEXT_TOKEN else f" ({objective})"
    titles = {"loss": f"Loss{ending}"} | _TITLES
    titles |= {key: title + ending for key, title in results.OWN_MEASURES.items()}
    found = _rewards(result) | {title: result.get(key) for key, title in titles.items()}
    found[_TITLES["word_ppl"]] = results.if_meaningful(result.get("word_ppl"))
    found["Firing rate"] = (result.get("firing_rates") or {}).get("mean")
    for task, figures in result.get("tasks", {}).items():
        for key, value in figures.items():
            metric, comma, _ = key.partition(",")
            if comma and not metric.endswith("_stderr"):
                found[f"{task} {key.removesuffix(',none')}"] = value
    numbers = {title: float(x) for title, x in found.items() if isinstance(x, int | float)}
    return {title: x for title, x in numbers.items() if math.isfinite(x)}


def _rewards(result: dict[str, Any]) -> dict[str, Any]:
    """By title, which names the task, so that no column holds the scores of two."""
    if "reward" not in result:
        return {}
    protocol = result["protocol"]
    names = [*(protocol.get("rewards") or ()), protocol.get("environment")]
    digest = files.digest(*map(protocol.get, _TASK_KEYS))
    task = f"({' '.join(dict.fromkeys(filter(None, names))) or 'task'} {digest[:6]})"
    found = {f"Reward {task}": result["reward"]}
    found[f"Reward's std. error {task}"] = result.get("reward_stderr")
    parts = {f"{key} {task}": x for key, x in result.items() if key.startswith("reward/")}
    return found | parts if len(parts) > 1 else found


def _describe(result: dict[str, Any]) -> str:
    protocol = result["protocol"]
    parts = [f"{result[key]:,} {key}" for key in ("tokens", "pairs", "answers") if key in result]
    if "rewarded" in result:
        unit = "episodes" if protocol.get("environment") else "answers"
        parts.append(f"{result['rewarded']:,} {unit} judged")
    if split := protocol.get("run_split"):
        parts.append(f"the run's {SPLIT_TITLES.get(split, split)} data")
    if protocol.get("trained_on"):
        parts.append("trained on")
    if fraction := protocol.get("valid_fraction"):
        parts.append(f"valid_fraction {fraction}")
    if "ctx_len" in protocol:
        parts.append(f"context {protocol['ctx_len']}" if protocol["ctx_len"] else "whole chats")
    if protocol.get("stride") != protocol.get("ctx_len"):
        parts.append(f"stride {protocol['stride']}")
    parts += [words for key, words in _SWITCHES.items() if protocol.get(key)]
    tasks = protocol.get("tasks", {})
    for task, counts in tasks.get("n-samples", {}).items():
        shots = tasks["n-shot"].get(task, 0)
        parts.append(f"{task} {shots}-shot on {counts['effective']:,} of {counts['original']:,}")
    return ", ".join(parts)
