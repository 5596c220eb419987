"""The README.md of an exported folder. It is meant to be published, so it names no local folder."""

import re
from pathlib import Path

import yaml

from rwkvtrain import __version__
from rwkvtrain.base import console, files, hub, sharing
from rwkvtrain.base.provenance import SPLITS, Change, Provenance, Scores
from rwkvtrain.config.objectives import METRICS, NEXT_TOKEN, OBJECTIVES
from rwkvtrain.config.sections import NF4
from rwkvtrain.models.families import family_of
from rwkvtrain.models.io.contents import Export
from rwkvtrain.models.io.stacking import stages
from rwkvtrain.models.io.stored import StoredModel, address
from rwkvtrain.models.spec import RWKV7

NAME = "README.md"
_SOURCES = {"data_file": "Training", "valid_file": "Validation", "test_file": "Test"}
# All numbers and switches are shown. Any other setting may be a path, or name a person.
_PUBLIC_WORDS = {"model_type", "spike_embedding", "precision", "lr_schedule", "lora_targets"}
_PUBLIC_WORDS |= {"optimizer", "quant", "data_weights", "objective", "hold_out", "overlap", "final"}
_PUBLIC_WORDS |= {"reward_weights"}
_HOUSEKEEPING = {"format", "timeout", "epoch_save_frequency", "save_every", "save_interval"}
_HOUSEKEEPING |= {"time_limit", "keep_last", "log_every", "tensorboard", "t_max", "compile"}
_HOUSEKEEPING |= {"max_new_tokens"}
_SCORES = {
    "valid_loss": "Validation loss",
    "valid_ppl": "Validation perplexity",
    **{f"valid_{x.key}": f"Validation {x.title}" for x in METRICS.values() if x.is_headline},
    "test_loss": "Test loss",
    **{f"test_{x.key}": f"Test {x.title}" for x in METRICS.values() if x.is_headline},
    "test_ppl": "Test perplexity",
    "test_bits_per_byte": "Test bits per byte",
}
_MAX_SOURCES = 10


def write(stored: StoredModel, export: Export, folder: Path) -> None:
    from huggingface_hub import ModelCardData

    run, spec, is_apart = stored.provenance, export.model.spec, bool(export.model.adapter)
    base, base_hash = _base_of(stored, run)
    data = ModelCardData(
        library_name="peft" if is_apart else "transformers",
        pipeline_tag="text-generation",
        base_model=_repository(base),
        tags=["rwkvtrain", *family_of(spec).hub_tags, *(["lora"] * is_apart)],
    )
    kind = spec.model_type if family_of(spec).is_native else export.model.architecture
    title = f"{kind}, {spec.n_layer} × {spec.n_embd}"
    sections = [
        f"---\n{data.to_yaml()}\n---",
        f"# A LoRA for {title}" if is_apart else f"# {title}",
        _origin(stored, export, run, base, base_hash),
        _use(export),
    ]
    if run:
        sections += [_scores(run, is_stacked=len(stages(stored)) > 1), _data(run), _settings(run)]
    files.write_atomically(folder / NAME, "\n\n".join(filter(None, sections)) + "\n")


def _base_of(stored: StoredModel, run: Provenance | None) -> tuple[str | None, str | None]:
    """The name and hash of the whole model that it began from."""
    if stored.adapter:
        return stored.adapter.bases[-1]
    if run:
        return run.settings.get("load_model"), run.first_weights
    return address(stored.name), None


def _repository(name: str | None) -> str | None:
    place = hub.split_id(sharing.hub_id(name or "") or "")
    return hub.without_revision(place[0]) if place else None


def _origin(
    stored: StoredModel,
    export: Export,
    run: Provenance | None,
    base: str | None,
    base_hash: str | None,
) -> str:
    lines = []
    if base:
        hub_id = sharing.hub_id(base)
        name = _code(hub_id) if hub_id else _public(base)
        lines.append(f"Base: {name}" + (f", with hash {_code(base_hash)}" if base_hash else ""))
    elif run and run.settings:
        lines.append("Base: none; trained from scratch")
    if run and (teacher := run.settings.get("teacher_model")):
        name = _code(sharing.model_name(teacher))
        lines.append(f"Teacher: {name}, with hash {_code(run.data.get('teacher_model'))}")
    lines += _adapters(stored, export)
    if run and run.from_adapter:
        lines.append("It began as an adapter from earlier training, which this card does not cover")
    if run:
        trained = f"Trained for {console.count(run.step, 'step')}"
        if run.last_step not in (None, run.step):
            trained += f", the best by validation in a run of {run.last_step:,}"
        lines.append(trained)
        lines += [_change(x) for x in run.changes if not sharing.is_private(x.name)]
    size = sum(weight.numel() for weight in export.weights().values())
    lines.append(f"{size:,} parameters in {str(export.dtype).removeprefix('torch.')}")
    if export.tokenizer:
        lines.append(f"Tokenizer: {export.tokenizer.kind}, {export.tokenizer.vocab_size:,} tokens")
    lines.append(f"Written by rwkvtrain {__version__}")
    return "\n".join(f"- {line}" for line in lines)


def _change(change: Change) -> str:
    before = sharing.setting(change.name, change.before)
    after = sharing.setting(change.name, change.after)
    shared = Change(change.step, change.name, before, after)
    return f"Changed after step {change.step:,}: {_code(shared)}"


