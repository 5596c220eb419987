"""From --teacher_model to a `Teacher`, with the checks that it can read what its student reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace

import torch

from rwkvtrain.base import console, hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.settings import Settings
from rwkvtrain.data import loading
from rwkvtrain.data.loading import ModelVocabulary
from rwkvtrain.data.tokenization import comparing, vocabulary
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.generation import model_loading
from rwkvtrain.models.families import family_of
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import opening, weights
from rwkvtrain.models.io.probe import UnknownVariantError
from rwkvtrain.models.io.stored import StoredModel
from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.objectives.teacher import Teacher
from rwkvtrain.ops import choice
from rwkvtrain.ops.backend import Backend
from rwkvtrain.ops.catalogue import DIVERGENCE

_SHARED_SETTINGS = ("quant", "tokenizer", "cache_dir", "kernel", "t_max", "precision", "compile")
_FULLEST_PADDING = 0.1  # of a table's rows


def as_loaded(settings: Settings) -> Settings:
    """Those under which the teacher would be --load_model. The student's sizes are not its own."""
    shared = {name: getattr(settings, name) for name in _SHARED_SETTINGS}
    return Settings(load_model=settings.teacher_model, **shared)


@contextmanager
def errors_renamed() -> Iterator[None]:
    try:
        yield
    except UnknownVariantError:
        raise UserError(
            "--teacher_model does not record whether it is RWKV-4 or SpikeGPT, and its losses do "
            "not tell. `rwkvtrain export` it with --model_type, and name that file."
        ) from None
    except UserError as error:
        message = str(error).replace("--load_model", "--teacher_model")
        is_named = "--teacher_model" in message
        raise UserError(message if is_named else f"--teacher_model: {message}") from None


def read(settings: Settings) -> StoredModel | None:
    if not settings.teacher_model:
        return None
    with errors_renamed():
        return opening.read_stored(as_loaded(settings).model)


def read_version(settings: Settings, recorded_hash: str | None) -> StoredModel | None:
    """The teacher that a run had. If its own run has gone on since, that keeps it aside."""
    with errors_renamed():
        return weights.read_version(settings.teacher_model or "", recorded_hash)


def lends_tokenizer(settings: Settings) -> bool:
    return bool(settings.teacher_model) and not (settings.load_model or settings.tokenizer)


def check_tokens(
    settings: Settings,
    tokenizer: Tokenizer,
    student: ModelVocabulary | None,
    teacher: ModelVocabulary,
) -> None:
    """`tokenizer` is the run's. `student` is None for a new model."""
    theirs = teacher.tokenizer or _implied_tokenizer(settings, tokenizer, student, teacher.size)
    if theirs:
        difference = comparing.first_difference(tokenizer, theirs)
    elif settings.add_tokens:  # a teacher that had learned them would record its tokenizer
        difference = "only the student has the added tokens"
    elif tokenizer.vocab_size > teacher.size:
        difference = f"{tokenizer.vocab_size:,} tokens against {teacher.size:,}"
    else:
        return
    if difference:
        cure = "Choose a teacher with the student's tokenizer"
        if settings.add_tokens:
            cure = "Drop --add_tokens, or first tune the teacher with the same ones"
        elif not student:
            cure = "Leave --tokenizer out, and the new student takes the teacher's"
        raise UserError(
            f"The student and {settings.teacher_model} have different tokenizers: {difference}. "
            f"{cure}."
        )
    if theirs and theirs.start_of_document not in ((), tokenizer.start_of_document):
        raise UserError(
            f"{settings.teacher_model} needs BOS before a text, and the student's tokenizer adds "
            f"none. Pass --tokenizer {console.quoted(settings.teacher_model or '')}."
        )


def _implied_tokenizer(
    settings: Settings, tokenizer: Tokenizer, student: ModelVocabulary | None, size: int
) -> Tokenizer | None:
    """Of a teacher that records none. None where the run's own has to be taken on trust."""
    name = vocabulary.BY_VOCAB_SIZE.get(size)
    sizes_alike = [size, *(x for x, own in vocabulary.BY_VOCAB_SIZE.items() if own == name)]
    if student and not student.tokenizer and student.size in sizes_alike:
        return None  # --tokenizer speaks for both
    if name == "neox" and tokenizer.vocab_size == vocabulary.NEOX_SIZE:
        return None  # that size is its mark, and there may be no network to fetch it
    if name:
        return vocabulary.load(name)
    is_learned_now = not student and (settings.tokenizer or "").lower() in vocabulary.LEARNED
    if is_learned_now or tokenizer.vocab_size < (1 - _FULLEST_PADDING) * size:
        raise UserError(
            f"{settings.teacher_model} has {size:,} tokens and does not record its tokenizer, and "
            f"the student's, with {tokenizer.vocab_size:,}, is not known to be the same. Pass the "
            "teacher's tokenizer.json or vocab.json as --tokenizer."
        )
    return None


def tokenizer_of(settings: Settings, teacher: ModelVocabulary) -> Tokenizer:
    """For a new student."""
    with errors_renamed():
        tokenizer = loading.choose_tokenizer(settings.data, teacher)
    return tokenizer.in_form(tokenizer.form.renewed())


def say_if_chats_differ(name: str, tokenizer: Tokenizer, teacher: ModelVocabulary) -> None:
    theirs = teacher.tokenizer
    if theirs and theirs.chat_template not in (None, tokenizer.chat_template):
        console.warn(
            f"{name} has another chat template, and reads these chats in the student's. For both "
            f"to use the teacher's, pass --tokenizer {console.quoted(name)}."
        )


def check_positions(spec: ModelSpec, longest: int) -> None:
    if 0 < spec.positions < longest:
        raise UserError(
            f"The teacher has {spec.positions:,} positions, and an example has {longest:,} tokens. "
            f"Pass --ctx_len {spec.positions}."
        )


def build(
    stored: StoredModel, settings: Settings, tokenizer: Tokenizer, device: torch.device
) -> Model:
    """Still on the host. Its kernels, and that of the divergence, have passed their self-check."""
    own, dtype = as_loaded(settings), hardware.DTYPES[settings.precision]
    backend = _checked_kernels(stored.spec, own.kernel, own.t_max, device, dtype)
    with errors_renamed():
        model = model_loading.open_stored(
            stored, own, device, lambda: opening.probe_texts(tokenizer), tokenizer=tokenizer
        )
    if own.fuses_layers:
        model.fuse(backend, device, dtype)
    console.say(f"Teacher: {opening.describe(model.requires_grad_(False))}")
    return model


def _checked_kernels(
    spec: ModelSpec, kernel: str, t_max: int, device: torch.device, dtype: torch.dtype
) -> Backend:
    in_use = family_of(spec).ops_in_use(spec)
    in_use = replace(in_use, names=(*in_use.names, DIVERGENCE.name))
    chosen = choice.choose(kernel, t_max, device, dtype, in_use)
    if chosen.fell_back:
        console.warn_once(f"The teacher's kernels: {chosen.summary}")
    return chosen.backend


def on_device(model: Model, settings: Settings, device: torch.device) -> Teacher:
    dtype = hardware.DTYPES[settings.precision]
    # Again, since --precision auto may have changed its mind once it saw the models.
    _checked_kernels(model.spec, model.kernel, model.t_max, device, dtype)
    try:
        return Teacher(model, device, dtype)
    except RuntimeError as error:
        if not hardware.is_out_of_memory(error):
            raise
        cure = "Choose a smaller one" if settings.quant else "Add --quant nf4"
        raise UserError(f"The teacher alone does not fit the memory. {cure}.") from None
