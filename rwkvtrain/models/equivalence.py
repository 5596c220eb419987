"""Prove a replacement against a library's own code, on small random inputs on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from rwkvtrain.ops.backend import outputs_of

_TOLERANCE = 1e-4


@torch.inference_mode(False)
@torch.enable_grad()
def are_equivalent(
    original: Callable[..., Any], replacement: Callable[..., Any], *shapes: tuple[int, ...]
) -> bool:
    """In outputs and all gradients. A module's weights are overwritten, so pass a stand-in."""
    generator = torch.Generator().manual_seed(0)
    weights = list(original.parameters()) if isinstance(original, nn.Module) else []
    for weight in weights:
        weight.data = torch.randn(weight.shape, generator=generator, device="cpu")
    # Small ones, so that a norm's epsilon matters; and large ones, so that any clamp does.
    for size in (1e-3, 30.0):
        inputs = [size * torch.randn(shape, generator=generator, device="cpu") for shape in shapes]
        leaves = [x.requires_grad_() for x in inputs] + [x for x in weights if x.requires_grad]
        try:
            expected, found = (_results(x, inputs, leaves) for x in (original, replacement))
            for ours, theirs in zip(found, expected, strict=True):
                if not (ours - theirs).norm() <= _TOLERANCE * theirs.norm():
                    return False
        except Exception:  # code that takes or gives anything else is not what we replace
            return False
    return True


def _results(
    function: Callable[..., Any], inputs: list[torch.Tensor], leaves: list[torch.Tensor]
) -> list[torch.Tensor]:
    outputs = outputs_of(function(*inputs))
    grads = [torch.arange(y.numel(), device="cpu").view(y.shape).sin() for y in outputs]
    return [*outputs, *torch.autograd.grad(outputs, leaves, grads)]