def _adapters(stored: StoredModel, export: Export) -> list[str]:
    lines, adapters = [], [adapter for adapter, _ in stages(stored)]
    for number, adapter in enumerate(adapters, 1):
        parts = [f"LoRA: rank {adapter.rank}, alpha {adapter.alpha:g}"] if adapter.rank else []
        parts += ["tuned state"] if adapter.tunes_state else []
        parts += [] if export.model.adapter else ["merged in"]
        stage = f"Stage {number} of {len(adapters)}, " if len(adapters) > 1 else ""
        lines.append(stage + ", ".join(parts))
    if len(adapters) > 1:
        if whole := export.model.adapter:
            lines.append(f"The stages are joined here, as one LoRA of rank {whole.rank}")
        lines.append("The steps, scores, data and settings on this card are the last stage's")
    return lines


def _use(export: Export) -> str:
    opener = (
        "peft's `PeftModel`" if export.model.adapter else "transformers' `AutoModelForCausalLM`"
    )
    text = f"It opens with rwkvtrain's `--load_model`, and with {opener}"
    spec = export.model.spec
    if spec.official:
        text += ", where the base's own code needs `trust_remote_code=True`"
    elif spec.family == RWKV7:
        text += " after `import fla.models.rwkv7` (flash-linear-attention)"
    return f"{text}."


def _scores(run: Provenance, is_stacked: bool) -> str:
    def figure(value: float | None) -> str:
        return "" if value is None else f"{value:,.4f}"

    windows = run.settings.get("eval_windows")

    def label(key: str, title: str) -> str:
        return f"{title}, on a sample" if windows and key.startswith("valid_") else title

    rewards = [
        f"| {label(key, title)} | {_reward(run.before, key)} | {_reward(run.after, key)} |"
        for key, title in _reward_titles(run).items()
    ]
    lines = [
        f"| {label(key, title)} | {figure(run.before.get(key))} | {figure(run.after[key])} |"
        for key, title in _SCORES.items()
        if run.after.get(key) is not None
    ]
    if not (rewards or lines):
        return ""
    table = "\n".join(["| | Before | After |", "|---|---|---|", *rewards, *lines])
    where = "" if any(map(run.may_overlap, SPLITS)) else " on held-out data"
    note = f"Measured{where} during the run, before any rounding for this export."
    if caveat := run.overlap_caveat:
        note += f" {caveat}"
    if windows and any(run.after.get(key) is not None for key in ("valid_loss", "valid_reward")):
        note += f" Validation took a sample of at most {console.count(windows, 'example')}."
    if run.from_adapter or is_stacked:
        note += " Before is the earlier adapter, not the bare base."
    is_adapted = run.settings.get("lora_rank") or run.settings.get("tune_state")
    if run.settings.get("quant") == NF4 and is_adapted:
        note += " The base was then in four bits."
    objective = OBJECTIVES.get(run.settings.get("objective", ""), OBJECTIVES[NEXT_TOKEN])
    unit = (
        f"{'in' if objective.has_perplexity else 'those of the objective,'} {objective.loss_unit}"
    )
    if lines:
        note += f" Losses are {unit}."
    if rewards:
        note += f" {_task(run)}"
    return f"## Scores\n\n{table}\n\n{note}"


def _reward_titles(run: Provenance) -> dict[str, str]:
    """By key. A lone part is left out, since it would only repeat the whole."""
    titles = {}
    for whole, title in {"valid_reward": "Validation reward", "test_reward": "Test reward"}.items():
        if run.after.get(whole) is None:
            continue
        titles[whole] = title
        parts = [key for key in run.after if key.startswith(f"{whole}/")]
        for key in parts if len(parts) > 1 else ():
            # Even inside a code span, a bar would end the table's cell.
            titles[key] = f"{title}: " + _code(key.partition("/")[2]).replace("|", "\\|")
    return titles


def _reward(scores: Scores, key: str) -> str:
    if (mean := scores.get(key)) is None:
        return ""
    error = None if "/" in key else scores.get(f"{key}_stderr")
    return f"{mean:,.4f}" if error is None else f"{mean:,.4f} ± {error:,.4f}"


def _task(run: Provenance) -> str:
    text = "A reward is the mean ± its standard error over greedy answers"
    if limit := run.settings.get("max_new_tokens"):
        text += f" of up to {console.count(limit, 'token')}"
    words = run.settings.get("reward") or []
    words = [*(words if isinstance(words, list) else [words]), run.settings.get("environment")]
    names = [_code(sharing.setting("reward", word)) for word in words if word]
    return f"{text}, scored by {', '.join(names)}." if names else f"{text}."


def _data(run: Provenance) -> str:
    lines = []
    for flag, title in _SOURCES.items():
        sources = run.settings.get(flag) or []
        sources = sources if isinstance(sources, list) else [sources]
        parts = [_public(str(source)) for source in sources[:_MAX_SOURCES]]
        if len(sources) > _MAX_SOURCES:
            parts.append(f"{len(sources) - _MAX_SOURCES:,} more")
        if flag == "valid_file" and not sources and run.settings.get("valid_fraction"):
            how = "split off" if run.may_overlap("valid") else "held out"
            parts.append(f"{how} from the training data")
        if fingerprint := run.data.get(flag):
            parts.append(f"fingerprint {_code(fingerprint)}")
        if parts:
            lines.append(f"- {title}: {', '.join(parts)}")
    return "\n".join(["## Data", "", *lines]) if lines else ""


def _settings(run: Provenance) -> str:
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
    name = sharing.source_name(source)
    return name if name == sharing.FOLDER else _code(name)


def _code(text: object) -> str:
    """A Markdown code span, in which nothing is markup."""
    line = console.printable(str(text)).replace("\n", "\\n").encode(errors="replace").decode()
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}" if "`" in line else f"`{line}`"
