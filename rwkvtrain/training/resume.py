"""What a resumed run inherits from its checkpoint, what may change, and what may not."""

import dataclasses
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import flags, recipe_file
from rwkvtrain.config.commands import COMMANDS
from rwkvtrain.config.flag import OnResume
from rwkvtrain.config.recipe_file import Typed
from rwkvtrain.config.schedule import largest_divisor
from rwkvtrain.config.sections import DENSE, READING
from rwkvtrain.config.settings import AUTO_BATCH, FLAGS, Settings
from rwkvtrain.data import loading
from rwkvtrain.data.tokenization import added_tokens, vocabulary
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.models.io import weights
from rwkvtrain.models.io.weights import StoredModel
from rwkvtrain.training import checkpoint, metrics
from rwkvtrain.training.checkpoint import Checkpoint
from rwkvtrain.training.run_folder import RunFolder, run_of

_FIXED = [name for name, flag in FLAGS.items() if flag.on_resume is OnResume.FIXED]


def saved_settings(start: Checkpoint) -> Settings:
    return flags.parse("finetune", [f"--config={start.folder / checkpoint.CONFIG}"])


def over_saved(asked: Settings, parse: Callable[[Typed], Settings], start: Checkpoint) -> Settings:
    """The run's own settings wherever none is given.

    A command that names the data is a whole one, so it describes its machine afresh.
    """
    saved = recipe_file.read(start.folder / checkpoint.CONFIG)
    of_the_run = {name for name in saved if not FLAGS[name].per_launch}
    settings = parse({name: saved[name] for name in of_the_run} if asked.data_file else saved)
    if start.identity.reading != READING:
        console.say(
            "This run began under an earlier release, and goes on reading its data as it did then. "
            "Newer runs read differently: they add BOS, and use more fields of a chat."
        )
    inherited = (settings.given - asked.given) & of_the_run
    return dataclasses.replace(settings, inherited=inherited, reading=start.identity.reading)


@contextmanager
def inheritance_explained(settings: Settings) -> Iterator[None]:
    """A file that has moved may be one that the command does not mention."""
    try:
        yield
    except UserError as error:
        for flag in settings.inherited.intersection(loading.SPLITS):
            if any(f"matches {word}." in str(error) for word in getattr(settings, flag)):
                raise UserError(f"{error} It is the run's --{flag}: pass its new place.") from None
        raise


def inherit(settings: Settings, start: Checkpoint, stored: StoredModel) -> Settings:
    """Refuse another model or data order, and fill in what the flags leave open."""
    saved = saved_settings(start)
    for name in _FIXED:
        now, before = getattr(settings, name), getattr(saved, name)
        if name == "quant":
            now, before = now or DENSE, before or DENSE
        if name in settings.given and now != before:
            raise _changed(f"--{name} is {now}", start, before)
    if settings.vocab_size not in (None, stored.spec.vocab_size):
        raise _changed(f"--vocab_size is {settings.vocab_size}", start, stored.spec.vocab_size)
    wants_ffn_pre = (settings.model_type or "").endswith("ffnPre")
    if not stored.spec.agrees_with(settings.model) or (wants_ffn_pre and not stored.spec.ffn_pre):
        asked = f"{settings.model_type or 'RWKV'} {settings.spike_embedding or ''}".strip()
        raise _changed(f"--model_type is {asked}", start, stored.spec.reading)
    if settings.load_model and "load_model" not in settings.inherited:
        _check_first_weights(settings.load_model, start, saved)
    inherited = {name: getattr(saved, name) for name in (*_FIXED, "load_model")}
    return settings.with_choices(**inherited)


def base_of(settings: Settings, start: Checkpoint) -> str | None:
    """Where an adapter's base is now, if the flags tell."""
    names_the_base = "load_model" not in settings.inherited and not start.identity.from_adapter
    given = settings.load_model if names_the_base else None
    for name in filter(None, (given, settings.base_model)):
        if (path := Path(name).expanduser()).exists():
            return str(path.absolute())
    return settings.base_model


