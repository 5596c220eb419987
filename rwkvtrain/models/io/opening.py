"""From settings to a model that is ready to run."""

import os
from collections.abc import Callable
from dataclasses import replace

import torch

from rwkvtrain.base import console, hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import flags
from rwkvtrain.config.settings import Settings
from rwkvtrain.data import loading
from rwkvtrain.data.readers.english import english_text
from rwkvtrain.data.rows import Rows, ScoringWindows
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.models import adapters
from rwkvtrain.models.huggingface import HuggingFaceModel
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import probe, weights
from rwkvtrain.models.io.weights import StoredModel
from rwkvtrain.models.spec import GPT, ModelSpec
from rwkvtrain.models.stack import LanguageModel
from rwkvtrain.ops import choice
from rwkvtrain.ops.backend import Backend


def load_model(
    source: str | os.PathLike[str],
    model_type: str | None = None,
    *,
    spike_embedding: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
    kernel: str = "auto",
    t_max: int = 1024,
    base_model: str | os.PathLike[str] | None = None,
) -> Model:
    """Open anything that --load_model takes, in fp32 and in eval mode, with any adapter merged.

    `model(tokens, state=None)` takes ids shaped (batch, time) and returns `(logits, state)`.
    If a file may be RWKV-4 or SpikeGPT, each reading is scored on built-in English text, for
    which `tokenizer` is needed unless the vocabulary's size gives it away.
    """
    named = {"model_type": model_type, "spike_embedding": spike_embedding, "tokenizer": tokenizer}
    named |= {"load_model": source, "kernel": kernel, "base_model": base_model}
    settings = flags.parse("generate", keywords={**named, "t_max": t_max})
    stored, place = read_stored(settings), torch.empty(0, device=device).device
    model = open_stored(stored, settings, place, builtin_probe(stored, settings))
    return model.cast(place, torch.float32).eval()


def builtin_probe(stored: StoredModel, settings: Settings) -> Callable[[], Rows | None]:
    def english() -> Rows | None:
        allowed = [spec for spec in stored.spec.readings() if spec.agrees_with(settings)]
        known = settings.tokenizer or stored.tokenizer or stored.spec.vocab_size == 256
        if len(allowed) == 1 and not known:
            return None  # not worth a download, or an error, just to second-guess the caller
        return english_rows(loading.choose_tokenizer(settings, vocabulary_of(stored)))

    return english


def read_stored(settings: Settings) -> StoredModel:
    """Read --load_model, and refuse flags that contradict the file."""
    if not settings.load_model:
        raise UserError("No model is named. Pass --load_model with a .pth file or a run's folder.")
    stored = weights.read_model(settings.load_model, settings.base_model)
    for name in ("n_layer", "n_embd", "vocab_size", "head_size"):
        asked, found = getattr(settings, name), getattr(stored.spec, name)
        if name in settings.given and found and asked != found:
            raise UserError(
                f"--{name} is {asked}, but {stored.name} has {found}. "
                "Leave the flag out: sizes are read from the file."
            )
    if not any(spec.agrees_with(settings) for spec in stored.spec.readings()):
        asked = " ".join(filter(None, (settings.model_type, settings.spike_embedding)))
        raise UserError(
            f"{stored.name} is {stored.spec.model_type}, and cannot be read as {asked}. "
            "Leave out --model_type and --spike_embedding."
        )
    if (settings.model_type or "").endswith("ffnPre") and not stored.spec.ffn_pre:
        raise UserError(
            f"--model_type is {settings.model_type}, but {stored.name} has no ffnPre block. "
            "Leave the flag out: the variant is read from the file."
        )
    return stored


def vocabulary_of(stored: StoredModel) -> loading.ModelVocabulary:
    return loading.ModelVocabulary(stored.spec.vocab_size, stored.tokenizer)


def open_stored(
    stored: StoredModel,
    settings: Settings,
    device: torch.device,
    rows: Callable[[], Rows | None],
    keep_adapter: bool = False,
) -> Model:
    """The model under the reading that `rows` bears out, still mapped from its files."""
    spec = stored.spec if stored.adapter else probe.choose_reading(stored, settings, device, rows)
    model = _assemble(stored, spec, keep_adapter)
    model.configure(settings)
    return model


def _assemble(stored: StoredModel, spec: ModelSpec, keep_adapter: bool = False) -> Model:
    if stored.adapter and stored.base:
        model = _assemble(stored.base, replace(spec, tuned_state=stored.base.spec.tuned_state))
        adapters.attach(model, stored.adapter)
        adapters.load(stored.name, model, stored.weights)
        if not keep_adapter:
            adapters.merge(model)
        return model
    if spec.family == GPT:
        return HuggingFaceModel.from_folder(spec, stored.paths[0].parent)
    return LanguageModel.from_weights(spec, stored.weights)


def new_model(spec: ModelSpec, settings: Settings) -> Model:
    if spec.family == GPT:
        return HuggingFaceModel.from_scratch(spec, settings)
    return LanguageModel.from_scratch(spec, settings.seed)


def check_window(spec: ModelSpec, settings: Settings) -> None:
    if 0 < spec.positions < settings.ctx_len:
        raise UserError(
            f"--ctx_len {settings.ctx_len} is beyond this model's {spec.positions:,} positions. "
            f"Use --ctx_len {spec.positions} or less."
        )
    for flag in ("segment_len", "carry_state"):
        if spec.family == GPT and getattr(settings, flag):
            raise UserError(
                f"--{flag} needs a recurrent state, which GPT-style models lack. Drop it."
            )


def describe(model: Model) -> str:
    spec, size = model.spec, sum(parameter.numel() for parameter in model.parameters())
    shape = f"{spec.n_layer} x {spec.n_embd}, vocabulary {spec.vocab_size:,}"
    name = type(model.network).__name__ if spec.family == GPT else spec.reading
    trained = sum(parameter.numel() for parameter in model.trained().values())
    share = f", of which {trained:,} are trained" if model.adapter else ""
    return f"{name}, {shape}, {size:,} parameters{share}"


def english_rows(tokenizer: Tokenizer) -> Rows:
    tokens = tokenizer.encode(english_text()[:50_000])
    return ScoringWindows(tokens, probe.LENGTH, probe.LENGTH, tokenizer.window_start)


def kernels(settings: Settings, device: torch.device, head_size: int = 0) -> choice.Choice:
    dtype = hardware.DTYPES[settings.precision]
    return choice.choose(settings.kernel, settings.t_max, device, dtype, head_size)


def start_kernels(settings: Settings, device: torch.device, head_size: int = 0) -> Backend:
    """Build and check the kernels now, and say which they are."""
    chosen = kernels(settings, device, head_size)
    (console.warn if chosen.fell_back else console.say)(f"Kernels: {chosen.summary}")
    return chosen.backend


def for_inference(settings: Settings) -> tuple[Settings, torch.device, StoredModel]:
    """The first steps of `evaluate` and `generate`."""
    device = hardware.choose_device(settings.device)
    wanted = "fp32" if settings.precision == "auto" else settings.precision
    precision = hardware.choose_precision(wanted, hardware.capability(device))
    stored = read_stored(settings)
    settings = settings.with_defaults(ctx_len=stored.ctx_len or settings.ctx_len)
    check_window(stored.spec, settings)
    return settings.with_choices(precision=precision), device, stored
