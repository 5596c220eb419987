"""The LM head fused with the loss, a chunk of tokens at a time, as in Liger and fla.

All logits never exist at once. So that backward need not compute them again, **forward already
makes the gradients** of the hidden states and the head, chunk by chunk. Backward only rescales.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from rwkvtrain.data.examples import IGNORE
from rwkvtrain.models import products
from rwkvtrain.ops.backend import Backend
from rwkvtrain.ops.reference import GradOutput, wants_gradient

CHUNK_LOGITS = 1 << 25
MAX_CHUNKS = 8  # each adds to the head's whole gradient, so large batches take larger chunks
ALIGNMENT = 64  # tensor cores need sizes that divide by 8, and are fastest at this
_SOFTMAX_SCALE = 256.0  # keeps small probabilities in fp16, and their sums with weights finite

# From the logits of some tokens, those tokens' places and the gradient's scale: their terms, shaped
# (tokens, terms). It writes the gradient over the logits, which may have columns of padding.
ChunkTerms = Callable[[Tensor, slice, GradOutput], Tensor]


def cross_entropy(logits: Tensor, labels: Tensor, penalty: float) -> tuple[Tensor, Tensor]:
    """As `linear_cross_entropy`, from whole logits: for models that alter theirs after the head."""
    logits, labels = logits.flatten(0, 1).float(), labels.flatten()
    nll_sum = F.cross_entropy(logits, labels, reduction="sum", ignore_index=IGNORE)
    squares = torch.where(labels != IGNORE, logits.amax(1), 0).square().sum()
    return nll_sum + penalty * squares, nll_sum.detach().double()


def token_nlls(logits: Tensor, labels: Tensor) -> Tensor:
    """As `linear_token_nlls`, from whole logits."""
    return F.cross_entropy(logits.float(), labels, reduction="none", ignore_index=IGNORE)


def with_bias_input(hidden: Tensor, head: nn.Linear) -> Tensor:
    """A head's bias becomes the weight of one more input that is always 1, padded to eight."""
    return hidden if head.bias is None else F.pad(hidden, (0, 8), value=1)


def with_bias_column(head: nn.Linear) -> Tensor:
    if head.bias is None:
        return head.weight
    return torch.cat([head.weight, F.pad(head.bias[:, None], (0, 7))], dim=1)


def linear_cross_entropy(
    backend: Backend,
    hidden: Tensor,
    weight: Tensor,
    labels: Tensor,
    penalty: float,
    grad_output: GradOutput,
) -> tuple[Tensor, Tensor]:
    """(the summed loss with its logit penalty, the summed cross-entropy alone in float64).

    `grad_output` is the gradient that backward is expected to bring, loss scaling included. Any
    value gives the right result; the true one keeps small gradients from underflowing in fp16.
    """
    vocab_size, labels = len(weight), labels.flatten()

    def of_chunk(logits: Tensor, chunk: slice, scale: GradOutput) -> Tensor:
        return backend.cross_entropy(logits, labels[chunk], vocab_size, penalty, scale)

    total, sums = linear_loss(
        hidden, weight, of_chunk, lambda x: x[0] + penalty * x[1], grad_output
    )
    return total, sums[0]