def _check_first_weights(name: str, start: Checkpoint, saved: Settings) -> None:
    try:
        same = weights.read_version(name, start.identity.first_weights) is not None
    except UserError:  # the file is no longer needed, so it may be gone
        same = saved.load_model is not None
    path = Path(name).expanduser().absolute()
    is_a_run = RunFolder(path.parent if path.name == "final" else path).steps()
    if not same and is_a_run and str(path) == saved.load_model:
        console.say(f"{name} has been trained further since. This run has its own weights by now.")
    elif not same:
        raise _changed(f"--load_model is {name}", start, saved.load_model or "a new model")


def tokenizer_of(settings: Settings, stored: StoredModel, start: Checkpoint) -> Tokenizer:
    """The checkpoint's own, after refusing a --tokenizer that is another."""
    own, name = stored.tokenizer, settings.tokenizer
    assert own
    saved = saved_settings(start)
    if settings.add_tokens and "add_tokens" not in settings.inherited:
        _check_added_tokens(settings.add_tokens, start)
    is_learned = vocabulary.LEARNED.get((name or "").lower()) == own.kind
    if name is None or is_learned or "tokenizer" in settings.inherited:
        return own
    try:
        named = vocabulary.load(name)
        if added := settings.add_tokens or saved.add_tokens:
            named = added_tokens.extend(named, added).tokenizer
        same = (named.fingerprint, named.chat_template) == (own.fingerprint, own.chat_template)
    except UserError:  # its file is no longer needed, so it may be gone
        same = Path(name).name == Path(saved.tokenizer or "").name
    if not same:
        raise _changed(f"--tokenizer is {name}", start, f"another, of the {own.kind} kind")
    return own


def _check_added_tokens(name: str, start: Checkpoint) -> None:
    before = start.identity.added_tokens
    if before and not Path(name).expanduser().exists():
        return  # the checkpoint has the tokens, so their file may be gone
    if added_tokens.fingerprint(added_tokens.read(name)) != before:
        raise _changed(f"--add_tokens {name} has new tokens", start, "another vocabulary")


def check_data(fingerprints: dict[str, str], settings: Settings, start: Checkpoint) -> None:
    before = start.identity.data
    if fingerprints["data_file"] != before["data_file"]:
        saved = saved_settings(start)
        held = f" less --valid_fraction {saved.valid_fraction}" if saved.valid_fraction else ""
        had = f"other tokens, from {' '.join(saved.data_file[:3])}{held}"
        raise _changed("The training data (--data_file) has changed", start, had)
    progress = start.progress
    other_windows = settings.eval_windows != saved_settings(start).eval_windows
    if other_windows or fingerprints.get("valid_file") != before.get("valid_file"):
        console.say("Changed on resume: the validation data, so the best score starts afresh")
        if progress.best_step:
            progress.earlier_best_steps.append(progress.best_step)
        progress.best_valid_loss = progress.best_step = None
        progress.valid_loss = progress.first_valid_loss = None
    elif start.format == 1:
        progress.first_valid_loss = metrics.first_valid_loss(
            RunFolder(run_of(start.folder)).metrics
        )


def keep_global_batch(settings: Settings, start: Checkpoint, processes: int) -> Settings:
    """Adjust accumulation to a new process count or batch size, unless the user changed it."""
    saved, identity = saved_settings(start), start.identity
    before = saved.batch_size * saved.grad_accum * identity.processes
    deliberate = "grad_accum" in settings.given and settings.grad_accum != identity.asked_grad_accum
    if settings.batch_size == AUTO_BATCH:
        kept = None if deliberate else math.ceil(before / processes) * processes
        if (wanted := settings.global_batch or kept) != before:
            console.warn(f"The global batch of {before} changes. The data order carries on.")
        return dataclasses.replace(settings, global_batch=wanted)
    deliberate = deliberate or bool(settings.global_batch)
    share, size = before // processes, settings.batch_size
    if not deliberate and before % processes == 0:
        is_new_size = "batch_size" in settings.given and size != identity.asked_batch_size
        if share % size and (processes != identity.processes or not is_new_size):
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
        if flag.on_resume is OnResume.REPORTED and before != now:
            shown = ["unset" if value is None else value for value in (before, now)]
            console.say(f"Changed on resume: --{name} {shown[0]} -> {shown[1]}")


def _changed(what: str, start: Checkpoint, had: object) -> UserError:
    return UserError(
        f"{what}, but {start.folder} was trained with {had}. To resume, go back to that. To train "
        f"on from its weights, use --load_model {console.quoted(start.folder)} and a new "
        "--proj_dir."
    )
