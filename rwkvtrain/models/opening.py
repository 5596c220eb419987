"""From settings to a model that is ready to run."""

import os
from collections.abc import Callable

import torch

from rwkvtrain import console, flags, hardware
from rwkvtrain.config import Settings
from rwkvtrain.data import loading
from rwkvtrain.data.english import english_text
from rwkvtrain.data.rows import Rows, ScoringWindows
from rwkvtrain.data.tokenizers import Tokenizer
from rwkvtrain.errors import UserError
from rwkvtrain.models import probe, weights
from rwkvtrain.models.stack import LanguageModel
from rwkvtrain.models.weights import StoredModel
from rwkvtrain.ops import choice


def load_model(
    source: str | os.PathLike[str],
    model_type: str | None = None,
    *,
    spike_embedding: str | None = None,
    tokenizer: str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
    kernel: str = "auto",
    t_max: int = 1024,
) -> LanguageModel:
    """Open anything that --load_model takes, in fp32 and in eval mode.

    `model(tokens, state=None)` takes ids shaped (batch, time) and returns `(logits, state)`.
    If a file may be RWKV-4 or SpikeGPT, each reading is scored on built-in English text, for
    which `tokenizer` is needed unless the vocabulary's size gives it away.
    """
    named = {"model_type": model_type, "spike_embedding": spike_embedding, "tokenizer": tokenizer}
    named |= {"load_model": source, "kernel": kernel}
    settings = flags.parse("generate", keywords={**named, "t_max": t_max})
    stored = read_stored(settings)

    def english() -> Rows | None:
        allowed = [spec for spec in stored.spec.readings() if spec.agrees_with(settings)]
        if len(allowed) == 1 and not (
            tokenizer or stored.tokenizer or stored.spec.vocab_size == 256
        ):
            return None  # not worth a download, or an error, just to second-guess the caller
        return english_rows(loading.choose_tokenizer(settings, vocabulary_of(stored)))

    place = torch.empty(0, device=device).device
    return open_stored(stored, settings, place, english).to(place).eval()


def read_stored(settings: Settings) -> StoredModel:
    """Read --load_model, and refuse flags that contradict the file."""
    if not settings.load_model:
        raise UserError("No model is named. Pass --load_model with a .pth file or a run's folder.")
    stored = weights.read_model(settings.load_model)
    for name in ("n_layer", "n_embd", "vocab_size"):
        asked, found = getattr(settings, name), getattr(stored.spec, name)
        if name in settings.given and asked != found:
            raise UserError(
                f"--{name} is {asked}, but {stored.name} has {found}. "
                "Leave the flag out: sizes are read from the file."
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
    stored: StoredModel, settings: Settings, device: torch.device, rows: Callable[[], Rows | None]
) -> LanguageModel:
    """The model, still on the CPU, under the reading that `rows` bears out."""
    spec = probe.choose_reading(stored, settings, device, rows)
    model = LanguageModel.from_weights(spec, stored.weights)
    model.kernel, model.t_max = settings.kernel, settings.t_max
    return model


def describe(model: LanguageModel) -> str:
    spec, size = model.spec, sum(parameter.numel() for parameter in model.parameters())
    shape = f"{spec.n_layer} x {spec.n_embd}, vocabulary {spec.vocab_size:,}"
    return f"{spec.reading}, {shape}, {size:,} parameters"


def english_rows(tokenizer: Tokenizer) -> Rows:
    return ScoringWindows(tokenizer.encode(english_text()[:50_000]), probe.LENGTH, probe.LENGTH)


def kernels(settings: Settings, device: torch.device) -> choice.Choice:
    dtype = hardware.DTYPES[settings.precision]
    return choice.choose(settings.kernel, settings.t_max, device, dtype)


def start_kernels(settings: Settings, device: torch.device) -> str:
    """Build and check the kernels now, say which they are, and return the backend's name."""
    chosen = kernels(settings, device)
    (console.warn if chosen.fell_back else console.say)(f"Kernels: {chosen.summary}")
    return chosen.backend.name


def for_inference(settings: Settings) -> tuple[Settings, torch.device, StoredModel]:
    """The first steps of `evaluate` and `generate`."""
    device = hardware.choose_device(settings.device)
    wanted = "fp32" if settings.precision == "auto" else settings.precision
    precision = hardware.choose_precision(wanted, hardware.capability(device))
    stored = read_stored(settings)
    settings = settings.with_defaults(ctx_len=stored.ctx_len or settings.ctx_len)
    return settings.with_choices(precision=precision), device, stored
