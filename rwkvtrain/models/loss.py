"""Head and cross-entropy a slice of tokens at a time, so that all logits never exist at once.

Each slice's gradients are made while its logits are at hand, so the head's product is not repeated.
"""

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable
from torch.utils.checkpoint import checkpoint

from rwkvtrain.data.rows import IGNORE
from rwkvtrain.models.interface import Model
from rwkvtrain.ops.backend import Backend
from rwkvtrain.ops.reference import Scale, wants_gradient

SLICE_LOGITS = 1 << 25
MOST_SLICES = 8  # each adds to the head's whole gradient, so large batches take larger slices
ALIGNMENT = 64  # tensor cores need sizes that divide by 8, and are fastest at this


class Objective(nn.Module):
    """A batch in, and two sums over its scored tokens out."""

    def __init__(self, model: Model, logit_penalty: float = 0.0) -> None:
        super().__init__()
        self.model, self.logit_penalty = model, logit_penalty

    def forward(self, tokens: Tensor, targets: Tensor, scale: Scale = 1.0) -> tuple[Tensor, Tensor]:
        """(what to minimise, the cross-entropy alone in float64). See `sliced_loss` for `scale`."""
        length = self.model.segment_len or tokens.shape[1]
        if length >= tokens.shape[1]:
            return self.score(tokens, targets, None, scale)[:2]
        # Only the states between segments are kept, and the gradient flows back through them.
        state, sums = None, []
        for part in zip(tokens.split(length, 1), targets.split(length, 1), strict=True):
            *both, state = checkpoint(self.score, *part, state, scale, use_reentrant=False)
            sums.append(both)
        losses, entropies = zip(*sums, strict=True)
        return torch.stack(losses).sum(), torch.stack(entropies).sum()

    def score(
        self, tokens: Tensor, targets: Tensor, state: Any, scale: Scale = 1.0
    ) -> tuple[Tensor, Tensor, Any]:
        """The two sums from a given state on, and the state after."""
        if not self.model.plain_head:
            return *_whole_loss(self.model.logits(tokens), targets, self.logit_penalty), None
        hidden, state = self.model.hidden(tokens, state)
        backend = self.model.compute(hidden).backend
        hidden, head = _without_bias(hidden, self.model.head)
        return *sliced_loss(backend, hidden, head, targets, self.logit_penalty, scale), state

    @torch.no_grad()
    def log_probabilities(self, tokens: Tensor, targets: Tensor) -> Tensor:
        """For each row, the sum over its scored targets, in float64."""
        if not self.model.plain_head:
            logits = self.model.logits(tokens).float().transpose(1, 2)
            entropies = F.cross_entropy(logits, targets, reduction="none", ignore_index=IGNORE)
            return -entropies.sum(1, dtype=torch.float64)
        hidden, _ = self.model.hidden(tokens)
        backend = self.model.compute(hidden).backend
        hidden, head = _without_bias(hidden, self.model.head)
        size = slice_size(targets.numel(), len(head))
        slices = zip(hidden.flatten(0, 1).split(size), targets.flatten().split(size), strict=True)
        results = [
            backend.cross_entropy(part @ head.T.to(part.dtype), wanted, len(head), 0.0, 0.0)
            for part, wanted in slices
        ]
        return -torch.cat(results)[:, 0].view_as(targets).sum(1, dtype=torch.float64)


def _without_bias(hidden: Tensor, head: nn.Linear) -> tuple[Tensor, Tensor]:
    """A bias becomes a further input that is always 1, padded to keep the product aligned."""
    if head.bias is None:
        return hidden, head.weight
    weight = torch.cat([head.weight, F.pad(head.bias[:, None], (0, 7))], dim=1)
    return F.pad(hidden, (0, 8), value=1), weight


def _whole_loss(logits: Tensor, targets: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    logits, targets = logits.flatten(0, 1).float(), targets.flatten()
    entropy = F.cross_entropy(logits, targets, reduction="sum", ignore_index=IGNORE)
    squares = torch.where(targets != IGNORE, logits.amax(1), 0).square().sum()
    return entropy + penalty * squares, entropy.detach().double()


def sliced_loss(
    backend: Backend, hidden: Tensor, head: Tensor, targets: Tensor, penalty: float, scale: Scale
) -> tuple[Tensor, Tensor]:
    """`scale` is the gradient that backward is expected to bring, loss scaling included.

    Any value gives the right result; the true one keeps small slopes from vanishing in fp16.
    """
    scale = scale if torch.is_grad_enabled() else 0.0
    if not isinstance(scale, Tensor) and scale:  # a GPU divides by a host's number less exactly
        wide = torch.promote_types(hidden.dtype, torch.float32)
        scale = torch.full((), scale, dtype=wide, device=hidden.device)
    with torch.autocast(hidden.device.type, enabled=False):
        hidden, targets = hidden.flatten(0, -2), targets.flatten()
        return _SlicedLoss.apply(hidden, head, targets, backend, penalty, scale)


class _SlicedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        targets: Tensor,
        backend: Backend,
        penalty: float,
        scale: Scale,
    ) -> tuple[Tensor, Tensor]:
        wide, weight = torch.promote_types(hidden.dtype, torch.float32), head.to(hidden.dtype)
        if hidden.dtype != wide and (padding := -len(head) % ALIGNMENT):
            weight = F.pad(weight, (0, 0, 0, padding))
        wanted = [wants_gradient(scale) and needed for needed in ctx.needs_input_grad[:2]]
        grad_hidden = torch.empty_like(hidden) if wanted[0] else None
        grad_head = torch.zeros_like(weight, dtype=wide) if wanted[1] else None
        size, results = slice_size(len(hidden), len(weight)), []
        for rows in (slice(start, start + size) for start in range(0, len(hidden), size)):
            slopes = hidden[rows] @ weight.T  # the logits, until the next line overwrites them
            results.append(backend.cross_entropy(slopes, targets[rows], len(head), penalty, scale))
            if grad_hidden is not None:
                torch.mm(slopes, weight, out=grad_hidden[rows])
            if grad_head is not None:
                _add_product(grad_head, slopes.T, hidden[rows])
            del slopes
        entropy, squares = torch.cat(results).sum(0, dtype=torch.float64)
        ctx.save_for_backward(grad_hidden, None if grad_head is None else grad_head[: len(head)])
        ctx.scale, ctx.dtypes = scale, (hidden.dtype, head.dtype)
        ctx.mark_non_differentiable(entropy := entropy.clone())
        return (entropy + penalty * squares).to(wide), entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        rescale = grad / ctx.scale
        gradients = [
            None
            if made is None
            else torch.mul(made, rescale, out=torch.empty_like(made, dtype=dtype))
            for made, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *gradients, None, None, None, None


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif _products_widen(left.device, left.dtype):
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total += left @ right


@functools.cache
def _products_widen(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether a 16-bit product can add to fp32 in place. That depends on the card and on torch."""
    total = torch.full((ALIGNMENT, ALIGNMENT), 2.0**-12, device=device)
    ones = torch.ones_like(total, dtype=dtype)
    try:
        torch.addmm(total, ones, ones, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return bool((total == ALIGNMENT + 2.0**-12).all())


def slice_size(tokens: int, vocab_size: int) -> int:
    size = max(1, SLICE_LOGITS // vocab_size, math.ceil(tokens / MOST_SLICES))
    return size - size % ALIGNMENT or size
