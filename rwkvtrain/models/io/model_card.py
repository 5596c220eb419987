"""The README.md of an exported folder. It is meant to be published, so it names no local folder."""

import json
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rwkvtrain import __version__
from rwkvtrain.base import console, files, hub
from rwkvtrain.config.sections import NF4
from rwkvtrain.models.io import weights
from rwkvtrain.models.io.contents import Export
from rwkvtrain.models.io.stored import StoredModel, address
from rwkvtrain.models.spec import GPT, RWKV7

NAME = "README.md"
_SOURCES = {"data_file": "Training", "valid_file": "Validation", "test_file": "Test"}
# All numbers and switches are shown. Any other setting may be a path, or name a person.
_PUBLIC_WORDS = {"model_type", "spike_embedding", "precision", "lr_schedule", "lora_targets"}
_PUBLIC_WORDS |= {"optimizer", "quant", "data_weights"}
_HOUSEKEEPING = {"format", "timeout", "epoch_save_frequency", "save_every", "save_interval"}
_HOUSEKEEPING |= {"time_limit", "keep_last", "log_every", "tensorboard", "t_max", "compile"}
_SCORES = {
    "valid_loss": "Validation loss",
    "valid_ppl": "Validation perplexity",
    "test_loss": "Test loss",
    "test_ppl": "Test perplexity",
    "test_bits_per_byte": "Test bits per byte",
}
_MOST_SOURCES = 10

Record = dict[str, Any]


@dataclass(frozen=True)
class _Run:
    """What is left of the run that a model comes from. Any of it may have been deleted."""

    step: int
    settings: Record = field(default_factory=dict)
    identity: Record = field(default_factory=dict)
    metrics: list[Record] = field(default_factory=list)


def write(stored: StoredModel, export: Export, folder: Path) -> None:
    from huggingface_hub import ModelCardData

    run, spec, is_apart = _run_of(stored), export.model.spec, bool(export.model.adapter)
    base, base_hash = _base_of(stored, run)
    repository = _repository(base)
    data = ModelCardData(
        library_name="peft" if is_apart else "transformers",
        pipeline_tag="text-generation",
        base_model=repository,
        tags=["rwkvtrain", *(["rwkv"] * (spec.family != GPT)), *(["lora"] * is_apart)],
    )
    kind = type(export.model.network).__name__ if spec.family == GPT else spec.model_type
    title = f"{kind}, {spec.n_layer} × {spec.n_embd}"
    sections = [
        f"---\n{data.to_yaml()}\n---",
        f"# A LoRA for {title}" if is_apart else f"# {title}",
        _origin(stored, export, run, base, base_hash),
        _use(export),
    ]
    if run:
        sections += [_scores(run), _data(run), _settings(run)]
    files.write_atomically(folder / NAME, "\n\n".join(filter(None, sections)) + "\n")


def _run_of(stored: StoredModel) -> _Run | None:
    folder = stored.paths[0].parent.resolve()
    if stored.loose_adapter or not (folder / weights.RECORD).is_file():
        return None
    step = _read(folder / weights.RECORD).get("step", 0)
    if folder.parent.name == "checkpoints":
        run = folder.parent.parent
    elif re.fullmatch(r"(old\d*-)?final", folder.name):
        run = folder.parent
    else:  # copied out of its run
        run = folder
    # A resume may change settings and held-out data, so the records of this very step come first.
    same_step, newest = run / f"checkpoints/step-{step:08}", sorted(run.glob("checkpoints/step-*"))
    places = [folder, same_step, run, *newest[-1:]]

    def first(name: str) -> Record:
        return next(filter(None, (_read(place / name) for place in places)), {})

    log = run / "metrics.jsonl"
    lines = log.read_text("utf-8", errors="replace").splitlines() if log.is_file() else []
    metrics = [_as_record(line) for line in lines if '"valid_' in line or '"test_' in line]
    return _Run(step, first("config.yaml"), first("state.json").get("identity", {}), metrics)


def _read(path: Path) -> Record:
    try:
        record = yaml.safe_load(files.read_small_text(path, 64 << 20)) if path.is_file() else {}
    except (yaml.YAMLError, ValueError):
        record = None
    if not isinstance(record, dict):
        console.warn(f"{path} is damaged, so the model card goes without it.")
        return {}
    return record


def _as_record(line: str) -> Record:
    try:
        return dict(json.loads(line))
    except (ValueError, TypeError):  # torn by a kill
        return {}


def _base_of(stored: StoredModel, run: _Run | None) -> tuple[str | None, str | None]:
    """Its name and hash."""
    if stored.adapter:
        return stored.adapter.base, stored.adapter.base_hash
    if run:
        return run.settings.get("load_model"), run.identity.get("first_weights")
    return address(stored.name), None


