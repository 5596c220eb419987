"""The LM head fused with cross-entropy, a chunk of tokens at a time, as in Liger and fla.

All logits never exist at once. So that backward need not compute them again, **forward already
makes the gradients** of the hidden states and the head, chunk by chunk. Backward only rescales.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rwkvtrain.data.rows import IGNORE
from rwkvtrain.ops.backend import Backend
from rwkvtrain.ops.reference import GradScale, wants_gradient

CHUNK_LOGITS = 1 << 25
MAX_CHUNKS = 8  # each adds to the head's whole gradient, so large batches take larger chunks
ALIGNMENT = 64  # tensor cores need sizes that divide by 8, and are fastest at this


def cross_entropy(logits: Tensor, labels: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """As `linear_cross_entropy`, from whole logits: for models that alter theirs after the head."""
    logits, labels = logits.flatten(0, 1).float(), labels.flatten()
    nll_sum = F.cross_entropy(logits, labels, reduction="sum", ignore_index=IGNORE)
    squares = torch.where(labels != IGNORE, logits.amax(1), 0).square().sum()
    return nll_sum + penalty * squares, nll_sum.detach().double()


def fold_bias(hidden: Tensor, head: nn.Linear) -> tuple[Tensor, Tensor]:
    """(hidden, weight). A bias becomes one more input that is always 1, padded to eight."""
    if head.bias is None:
        return hidden, head.weight
    weight = torch.cat([head.weight, F.pad(head.bias[:, None], (0, 7))], dim=1)
    return F.pad(hidden, (0, 8), value=1), weight


def linear_cross_entropy(
    backend: Backend,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    penalty: float,
    grad_scale: GradScale,
) -> tuple[Tensor, Tensor]:
    """(the summed loss with its logit penalty, the summed cross-entropy alone in float64).

    `grad_scale` is the gradient that backward is expected to bring, loss scaling included. Any
    value gives the right result; the true one keeps small gradients from underflowing in fp16.
    """
    grad_scale = grad_scale if torch.is_grad_enabled() else 0.0
    if not isinstance(grad_scale, Tensor) and grad_scale:
        # A GPU divides by a Python number through its reciprocal, which would round differently
        # from a graph's replay, where the scale is a tensor.
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        grad_scale = torch.full((), grad_scale, dtype=dtype, device=hidden.device)
    with torch.autocast(hidden.device.type, enabled=False):
        hidden, labels = hidden.flatten(0, -2), labels.flatten()
        return _LinearCrossEntropy.apply(hidden, weight, labels, backend, penalty, grad_scale)


class _LinearCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        labels: Tensor,
        backend: Backend,
        penalty: float,
        grad_scale: GradScale,
    ) -> tuple[Tensor, Tensor]:
        ctx.grad_scale, ctx.dtypes = grad_scale, (hidden.dtype, weight.dtype)
        vocab_size, sum_dtype = len(weight), torch.promote_types(hidden.dtype, torch.float32)
        weight = weight.to(hidden.dtype)
        if hidden.dtype != sum_dtype and (padding := -vocab_size % ALIGNMENT):
            weight = F.pad(weight, (0, 0, 0, padding))
        needs_grad = [wants_gradient(grad_scale) and needed for needed in ctx.needs_input_grad[:2]]
        grad_hidden = torch.empty_like(hidden) if needs_grad[0] else None
        grad_weight = torch.zeros_like(weight, dtype=sum_dtype) if needs_grad[1] else None
        size, per_token = chunk_size(len(hidden), len(weight)), []
        for chunk in (slice(start, start + size) for start in range(0, len(hidden), size)):
            logits = hidden[chunk] @ weight.T
            per_token.append(
                backend.cross_entropy(logits, labels[chunk], vocab_size, penalty, grad_scale)
            )
            grad_logits = logits  # the kernel has written it over them
            if grad_hidden is not None:
                torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            if grad_weight is not None:
                _addmm_(grad_weight, grad_logits.T, hidden[chunk])
            del logits, grad_logits  # or two chunks would exist at once
        nll_sum, squares = torch.cat(per_token).sum(0, dtype=torch.float64)
        ctx.save_for_backward(
            grad_hidden, None if grad_weight is None else grad_weight[:vocab_size]
        )
        ctx.mark_non_differentiable(nll_sum := nll_sum.clone())
        return (nll_sum + penalty * squares).to(sum_dtype), nll_sum

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        rescale = grad_loss / ctx.grad_scale
        grads = [
            None
            if grad is None
            else torch.mul(grad, rescale, out=torch.empty_like(grad, dtype=dtype))
            for grad, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *grads, None, None, None, None


def _addmm_(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, where the factors may be in 16 bits and the total is in fp32."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _has_fp32_addmm(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


@functools.cache
def _has_fp32_addmm(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a 16-bit product can add to fp32 in place. That depends on the card and on torch."""
    total = torch.full((ALIGNMENT, ALIGNMENT), 2.0**-12, device=device)
    ones = torch.ones_like(total, dtype=dtype)
    try:
        torch.addmm(total, ones, ones, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return bool((total == ALIGNMENT + 2.0**-12).all())


def chunk_size(tokens: int, vocab_size: int) -> int:
    size = max(1, CHUNK_LOGITS // vocab_size, math.ceil(tokens / MAX_CHUNKS))
    return size - size % ALIGNMENT or size
