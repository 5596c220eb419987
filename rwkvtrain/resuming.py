"""What a resumed run inherits from its checkpoint, what may change, and what may not."""

import dataclasses
from pathlib import Path

from rwkvtrain import checkpoint, console, flags
from rwkvtrain.checkpoint import Checkpoint
from rwkvtrain.config import AUTO_BATCH, COMMANDS, Settings
from rwkvtrain.data import vocabulary
from rwkvtrain.data.tokenizers import Tokenizer
from rwkvtrain.errors import UserError
from rwkvtrain.models import adapters, weights
from rwkvtrain.models.weights import StoredModel
from rwkvtrain.schedule import largest_divisor

_FIXED = ("n_layer", "n_embd", "head_size", "ctx_len", "seed", *adapters.SETTINGS)
_REPORTED_GROUPS = ("length", "optimizer")


def saved_settings(start: Checkpoint) -> Settings:
    return flags.parse("finetune", [f"--config={start.folder / checkpoint.CONFIG}"])


def inherit(settings: Settings, start: Checkpoint, stored: StoredModel) -> Settings:
    """Refuse another model or data order, and fill in what the flags leave open."""
    saved = saved_settings(start)
    for name in _FIXED:
        if name in settings.given and getattr(settings, name) != getattr(saved, name):
            raise _changed(f"--{name} is {getattr(settings, name)}", start, getattr(saved, name))
    if settings.vocab_size not in (None, stored.spec.vocab_size):
        raise _changed(f"--vocab_size is {settings.vocab_size}", start, stored.spec.vocab_size)
    wants_ffn_pre = (settings.model_type or "").endswith("ffnPre")
    if not stored.spec.agrees_with(settings) or wants_ffn_pre > stored.spec.ffn_pre:
        asked = f"{settings.model_type or 'RWKV'} {settings.spike_embedding or ''}".strip()
        raise _changed(f"--model_type is {asked}", start, stored.spec.reading)
    if settings.load_model:
        _check_first_weights(settings.load_model, start, saved)
    inherited = {name: getattr(saved, name) for name in (*_FIXED, "load_model")}
    return settings.with_choices(**inherited)


def base_of(settings: Settings) -> str | None:
    """Where an adapter's base is now, if the flags tell."""
    here = settings.load_model and Path(settings.load_model).expanduser().exists()
    return settings.load_model if here else settings.base_model


def _check_first_weights(name: str, start: Checkpoint, saved: Settings) -> None:
    try:
        same = weights.read_model(name).hash == start.identity.first_weights
    except UserError:  # the file is no longer needed, so it may be gone
        same = saved.load_model is not None
    if not same:
        raise _changed(f"--load_model is {name}", start, saved.load_model or "a new model")


def tokenizer_of(settings: Settings, stored: StoredModel, start: Checkpoint) -> Tokenizer:
    """The checkpoint's own, after refusing a --tokenizer that is another."""
    own, name = stored.tokenizer, settings.tokenizer
    assert own
    if name is None or vocabulary.LEARNED.get(name.lower()) == own.kind:
        return own
    try:
        same = vocabulary.load(name).fingerprint == own.fingerprint
    except UserError:  # its file is no longer needed, so it may be gone
        same = Path(name).name == Path(saved_settings(start).tokenizer or "").name
    if not same:
        raise _changed(f"--tokenizer is {name}", start, f"another, of the {own.kind} kind")
    return own


def check_data(fingerprints: dict[str, str], start: Checkpoint) -> None:
    before = start.identity.data
    if fingerprints["data_file"] != before["data_file"]:
        saved = saved_settings(start)
        held = f" less --valid_fraction {saved.valid_fraction}" if saved.valid_fraction else ""
        had = f"other tokens, from {' '.join(saved.data_file[:3])}{held}"
        raise _changed("The training data (--data_file) has changed", start, had)
    if fingerprints.get("valid_file") != before.get("valid_file"):
        console.say("Changed on resume: the validation data, so the best score starts afresh")
        start.progress.best_valid_loss = start.progress.best_step = None
        start.progress.valid_loss = None


def keep_global_batch(settings: Settings, start: Checkpoint, processes: int) -> Settings:
    """Adjust accumulation to a new process count or batch size, unless the user changed it."""
    saved, identity = saved_settings(start), start.identity
    before = saved.batch_size * saved.grad_accum * identity.processes
    deliberate = "grad_accum" in settings.given and settings.grad_accum != identity.asked_grad_accum
    if settings.batch_size == AUTO_BATCH:
        kept = None if deliberate else -(-before // processes) * processes
        if (wanted := settings.global_batch or kept) != before:
            console.warn(f"The global batch of {before} changes. The data order carries on.")
        return dataclasses.replace(settings, global_batch=wanted)
    deliberate = deliberate or bool(settings.global_batch)
    share, size = before // processes, settings.batch_size
    if not deliberate and before % processes == 0:
        if share % size and (processes != identity.processes or size == identity.asked_batch_size):
            size = largest_divisor(share, size)
        if share % size == 0:
            if (size, share // size) != (settings.batch_size, settings.grad_accum):
                console.say(
                    f"Keeping the global batch of {before} with --batch_size {size} and "
                    f"--grad_accum {share // size}"
                )
            return dataclasses.replace(settings, batch_size=size, grad_accum=share // size)
    if (now := size * settings.grad_accum * processes) != before:
        console.warn(f"The global batch changes from {before} to {now}. The data order carries on.")
    return settings


def report_changes(settings: Settings, start: Checkpoint) -> None:
    saved = saved_settings(start)
    for name, flag in COMMANDS["finetune"].flags.items():
        before, now = getattr(saved, name), getattr(settings, name)
        reported = flag.group in _REPORTED_GROUPS or name == "precision"
        if reported and name not in ("grad_accum", "global_batch") and before != now:
            shown = ["unset" if value is None else value for value in (before, now)]
            console.say(f"Changed on resume: --{name} {shown[0]} -> {shown[1]}")


def _changed(what: str, start: Checkpoint, had: object) -> UserError:
    return UserError(
        f"{what}, but {start.folder} was trained with {had}. To resume, go back to that. To train "
        f"on from its weights, use --load_model {start.folder} and a new --proj_dir."
    )
