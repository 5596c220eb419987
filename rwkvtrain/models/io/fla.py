"""RWKV-7 in the layout of flash-linear-attention (fla), which is the Hub's. None of it is run."""

import math
import re
from typing import Any

import torch

from rwkvtrain.base.errors import UserError
from rwkvtrain.models.io.keys import Weights
from rwkvtrain.models.spec import RWKV7, ModelSpec

MODEL_TYPE = "rwkv7"

# Starts of names: ours, and fla's.
_OUTER = {"emb.": "model.embeddings.", "ln_out.": "model.norm.", "head.": "lm_head."}
_INNER = {"ln0.": "pre_norm.", "ln1.": "attn_norm.", "ln2.": "ffn_norm."}
_INNER |= {f"att.{word}.": f"attn.{word[0]}_proj." for word in ("receptance", "key", "value")}
_INNER |= {"att.output.": "attn.o_proj.", "att.ln_x.": "attn.g_norm."}
for _letter in "wavg":
    for _digit, _part in enumerate(("2.bias", "0.weight", "2.weight")):
        _INNER[f"att.{_letter}{_digit}"] = f"attn.{_letter}_lora.lora.{_part}"
_INNER["att."] = "attn."

_LOW_RANK_DIMS = [f"{name}_low_rank_dim" for name in ("decay", "a", "v", "gate")]
_TRANSPOSED = re.compile(r"\.att\.[wavg][12]$")
_FLAT = re.compile(r"\.(att\.([wav]0|k_k|k_a)|ffn\.x_k)$")
# Options of fla's that change the result, with the values that make it RWKV-7.
_PLAIN = {"norm_eps": 1e-5, "norm_first": True, "norm_bias": True, "hidden_act": "sqrelu"}
_PLAIN["attn"] = None  # layers with softmax attention


def config_of(spec: ModelSpec, dtype: torch.dtype, ctx_len: int, end: int) -> dict[str, Any]:
    return {
        "model_type": MODEL_TYPE,
        "architectures": ["RWKV7ForCausalLM"],
        "vocab_size": spec.vocab_size,
        "hidden_size": spec.n_embd,
        "num_hidden_layers": spec.n_layer,
        "intermediate_size": spec.n_ffn,
        "head_dim": spec.head_size,
        **dict(zip(_LOW_RANK_DIMS, spec.low_rank_dims, strict=True)),
        **_PLAIN,
        "max_position_embeddings": ctx_len,
        "tie_word_embeddings": False,
        "bos_token_id": end,
        "eos_token_id": end,
        "dtype": str(dtype).removeprefix("torch."),
    }


def spec_of(name: str, config: dict[str, Any]) -> ModelSpec:
    """For a plan, which has no weights to measure."""
    try:
        width = int(config["hidden_size"])
        return ModelSpec(
            family=RWKV7,
            n_layer=int(config["num_hidden_layers"]),
            n_embd=width,
            vocab_size=int(config["vocab_size"]),
            n_att=width,
            n_ffn=int(config.get("intermediate_size") or width * (config.get("hidden_ratio") or 4)),
            head_size=int(config.get("head_dim") or width // config["num_heads"]),
            low_rank_dims=tuple(int(config[key]) for key in _LOW_RANK_DIMS),
        )
    except (KeyError, TypeError, ValueError) as error:
        raise UserError(
            f"{name}'s config.json lacks a size ({error}). Download it again."
        ) from None


def check_config(name: str, config: dict[str, Any]) -> None:
    for option, plain in _PLAIN.items():
        if config.get(option, plain) != plain:
            raise UserError(
                f"{name} sets {option} to {config[option]!r}, which makes it another model than "
                "RWKV-7. Run it in the library that it was made for."
            )


def read(weights: Weights) -> Weights:
    """A whole model's weights as ours."""
    weights = dict(weights)
    for key in [key for key in weights if key.endswith(".attn.x_x")]:  # fla's first layout
        mixes = zip("rwkvag", weights.pop(key), strict=False)
        weights |= {key.removesuffix("x") + letter: mix.clone() for letter, mix in mixes}
    bonus = weights.get("model.layers.0.attn.r_k")
    return from_fla(weights, bonus.shape[-1] if bonus is not None and bonus.ndim == 2 else 64)


def to_fla(weights: Weights, head_size: int) -> Weights:
    """Also for a LoRA's weights."""
    result = {}
    for key, value in _rescaled(weights, _output_scale(head_size)).items():
        if _TRANSPOSED.search(key):
            value = value.T
        renamed = _renamed(key, "blocks.", "model.layers.", _OUTER, _INNER)
        result[renamed] = value.flatten() if _FLAT.search(key) else value
    return result


def from_fla(weights: Weights, head_size: int) -> Weights:
    """Vectors stay flat, which `keys.matching` allows."""
    outer, inner = ({theirs: ours for ours, theirs in names.items()} for names in (_OUTER, _INNER))
    result = {}
    for key, value in weights.items():
        renamed = _renamed(key, "model.layers.", "blocks.", outer, inner)
        result[renamed] = value.t().contiguous() if _TRANSPOSED.search(renamed) else value
    return _rescaled(result, 1 / _output_scale(head_size))


def _output_scale(head_size: int) -> float:
    """The norm over each head has epsilon 64e-5 in RWKV-7, but head_size * 1e-5 in fla.

    A norm's input times this gives the same result under fla's epsilon.
    """
    return math.sqrt(head_size / 64)


def _rescaled(weights: Weights, scale: float) -> Weights:
    """The receptance scales the norm's input. Its only other use is with r_k, which undoes that."""
    if scale == 1:
        return weights
    factors = {".receptance.weight": scale, ".receptance.lora_B.weight": scale, ".r_k": 1 / scale}
    return weights | {
        key: value.float() * factor
        for key, value in weights.items()
        for ending, factor in factors.items()
        if key.endswith(ending)
    }


def _renamed(
    key: str, blocks: str, new_blocks: str, outer: dict[str, str], inner: dict[str, str]
) -> str:
    if not key.startswith(blocks):
        return _with_new_start(key, outer)
    number, _, rest = key.removeprefix(blocks).partition(".")
    return f"{new_blocks}{number}.{_with_new_start(rest, inner)}"


def _with_new_start(key: str, starts: dict[str, str]) -> str:
    old = next((start for start in starts if key.startswith(start)), None)
    return starts[old] + key.removeprefix(old) if old else key
