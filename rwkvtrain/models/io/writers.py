"""Write a model in the formats that other programs read."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import save_file

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError
from rwkvtrain.data.tokenization import vocabulary
from rwkvtrain.data.tokenization.huggingface import HuggingFaceTokenizer
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.models import adapters, hf_config
from rwkvtrain.models.families import family_of
from rwkvtrain.models.huggingface import HuggingFaceModel
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import keys
from rwkvtrain.models.spec import GPT, ModelSpec


@dataclass(frozen=True)
class Export:
    """All that a writer may need. With its adapter still attached, only that is written."""

    model: Model
    dtype: torch.dtype
    tokenizer: Tokenizer | None
    ctx_len: int


@dataclass(frozen=True)
class Writer:
    check: Callable[[ModelSpec], None]  # refuses a model that the format cannot hold
    write: Callable[[Export, Path], None]
    is_folder: bool = False


def writer_for(target: Path) -> Writer:
    return WRITERS.get(target.suffix.lower(), FOLDER)


def _check_pth(spec: ModelSpec) -> None:
    if spec.family == GPT:
        raise UserError("A .pth holds RWKV models only. For this one, name a folder as --output.")


def _write_pth(export: Export, path: Path) -> None:
    model = export.model
    weights = _converted(model, export.dtype)
    if not model.adapter:  # upstream's trainer expects these
        unused = family_of(model.spec).unused_weights(model.spec)
        weights |= {key: torch.zeros(shape, dtype=export.dtype) for key, shape in unused.items()}
    with path.open("wb") as file:
        torch.save(weights, file)


def _check_folder(spec: ModelSpec) -> None:
    reason = family_of(spec).not_in_transformers
    if spec.ffn_pre:
        reason = reason or "is plain RWKV-4"
    if reason:
        raise UserError(
            f"{spec.model_type} cannot be a Hugging Face folder: transformers' RWKV {reason}, and "
            "would give other results. Name a .pth file as --output."
        )


def _write_folder(export: Export, folder: Path) -> None:
    model, dtype, tokenizer = export.model, export.dtype, export.tokenizer
    if model.adapter:
        _write_peft(model, _converted(model, dtype), folder)
    elif isinstance(model, HuggingFaceModel):
        _write_transformers(model, dtype, tokenizer, folder)
    else:
        _write_rwkv4(model, dtype, tokenizer, export.ctx_len, folder)
    if isinstance(tokenizer, HuggingFaceTokenizer):
        tokenizer.save_for_transformers(folder)
    elif tokenizer:
        vocabulary.save(tokenizer, folder)
        console.warn(
            f"transformers has no {tokenizer.kind} tokenizer; only rwkvtrain reads this one."
        )
    # safetensors writes files that only their owner can read.
    for path in folder.glob("*.safetensors"):
        path.chmod(folder.stat().st_mode & 0o666)


def _write_transformers(
    model: HuggingFaceModel, dtype: torch.dtype, tokenizer: Tokenizer | None, folder: Path
) -> None:
    from transformers import GenerationConfig

    for name, parameter in model.cast(torch.device("cpu"), dtype).trained().items():
        _check_range(name, parameter)
    # transformers refuses to save some published settings; the base's file replaces this one.
    model.inner.generation_config = GenerationConfig()
    # A run's folder has this transformers' own names, so loading it renamed nothing. Without that
    # record, saving goes back to the published names, which older versions need.
    if not getattr(model.inner, "_weight_conversions", None):
        model.inner._weight_conversions = None
    model.inner.save_pretrained(folder)
    model.write_configs(folder, dtype, tokenizer)


def _write_rwkv4(
    model: Model, dtype: torch.dtype, tokenizer: Tokenizer | None, ctx_len: int, folder: Path
) -> None:
    from transformers import RwkvConfig

    spec = model.spec
    RwkvConfig(
        vocab_size=spec.vocab_size,
        context_length=ctx_len,
        hidden_size=spec.n_embd,
        num_hidden_layers=spec.n_layer,
        attention_hidden_size=spec.n_att,
        intermediate_size=spec.n_ffn,
        architectures=["RwkvForCausalLM"],
        dtype=dtype,
    ).save_pretrained(folder)
    if generation := hf_config.generation_config({}, tokenizer):
        files.write_json(folder / hf_config.GENERATION_CONFIG, generation)
    renamed = {keys.to_transformers(key): x for key, x in _converted(model, dtype).items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


def _write_peft(model: Model, weights: keys.Weights, folder: Path) -> None:
    assert model.adapter
    if model.spec.family != GPT:
        weights = {keys.to_transformers(key): value for key, value in weights.items()}
    config = adapters.lora_config(model, model.adapter)
    config.task_type, config.base_model_name_or_path = "CAUSAL_LM", model.adapter.base
    config.target_modules = sorted({key.partition(".lora_")[0] for key in weights})
    config.save_pretrained(folder)
    named = {f"base_model.model.{key}": value for key, value in weights.items()}
    save_file(named, folder / "adapter_model.safetensors", {"format": "pt"})


def _converted(model: Model, dtype: torch.dtype) -> keys.Weights:
    weights = {}
    for name, parameter in model.trained().items():
        value = parameter.detach().to(dtype, copy=True).contiguous()
        _check_range(name, value)
        weights[name.replace(".default.", ".")] = value  # without peft's name for the adapter
    return weights


def _check_range(name: str, value: torch.Tensor) -> None:
    if not value.isfinite().all():
        raise UserError(f"{name} is too large for {value.dtype}. Use --dtype bf16 or fp32.")


# By the ending of --output. Any other name is a folder.
WRITERS = {".pth": Writer(_check_pth, _write_pth)}
FOLDER = Writer(_check_folder, _write_folder, is_folder=True)
