"""Write a model in the formats that other programs read."""

from pathlib import Path

import torch
from safetensors.torch import save_file

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError
from rwkvtrain.data.tokenization import vocabulary
from rwkvtrain.data.tokenization.huggingface import HuggingFaceTokenizer
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.models import adapters, hf_config
from rwkvtrain.models.huggingface import HuggingFaceModel
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import keys
from rwkvtrain.models.spec import GPT, RWKV4, RWKV7, ModelSpec


def check_possible(spec: ModelSpec, as_pth: bool) -> None:
    if as_pth and spec.family == GPT:
        raise UserError("A .pth holds RWKV models only. For this one, name a folder as --output.")
    if not as_pth and spec.model_type not in (RWKV4, GPT):
        reason = "has no spiking neurons" if spec.spiking else "is plain RWKV-4"
        raise UserError(
            f"{spec.model_type} cannot be a Hugging Face folder: transformers' RWKV {reason}, and "
            "would give other results. Name a .pth file as --output."
        )


def write_pth(model: Model, dtype: torch.dtype, path: Path) -> None:
    """Only the trained weights, if the model still has its adapter."""
    weights, spec = _converted(model, dtype), model.spec
    if spec.family == RWKV7 and not model.adapter:  # unused, but upstream's trainer expects them
        shapes = (1, 1, spec.n_att), (spec.n_embd, spec.ranks[2]), (spec.ranks[2], spec.n_att)
        unused = zip(keys.UNUSED, shapes, strict=True)
        weights |= {key: torch.zeros(shape, dtype=dtype) for key, shape in unused}
    with path.open("wb") as file:
        torch.save(weights, file)


def write_folder(
    model: Model, dtype: torch.dtype, tokenizer: Tokenizer | None, ctx_len: int, folder: Path
) -> None:
    if model.adapter:
        _write_peft(model, _converted(model, dtype), folder)
    elif isinstance(model, HuggingFaceModel):
        _write_transformers(model, dtype, tokenizer, folder)
    else:
        _write_rwkv4(model, dtype, tokenizer, ctx_len, folder)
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
    rename = str if model.spec.family == GPT else keys.to_transformers
    config = adapters.lora_config(model, model.adapter)
    config.task_type, config.base_model_name_or_path = "CAUSAL_LM", model.adapter.base
    config.target_modules = sorted({rename(key).partition(".lora_")[0] for key in weights})
    config.save_pretrained(folder)
    named = {f"base_model.model.{rename(key)}": value for key, value in weights.items()}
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
