"""What the mixers of every family are built from."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.ops import catalogue, recompute
from rwkvtrain.ops.backend import Backend, Stream

# What a layer carries from one call to the next. An empty one starts a text.
State = dict[str, Tensor]
LARGE_MATRIX = 1 << 20  # elements; to make a smaller one orthogonal takes no time worth saving


@dataclass(frozen=True)
class Compute:
    backend: Backend
    dtype: torch.dtype  # of the matrix products; the residual stream is fp32 or better
    remake_mixes: bool = False  # in backward, instead of keeping them


class Norm(nn.LayerNorm):
    """Works in the residual stream's type, even when DeepSpeed has halved the weights."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class MixingNorm(nn.Module):
    """A layer norm that also mixes each token with the one before, once for each layer it feeds."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(
        self,
        stream: Stream,
        shares: Sequence[Tensor],
        layers: Sequence[Callable[[Tensor], Tensor]],
        state: State,
        compute: Compute,
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """(the settled stream, each layer's output, the state's next `shift`)."""
        op, backend = catalogue.mix(len(shares), compute.dtype), compute.backend
        rows, before = table(stream.base, self.weight, self.bias, *shares), state.get("shift")
        (x, *mixes), shift = backend.mix(op, rows, stream, before)
        # From the settled stream, which backward keeps anyway, so that its parts can be freed.
        forgetting = recompute.forgetting(
            mixes, lambda: backend.run(op, rows, x, state=before)[0][1:]
        )
        with forgetting if compute.remake_mixes else nullcontext():
            return x, [layer(mix) for layer, mix in zip(layers, mixes, strict=True)], shift


class HeadNorm(nn.Module):
    """The weights of `ln_x`, which a fused op applies."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = blank(width), nn.Parameter(torch.zeros(width))

    def forward(self, like: Tensor, bonus: Tensor) -> Tensor:
        return table(like, self.weight, self.bias, bonus)


class HeadMixer(nn.Module):
    """What the time mixers of RWKV-5, 6 and 7 share."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.size = spec.head_size
        self.receptance = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.key = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.value = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.output = nn.Linear(spec.n_att, spec.n_embd, bias=False)
        self.ln_x = HeadNorm(spec.n_att)
        self.time_state: nn.Parameter | None
        self.register_parameter("time_state", None)
        if spec.tuned_state:
            self.add_initial_state()

    def add_initial_state(self) -> nn.Parameter:
        """Shaped (heads, value, key), as upstream stores it."""
        if self.time_state is None:
            heads = len(self.ln_x.bias) // self.size
            self.time_state = nn.Parameter(self.ln_x.bias.new_zeros(heads, self.size, self.size))
        return self.time_state

    def _recur(
        self, name: str, decay: Tensor, inputs: list[Tensor], state: State, compute: Compute
    ) -> tuple[Tensor, Tensor]:
        matrix = state.get("wkv")
        if matrix is None and self.time_state is not None:
            first = self.time_state.permute(2, 0, 1).flatten(1).to(decay.dtype, copy=True)
            matrix = first.expand(len(inputs[0]), -1, -1)
        return compute.backend.run(catalogue.head_op(name, self.size), decay, *inputs, state=matrix)

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        for linear, gain in ((self.receptance, 1.0), (self.key, 0.1), (self.value, 1.0)):
            init_orthogonal(linear.weight, gain)
        self.output.weight.zero_()
        self.ln_x.weight.fill_(((layer + 1) / spec.n_layer) ** 0.7)


def table(like: Tensor, *rows: Tensor) -> Tensor:
    """Per-channel parameters as the one tensor that a fused op takes, in the stream's type."""
    if all(map(_are_neighbours, rows, rows[1:])) and all(map(Tensor.is_contiguous, rows)):
        return _Neighbours.apply(*rows).to(like.dtype)
    return torch.stack([row.flatten() for row in rows]).to(like.dtype)


def _are_neighbours(first: Tensor, second: Tensor) -> bool:
    """As they may be in an engine's flat parameter."""
    return (
        first.data_ptr() + first.nbytes == second.data_ptr()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and (first.dtype, first.numel()) == (second.dtype, second.numel())
    )


class _Neighbours(torch.autograd.Function):
    """A stack that copies nothing."""

    @staticmethod
    def forward(ctx: Any, *rows: Tensor) -> Tensor:
        ctx.shapes, width = [row.shape for row in rows], rows[0].numel()
        return rows[0].detach().as_strided((len(rows), width), (width, 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(Tensor.view, grad.contiguous().unbind(), ctx.shapes))


def blank(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def share(spec: ModelSpec) -> nn.Parameter:
    return blank(1, 1, spec.n_embd)


def ramp(spec: ModelSpec, power: float) -> Tensor:
    return (torch.arange(spec.n_embd) / spec.n_embd) ** power


@torch.no_grad()
def init_orthogonal(weight: Tensor, gain: float = 1.0) -> None:
    """Draws the numbers that `nn.init.orthogonal_` does, and gives its result within rounding."""
    rows, columns = weight.shape
    gain *= math.sqrt(max(1.0, rows / columns))
    oblong = max(rows, columns) >= 3 * min(rows, columns)
    if gain == 0:
        weight.normal_().zero_()  # the draw keeps the generator in its place for later weights
    elif oblong and weight.numel() >= LARGE_MATRIX:
        # QR by Cholesky is twice as fast, and no less exact here: a random matrix this oblong has
        # a condition number under 4.
        weight.normal_()
        tall = weight if rows > columns else weight.T
        triangle = torch.linalg.cholesky(tall.T @ tall, upper=True)
        torch.linalg.solve_triangular(triangle, tall, upper=True, left=False, out=tall)
        weight.mul_(gain)
    else:
        nn.init.orthogonal_(weight, gain)