def _repository(name: str | None) -> str | None:
    if cached := re.search(r"/models--([\w.-]+?)--([\w.-]+)/snapshots/", name or ""):
        return f"{cached[1]}/{cached[2]}"
    place = hub.split_id(name) if name else None
    return place[0] if place else None


def _origin(
    stored: StoredModel, export: Export, run: _Run | None, base: str | None, base_hash: str | None
) -> str:
    lines = []
    if base:
        name = _public(base) if Path(base).is_absolute() else _code(base)
        if Path(base).is_absolute() and (repository := _repository(base)):
            name = _code(repository)
        lines.append(f"Base: {name}" + (f", with hash {_code(base_hash)}" if base_hash else ""))
    elif run and run.settings:
        lines.append("Base: none; trained from scratch")
    if (adapter := stored.adapter) and adapter.rank:
        merged = "" if export.model.adapter else ", merged in"
        lines.append(f"LoRA: rank {adapter.rank}, alpha {adapter.alpha:g}{merged}")
    if run and run.identity.get("from_adapter"):
        lines.append("It began as an adapter from earlier training, which this card does not cover")
    if run:
        lines.append(f"Trained for {console.count(run.step, 'step')}")
    size = sum(weight.numel() for weight in export.weights().values())
    lines.append(f"{size:,} parameters in {str(export.dtype).removeprefix('torch.')}")
    if export.tokenizer:
        lines.append(f"Tokenizer: {export.tokenizer.kind}, {export.tokenizer.vocab_size:,} tokens")
    lines.append(f"Written by rwkvtrain {__version__}")
    return "\n".join(f"- {line}" for line in lines)


def _use(export: Export) -> str:
    opener = (
        "peft's `PeftModel`" if export.model.adapter else "transformers' `AutoModelForCausalLM`"
    )
    text = f"It opens with rwkvtrain's `--load_model`, and with {opener}"
    if export.model.spec.family == RWKV7:
        text += " after `import fla.models.rwkv7` (flash-linear-attention)"
    return f"{text}."


def _scores(run: _Run) -> str:
    def at(step: int, *names: str) -> str:
        values = [r.get(name) for r in run.metrics if r.get("step") == step for name in names]
        numbers = [value for value in values if isinstance(value, int | float)]
        return f"{numbers[-1]:,.4f}" if numbers else ""

    rows = [
        (title, at(0, key, f"{key}_before"), at(run.step, key)) for key, title in _SCORES.items()
    ]
    lines = [f"| {' | '.join(row)} |" for row in rows if row[2]]
    if not lines:
        return ""
    table = "\n".join(["| | Before | After |", "|---|---|---|", *lines])
    note = "Measured on held-out data during the run, before any rounding for this export."
    if run.identity.get("from_adapter"):
        note += " Before is the earlier adapter, not the bare base."
    if run.settings.get("quant") == NF4:
        note += " The base was then in four bits."
    return f"## Scores\n\n{table}\n\n{note} Losses are in nats per token."


def _data(run: _Run) -> str:
    lines = []
    for flag, title in _SOURCES.items():
        sources = run.settings.get(flag) or []
        sources = sources if isinstance(sources, list) else [sources]
        parts = [_public(str(source)) for source in sources[:_MOST_SOURCES]]
        if len(sources) > _MOST_SOURCES:
            parts.append(f"{len(sources) - _MOST_SOURCES:,} more")
        if flag == "valid_file" and not sources and run.settings.get("valid_fraction"):
            parts.append("held out from the training data")
        if fingerprint := run.identity.get("data", {}).get(flag):
            parts.append(f"fingerprint {_code(fingerprint)}")
        if parts:
            lines.append(f"- {title}: {', '.join(parts)}")
    return "\n".join(["## Data", "", *lines]) if lines else ""


def _settings(run: _Run) -> str:
    public = {
        name: value
        for name, value in run.settings.items()
        if name not in _HOUSEKEEPING and (name in _PUBLIC_WORDS or isinstance(value, int | float))
    }
    if not public:
        return ""
    # Indented, since no content can end such a block.
    lines = yaml.safe_dump(public, sort_keys=False).splitlines()
    return "\n".join(["## Settings", "", *(f"    {line}" for line in lines)])


def _public(source: str) -> str:
    """A file by its own name alone. A folder's name may be the user's, so it is left out."""
    path = Path(source)
    if not path.is_absolute():  # a named data set
        return _code(source)
    is_file = path.is_file() or (path.suffix and not path.is_dir())
    return _code(path.name) if is_file else "a local folder"


def _code(text: object) -> str:
    """A Markdown code span, in which nothing is markup."""
    line = console.printable(str(text)).replace("\n", "\\n").encode(errors="replace").decode()
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"
