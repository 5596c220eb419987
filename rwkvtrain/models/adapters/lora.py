"""A LoRA layer whose scaling and sums happen inside its matrix products.

    y = x Wᵀ + (alpha / rank) · (dropout(x) Aᵀ) Bᵀ

peft makes a pass over the output to scale it and another to add it, and a third in backward. Here
the thin product is written first, and the base's product adds to it, at no cost beside its
arithmetic. The layers and their weights stay peft's: only `forward` is replaced.
"""

import copy
import functools
from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rwkvtrain.base import hardware
from rwkvtrain.models.adapters.nf4 import Nf4Linear
from rwkvtrain.models.equivalence import are_equivalent
from rwkvtrain.models.linear import is_plain_product, matrix_of
from rwkvtrain.models.products import scaled_mm
from rwkvtrain.ops.backend import Backend

ADAPTER = "default"  # peft's name for it

Dropout = Callable[[Tensor], Tensor]


class SeededDropout(nn.Module):
    """Its mask is a hash of a seed on the device, so a CUDA graph and a recomputation repeat it."""

    def __init__(self, probability: float) -> None:
        super().__init__()
        self.probability = probability
        self.seeded: Dropout | None = None

    def reseed(self, backend: Backend, seed: Tensor) -> None:
        self.seeded = functools.partial(backend.dropout, p=self.probability, seed=seed)

    def forward(self, x: Tensor) -> Tensor:
        return self.seeded(x) if self.training and self.seeded and x.numel() else x


def fuse(network: nn.Module) -> bool:
    """Return whether any layer was fused. Not for ZeRO-3, which gathers by each layer's call."""
    layers: list[Any] = [layer for layer in network.modules() if hasattr(layer, "lora_A")]
    layers = [layer for layer in layers if is_plain_product(layer.base_layer)]
    if not layers or not _gives_what_peft_gives(layers[0]):
        return False
    for layer in layers:
        layer.forward = MethodType(_forward, layer)
    return True


def _gives_what_peft_gives(layer: Any) -> bool:
    twin = copy.copy(layer)
    twin._modules = dict(layer._modules)
    twin.base_layer = nn.Linear(8, 12).requires_grad_(False)
    twin.lora_A = nn.ModuleDict({ADAPTER: nn.Linear(8, 2, bias=False)})
    twin.lora_B = nn.ModuleDict({ADAPTER: nn.Linear(2, 12, bias=False)})
    twin.lora_dropout = nn.ModuleDict({ADAPTER: nn.Identity()})
    return are_equivalent(twin, MethodType(_forward, twin), (2, 3, 8))


def _forward(layer: Any, x: Tensor) -> Tensor:
    dtype, base, dropout = (
        hardware.autocast_dtype(x),
        layer.base_layer,
        layer.lora_dropout[ADAPTER],
    )
    rows = x.reshape(-1, x.shape[-1]).to(dtype)
    a, b = (pair[ADAPTER].weight.to(dtype) for pair in (layer.lora_A, layer.lora_B))
    seeded = getattr(dropout, "seeded", None) if layer.training and len(rows) else None
    with torch.autocast(x.device.type, enabled=False):
        output = _LoraLinear.apply(rows, a, b, base, layer.scaling[ADAPTER], seeded)
    return output.view(*x.shape[:-1], len(b))


def _frozen_matrix(base: Any, dtype: torch.dtype) -> Tensor:
    return base.dequantized(dtype) if isinstance(base, Nf4Linear) else matrix_of(base).to(dtype)


class _LoraLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, a: Tensor, b: Tensor, base: Any, scale: float, dropout: Dropout | None
    ) -> Tensor:
        low_rank = scaled_mm(dropout(x) if dropout else x, a.T, scale)
        ctx.base, ctx.scale, ctx.dropout = base, scale, dropout
        ctx.save_for_backward(x, a, b, low_rank)
        if base.bias is None:
            output = low_rank @ b.T
        else:
            output = torch.addmm(base.bias.to(x.dtype), low_rank, b.T)
        return output.addmm_(x, _frozen_matrix(base, x.dtype).T)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, a, b, low_rank), dropout = ctx.saved_tensors, ctx.dropout
        grad_low_rank = scaled_mm(grad, b, ctx.scale)
        grad_a, grad_b = grad_low_rank.T @ (dropout(x) if dropout else x), grad.T @ low_rank
        if not ctx.needs_input_grad[0]:
            return None, grad_a, grad_b, None, None, None
        weight = _frozen_matrix(ctx.base, x.dtype)
        if _is_worth_merging(grad) and not dropout:
            grad_x = grad @ torch.addmm(weight, b, a, alpha=ctx.scale)
        else:
            grad_x = dropout(grad_low_rank @ a) if dropout else grad_low_rank @ a
            grad_x.addmm_(grad, weight)
        return grad_x, grad_a, grad_b, None, None, None


def _is_worth_merging(grad: Tensor) -> bool:
    """Whether merging moves fewer bytes than a second pass over the input's gradient.

    The merged weight is rounded like that gradient itself. Forward never merges, since there the
    rounding would hide a small update from the loss.
    """
    tokens, outputs = grad.shape
    return tokens > 2 * outputs