def linear_loss(
    hidden: Tensor,
    weight: Tensor,
    of_chunk: ChunkTerms,
    total_of: Callable[[Tensor], Tensor],
    grad_output: GradOutput,
) -> tuple[Tensor, Tensor]:
    """(the loss, the sums of its terms in float64). `total_of` makes the one from the others."""
    grad_output = grad_output if torch.is_grad_enabled() else 0.0
    if not isinstance(grad_output, Tensor) and grad_output:
        # A GPU divides by a Python number through its reciprocal, which would round differently
        # from a graph's replay, where the scale is a tensor.
        dtype = torch.promote_types(hidden.dtype, torch.float32)
        grad_output = torch.full((), grad_output, dtype=dtype, device=hidden.device)
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearLoss.apply(hidden.flatten(0, -2), weight, of_chunk, total_of, grad_output)


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        of_chunk: ChunkTerms,
        total_of: Callable[[Tensor], Tensor],
        grad_output: GradOutput,
    ) -> tuple[Tensor, Tensor]:
        ctx.grad_output, ctx.dtypes = grad_output, (hidden.dtype, weight.dtype)
        vocab_size, sum_dtype = len(weight), torch.promote_types(hidden.dtype, torch.float32)
        weight = aligned(weight, hidden.dtype)
        needs_grad = [wants_gradient(grad_output) and needed for needed in ctx.needs_input_grad[:2]]
        grad_hidden = torch.empty_like(hidden) if needs_grad[0] else None
        grad_weight = None
        per_token = []
        for chunk in _chunks(len(hidden), len(weight)):
            logits = hidden[chunk] @ weight.T
            per_token.append(of_chunk(logits, chunk, grad_output))
            grad_logits = logits  # the kernel has written it over them
            if grad_hidden is not None:
                torch.mm(grad_logits, weight, out=grad_hidden[chunk])
            if needs_grad[1]:
                grad_weight = products.accumulated(grad_weight, grad_logits.T, hidden[chunk])
            del logits, grad_logits  # or two chunks would exist at once
        sums = torch.cat(per_token).sum(0, dtype=torch.float64)
        ctx.save_for_backward(
            grad_hidden, None if grad_weight is None else grad_weight[:vocab_size]
        )
        ctx.mark_non_differentiable(sums)
        return total_of(sums).to(sum_dtype), sums

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_loss: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        rescale = grad_loss / ctx.grad_output
        grads = [
            None
            if grad is None
            else torch.mul(grad, rescale, out=torch.empty_like(grad, dtype=dtype))
            for grad, dtype in zip(ctx.saved_tensors, ctx.dtypes, strict=True)
        ]
        return *grads, None, None, None


def linear_token_nlls(backend: Backend, hidden: Tensor, weight: Tensor, labels: Tensor) -> Tensor:
    """Each token's cross-entropy, for a loss that weighs a token only once it has seen them all.

    So its gradient cannot be made in forward: backward computes each chunk of logits again.
    """
    with torch.autocast(hidden.device.type, enabled=False):
        return _LinearTokenNlls.apply(hidden, weight, labels, backend)


class _LinearTokenNlls(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, labels: Tensor, backend: Backend
    ) -> Tensor:
        ctx.backend, ctx.vocab_size, ctx.weight_dtype = backend, len(weight), weight.dtype
        # An alias keeps the numbers, even if ZeRO-3 releases the parameter before backward.
        weight = aligned(weight, hidden.dtype).detach()
        ctx.save_for_backward(hidden, weight, labels)
        per_token = [
            backend.cross_entropy(hidden[chunk] @ weight.T, labels[chunk], ctx.vocab_size, 0.0, 0.0)
            for chunk in _chunks(len(hidden), len(weight))
        ]
        return torch.cat(per_token)[:, 0]

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_nlls: Tensor) -> tuple[Tensor | None, ...]:
        hidden, weight, labels = ctx.saved_tensors
        token_weights, grad_hidden = grad_nlls[:, None] / _SOFTMAX_SCALE, torch.empty_like(hidden)
        grad_weight = None
        for chunk in _chunks(len(hidden), len(weight)):
            grad_logits = hidden[chunk] @ weight.T  # the kernel writes it over these logits
            ctx.backend.cross_entropy(
                grad_logits, labels[chunk], ctx.vocab_size, 0.0, _SOFTMAX_SCALE
            )
            # The tokens' weights go onto the thin factors, which saves a pass over the logits.
            torch.mul(grad_logits @ weight, token_weights[chunk], out=grad_hidden[chunk])
            if ctx.needs_input_grad[1]:
                weighted = (hidden[chunk] * token_weights[chunk]).to(hidden.dtype)
                grad_weight = products.accumulated(grad_weight, grad_logits.T, weighted)
            del grad_logits
        if grad_weight is not None:
            grad_weight = grad_weight[: ctx.vocab_size].to(ctx.weight_dtype)
        return grad_hidden, grad_weight, None, None


def aligned(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """A head's weight in that type, with the rows of zeros that tensor cores need."""
    padding = -len(weight) % ALIGNMENT if dtype.itemsize < 4 else 0
    return F.pad(weight.to(dtype), (0, 0, 0, padding)) if padding else weight.to(dtype)


def _chunks(tokens: int, vocab_size: int) -> Iterator[slice]:
    size = chunk_size(tokens, vocab_size)
    return (slice(start, start + size) for start in range(0, tokens, size))


def chunk_size(tokens: int, vocab_size: int) -> int:
    size = max(1, CHUNK_LOGITS // vocab_size, math.ceil(tokens / MAX_CHUNKS))
    return size - size % ALIGNMENT or size
