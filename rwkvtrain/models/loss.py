"""Head and cross-entropy a slice of tokens at a time, so that all logits never exist at once."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rwkvtrain.data.rows import IGNORE
from rwkvtrain.models.stack import LanguageModel

SLICE_LOGITS = 1 << 25


class Objective(nn.Module):
    """The module that an engine wraps: a batch in, and two sums over its scored tokens out."""

    def __init__(self, model: LanguageModel, logit_penalty: float = 0.0) -> None:
        super().__init__()
        self.model, self.logit_penalty = model, logit_penalty

    def forward(self, tokens: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """(what to minimise, the cross-entropy alone in float64)."""
        hidden, _ = self.model.hidden(tokens)
        return sliced_loss(hidden, self.model.head.weight, targets, self.logit_penalty)


def sliced_loss(
    hidden: Tensor, head: Tensor, targets: Tensor, penalty: float
) -> tuple[Tensor, Tensor]:
    return _SlicedLoss.apply(hidden.flatten(0, -2), head, targets.flatten(), penalty)


class _SlicedLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor, penalty: float
    ) -> tuple[Tensor, Tensor]:
        entropy = hidden.new_zeros((), dtype=torch.float64)
        squares = torch.zeros_like(entropy)
        for _, logits, wanted, scored in _slices(hidden, head.to(hidden.dtype), targets):
            top = logits.amax(1, keepdim=True)
            logits -= top
            picked = logits.gather(1, wanted)
            losses = logits.exp_().sum(1, keepdim=True).log() - picked
            entropy += torch.where(scored, losses, 0).sum(dtype=torch.float64)
            squares += torch.where(scored, top * top, 0).sum(dtype=torch.float64)
        ctx.save_for_backward(hidden, head, targets)
        ctx.penalty = penalty
        ctx.mark_non_differentiable(entropy)
        return (entropy + penalty * squares).to(_wide(hidden)), entropy

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor, _: Tensor) -> tuple[Tensor, Tensor, None, None]:
        hidden, head, targets = ctx.saved_tensors
        weight = head.to(hidden.dtype)
        grad_hidden = torch.empty_like(hidden)
        grad_head = torch.zeros_like(head, dtype=_wide(hidden))
        for rows, logits, wanted, scored in _slices(hidden, weight, targets):
            top, likeliest = logits.max(1, keepdim=True)
            slopes = logits.sub_(top).exp_()
            slopes /= slopes.sum(1, keepdim=True)
            slopes.scatter_add_(1, wanted, -torch.ones_like(top))
            slopes.scatter_add_(1, likeliest, 2 * ctx.penalty * top)
            # The loss scale comes in here, before the cast to fp16 could flush small slopes.
            slopes = slopes.mul_(torch.where(scored, grad, 0)).to(hidden.dtype)
            grad_hidden[rows] = slopes @ weight
            grad_head += slopes.T @ hidden[rows]
        return grad_hidden, grad_head, None, None


def _wide(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def _slices(
    hidden: Tensor, weight: Tensor, targets: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    size = max(1, SLICE_LOGITS // len(weight))
    for start in range(0, len(hidden), size):
        rows = slice(start, start + size)
        wanted = targets[rows, None]
        logits = (hidden[rows] @ weight.T).to(_wide(hidden))
        yield rows, logits, wanted.clamp(min=0), wanted != IGNORE
