"""Recognise an RWKV model by its weights' names and shapes."""

import re

import torch
from torch import Tensor

from rwkvtrain.base.errors import UserError
from rwkvtrain.models.spec import HEAD_SIZES, RWKV4, RWKV5, RWKV6, RWKV7, ModelSpec
from rwkvtrain.models.stack import LanguageModel

Weights = dict[str, Tensor]

# Some RWKV-7 files have these and some do not.
UNUSED = ("blocks.0.att.v0", "blocks.0.att.v1", "blocks.0.att.v2")
_MARKS = {"att.k_k": RWKV7, "att.time_maa_x": RWKV6, "att.ln_x.weight": RWKV5}
_RARE = ("head_q", "head_k", "pos_emb")
# RWKV-7b has the weights of 7a as well, so it comes first.
_DEEP_EMBED = {".qkv.qq.": "RWKV-7b (DeepEmbed attention)", ".ffn.s_emb": "RWKV-7a (DeepEmbed)"}
# transformers' names for the parts of an RWKV-4 key.
_THEIRS = {"emb": "embeddings", "ln0": "pre_ln", "att": "attention", "ffn": "feed_forward"}
_THEIRS |= {f"time_mix_{word[0]}": f"time_mix_{word}" for word in ("key", "value", "receptance")}
_OURS = {theirs: ours for ours, theirs in _THEIRS.items()}


def to_transformers(key: str) -> str:
    renamed = ".".join(_THEIRS.get(part, part) for part in key.split("."))
    return renamed if key.startswith("head.") else f"rwkv.{renamed}"


def from_transformers(key: str) -> str:
    return ".".join(_OURS.get(part, part) for part in key.removeprefix("rwkv.").split("."))


def _refuse_other_variants(name: str, weights: Weights) -> None:
    for mark in _RARE:
        if any(mark in key for key in weights):
            raise UserError(f"{name} is the rare {mark} variant of RWKV-4, which is not supported.")
    for mark, variant in _DEEP_EMBED.items():
        if any(mark in key for key in weights):
            raise UserError(
                f"{name} is an {variant} model, which is not supported. Use a plain RWKV-7 "
                "file, such as one whose name starts with rwkv7-g1 or RWKV-x070."
            )


def spec_of(name: str, weights: Weights) -> ModelSpec:
    _refuse_other_variants(name, weights)

    def size(key: str, axis: int) -> int:
        if key not in weights or weights[key].ndim < 2:
            raise UserError(
                f"{name} has no matrix {key}; its weights start with {list(weights)[:3]}. Use RWKV "
                "or SpikeGPT weights under their original names, or a Hugging Face folder."
            )
        return weights[key].shape[axis]

    vocab_size, n_embd = size("emb.weight", 0), size("emb.weight", 1)
    n_layer = len({match[1] for key in weights if (match := re.match(r"blocks\.(\d+)\.", key))})
    family = next((found for key, found in _MARKS.items() if f"blocks.0.{key}" in weights), RWKV4)
    if family == RWKV5 and not {"blocks.0.att.time_faaaa", "blocks.0.att.gate.weight"} <= {
        *weights
    }:
        raise UserError(f"{name} is an RWKV-5.0 or 5.1 model. Of RWKV-5, only 5.2 is supported.")
    last, head_size = f"blocks.{n_layer - 1}.att", 0
    if family != RWKV4:
        head_size = size(f"{last}.r_k" if family == RWKV7 else f"{last}.time_faaaa", -1)
        if head_size not in HEAD_SIZES:
            raise UserError(f"{name} has heads of {head_size} channels; 8 to 128 are supported.")
    low_rank = {RWKV6: ["time_maa_w2", "time_decay_w2"], RWKV7: ["w2", "a2", "v2", "g2"]}
    ranks = [
        size(f"{last}.{key}", -2) if (key, n_layer) != ("v2", 1) else 32
        for key in low_rank.get(family, ())
    ]
    has_attention = f"{last}.value.weight" in weights
    return ModelSpec(
        family=family,
        n_layer=n_layer,
        n_embd=n_embd,
        vocab_size=vocab_size,
        n_att=size(f"{last}.value.weight", 0) if has_attention else n_embd,
        n_ffn=size("blocks.0.ffn.key.weight", 0),
        ffn_pre="blocks.0.ffnPre.key.weight" in weights,
        head_size=head_size,
        ranks=tuple(ranks),
        tuned_state=f"{last}.time_state" in weights,
    )


def checked(name: str, weights: Weights, spec: ModelSpec) -> Weights:
    """The model's weights in their own type, still mapped from the file."""
    with torch.device("meta"):
        expected = LanguageModel(spec).state_dict()
    return matching(name, {key: x for key, x in weights.items() if key not in UNUSED}, expected)


def matching(name: str, weights: Weights, expected: Weights) -> Weights:
    for problem, keys in (
        ("lacks", expected.keys() - weights.keys()),
        ("has unknown", weights.keys() - expected.keys()),
    ):
        if keys:
            raise UserError(
                f"{name} {problem} weights: {', '.join(sorted(keys)[:4])} ({len(keys)} in all). "
                "Use a complete, unchanged file."
            )
    for key, wanted in expected.items():
        found = weights[key]
        # Inference code often stores the mixing vectors squeezed.
        if found.squeeze().shape != wanted.squeeze().shape or not found.is_floating_point():
            raise UserError(
                f"{name}: {key} is {found.dtype} {tuple(found.shape)}, where floats of the shape "
                f"{tuple(wanted.shape)} belong. Use the original file, not a converted one."
            )
        if not found.isfinite().all():
            raise UserError(f"{name}: {key} holds NaN or infinity. Use an earlier checkpoint.")
    return {key: weights[key].detach().reshape(wanted.shape) for key, wanted in expected.items()}
