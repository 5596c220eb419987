"""A CUDA operator on CPU tensors: by its CPU version, or by a formula where it has none."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

Arguments = dict[str, Any]  # by their names in the operator's schema


def on_cpu(operator: Any, named: Arguments) -> Any:
    name = operator.overloadpacket.__name__
    if name.startswith(("_scaled_dot_product", "_efficient_attention")):
        return _attention_with_seed(name, named)
    if name == "_fused_rms_norm_backward":
        return _rms_norm_backward(named["grad_out"], named["input"], named["rstd"], named["weight"])
    named = dict(named)
    if name == "histc":  # only a GPU takes integers
        named["self"] = named["self"].double()
    if named.pop("out_dtype", None):  # all is in fp32 here already
        operator = getattr(operator.overloadpacket, "out" if "out" in named else "default")
    for flag in named.keys() & {"half_to_float", "pin_memory", "non_blocking"}:
        named[flag] = False
    return operator(**named)


def _attention_with_seed(name: str, named: Arguments) -> list[Tensor | None]:
    """Forward leaves the seed of its dropout in its third result, from which backward takes it."""
    gradient, has_dropout = named.get("grad_out", named.get("grad_out_")), named.get("dropout_p")
    seed = torch.tensor(0)
    if has_dropout:
        seed = torch.randint(2**31, ()) if gradient is None else named["philox_seed"]
    named = named | {"generator": torch.Generator().manual_seed(int(seed))}
    if name.startswith("_efficient_attention"):
        results = _attention_by_offsets(named)
    else:
        inputs = named["query"], named["key"], named["value"]
        results = _attention(*inputs, gradient, named, causal=named.get("is_causal", False))
    return [*results, None, seed] if has_dropout and gradient is None else results


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    gradient: Tensor | None,
    named: Arguments,
    causal: bool,
) -> list[Tensor]:
    """Over (batch, heads, time, size): the output; or given its gradient, those of the inputs."""
    repeats = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    scale = named.get("scale") or query.shape[-1] ** -0.5
    scores = query @ key.mT * scale
    if (bias := named.get("attn_bias")) is not None:
        scores += bias
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:]).tril() == 0, -math.inf)
    if window := named.get("window_size"):
        scores.masked_fill_(torch.ones(scores.shape[-2:]).triu(1 - window) == 0, -math.inf)
    weights, dropout = scores.softmax(-1).nan_to_num(0), named.get("dropout_p") or 0
    kept = (torch.rand(weights.shape, generator=named["generator"]) >= dropout) / (1 - dropout)
    if gradient is None:
        return [(weights * kept) @ value]
    grad_weights = (gradient @ value.mT) * kept
    grad_scores = weights * (grad_weights - (grad_weights * weights).sum(-1, keepdim=True)) * scale
    repeated = grad_scores.mT @ query, (weights * kept).mT @ gradient
    return [grad_scores @ key, *(grad.unflatten(1, (-1, repeats)).sum(2) for grad in repeated)]


def _attention_by_offsets(named: Arguments) -> list[Tensor]:
    """Sequences end to end, as (1, tokens, heads, size). Rows past the last get NaNs."""
    assert not named.get("dropout_p"), "a real card would draw another mask in backward"
    inputs, gradient = [named["query"], named["key"], named["value"]], named.get("grad_out_")
    results = [torch.full_like(x, math.nan) for x in (inputs[:1] if gradient is None else inputs)]
    for start, stop in itertools.pairwise(named["cu_seqlens_q"].tolist()):
        assert stop - start <= named["max_seqlen_q"], "a sequence is longer than max_seqlen_q"
        own = [x if x is None else x[:, start:stop].transpose(1, 2) for x in (*inputs, gradient)]
        parts = _attention(*own, named, causal=named["custom_mask_type"] > 0)
        for result, part in zip(results, parts, strict=True):
            result[:, start:stop] = part.transpose(1, 2)
    return results


def _rms_norm_backward(
    gradient: Tensor, x: Tensor, rstd: Tensor, weight: Tensor | None
) -> list[Tensor]:
    rstd = rstd.reshape(*x.shape[:-1], 1)
    normed, weighted = x * rstd, gradient if weight is None else gradient * weight
    grad_x = rstd * (weighted - normed * (weighted * normed).mean(-1, keepdim=True))
    return [grad_x, (gradient * normed).flatten(0, -2).sum(0)]
