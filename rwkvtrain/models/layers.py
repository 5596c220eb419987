"""What the time mix and the channel mix of every RWKV version are built from."""

import math
from collections.abc import Callable, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.ops import catalogue
from rwkvtrain.ops.backend import Backend, Residual
from rwkvtrain.ops.recompute import recompute_in_backward

# What a layer carries from one call to the next. An empty one starts a sequence.
# Within a call, it also carries a family's `shared_keys` from each block to the next.
LayerState = dict[str, Tensor]
LARGE_MATRIX = 1 << 20  # elements; to make a smaller one orthogonal takes no time worth saving


class Constants:
    """What a forward derives from the weights alone, kept from one token or step to the next."""

    def __init__(self) -> None:
        self._values: dict[Hashable, Tensor] = {}
        self._current: set[Hashable] = set()

    def get(self, key: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if key not in self._values:
            self._values[key] = make().clone()
        elif key not in self._current:
            self._values[key].copy_(make())  # in place, since a graph reads it there
        self._current.add(key)
        return self._values[key]

    def outdate(self) -> None:
        """The weights have changed. The next eager forward brings each value up to date."""
        self._current.clear()


@dataclass(frozen=True)
class ForwardContext:
    """How this forward runs."""

    backend: Backend  # which holds a packed batch's `cu_seqlens`
    dtype: torch.dtype  # of the matrix products; the residual stream is fp32 or better
    recompute_lerps: bool = False  # in backward, instead of saving them
    saves_pairs: bool = False  # an exception to that; see `Model.saves_lerp_pairs`
    constants: Constants | None = None  # in decoding, and while an adapter trains

    def constant(self, layer: nn.Module, name: str, make: Callable[[], Tensor]) -> Tensor:
        return self.constants.get((layer, name), make) if self.constants else make()

    def stacked(self, layer: nn.Module, dtype_of: Tensor, *names: str) -> Tensor:
        """`stack_params` of a layer's own parameters."""
        rows = (getattr(layer, name) for name in names)
        return self.constant(layer, names[0], lambda: stack_params(dtype_of, *rows))


class Norm(nn.LayerNorm):
    """A layer norm in the residual stream's dtype, even when DeepSpeed has cast its weights."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class TokenShiftNorm(nn.Module):
    """`ln1` or `ln2`, fused with the residual addition before it and the token shift after it.

    x = dropout(x + delta)
    x̃ₜ = layer_norm(xₜ)
    lerpₜ = μ ⊙ x̃ₜ + (1 − μ) ⊙ x̃ₜ₋₁     for each μ in `mus`
    """

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(
        self,
        residual: Residual,
        mus: Callable[[], Sequence[Tensor]],
        projections: Sequence[Callable[[Tensor], Any]],
        state: LayerState,
        context: ForwardContext,
    ) -> tuple[Tensor, list[Any], Tensor]:
        """(x, each lerp through its projection, the last token's x̃ as the next `shift`).

        The projections run in here, so that they need not save the lerps for backward.
        """
        op, backend = catalogue.token_shift(len(projections), context.dtype), context.backend
        params = context.constant(
            self, "params", lambda: stack_params(residual.x, self.weight, self.bias, *mus())
        )
        shift = state.get("shift")
        (x, *lerps), new_shift = backend.add_norm_token_shift(op, params, residual, shift)
        # They are recomputed from x, which is saved anyway. A lone one is not worth that pass.
        recomputes = context.recompute_lerps and len(lerps) > (2 if context.saves_pairs else 1)
        unsaved = recompute_in_backward(lerps, partial(backend.some_lerps, op, params, x, shift))
        with unsaved if recomputes else nullcontext():
            outputs = [project(lerp) for project, lerp in zip(projections, lerps, strict=True)]
        return x, outputs, new_shift


class GroupNormParams(nn.Module):
    """The weights of `ln_x`, the group norm over each head. A fused op applies them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = empty_parameter(width), nn.Parameter(torch.zeros(width))

    def forward(self, dtype_of: Tensor, *others: Tensor) -> Tensor:
        """Stack that op's parameters. As a `forward`, it has ZeRO-3 gather weight and bias."""
        return stack_params(dtype_of, self.weight, self.bias, *others)


class MultiHeadTimeMix(nn.Module):
    """What the time mixes of RWKV-5, 6 and 7 have in common: a matrix state for each head."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.head_size = spec.head_size
        self.receptance = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.key = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.value = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.output = nn.Linear(spec.n_att, spec.n_embd, bias=False)
        self.ln_x = GroupNormParams(spec.n_att)
        self.time_state: nn.Parameter | None
        self.register_parameter("time_state", None)
        if spec.tuned_state:
            self.add_initial_state()

    def add_initial_state(self) -> nn.Parameter:
        """Shaped (heads, value, key), as upstream stores it."""
        if self.time_state is None:
            heads = len(self.ln_x.bias) // self.head_size
            self.time_state = nn.Parameter(
                self.ln_x.bias.new_zeros(heads, self.head_size, self.head_size)
            )
        return self.time_state

    def _wkv(
        self,
        name: str,
        w0: Tensor,
        inputs: list[Tensor],
        state: LayerState,
        context: ForwardContext,
    ) -> tuple[Tensor, Tensor]:
        op, wkv_state = catalogue.multihead_op(name, self.head_size), state.get("wkv")
        if wkv_state is None and self.time_state is not None:
            # From upstream's layout to the kernels' (key, heads × value).
            initial = self.time_state.permute(2, 0, 1).flatten(1).to(w0.dtype, copy=True)
            wkv_state = initial.expand(context.backend.sequences_in(op, inputs[0])[0], -1, -1)
        return context.backend.run(op, w0, *inputs, state=wkv_state)

    def _fused(self, name: str, context: ForwardContext, *inputs: Tensor) -> Any:
        """An op that works on each head of each token by itself."""
        return context.backend.run(catalogue.multihead_op(name, self.head_size), *inputs)[0]

    def init_weights(self, layer: int, spec: ModelSpec) -> None:
        for linear, gain in ((self.receptance, 1.0), (self.key, 0.1), (self.value, 1.0)):
            init_orthogonal(linear.weight, gain)
        self.ln_x.weight.fill_(((layer + 1) / spec.n_layer) ** 0.7)


def stack_params(dtype_of: Tensor, *rows: Tensor) -> Tensor:
    """Per-channel parameters as the rows of the one tensor that a fused op takes."""
    if all(map(_are_adjacent, rows, rows[1:])) and all(map(Tensor.is_contiguous, rows)):
        return _AdjacentStack.apply(*rows).to(dtype_of.dtype)
    return torch.stack([row.flatten() for row in rows]).to(dtype_of.dtype)


def _are_adjacent(first: Tensor, second: Tensor) -> bool:
    """As they may be in an engine's flat parameter."""
    return (
        first.data_ptr() + first.nbytes == second.data_ptr()
        and first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()
        and (first.dtype, first.numel()) == (second.dtype, second.numel())
    )


class _AdjacentStack(torch.autograd.Function):
    """`torch.stack` as a view, for rows that lie end to end in memory."""

    @staticmethod
    def forward(ctx: Any, *rows: Tensor) -> Tensor:
        ctx.shapes, width = [row.shape for row in rows], rows[0].numel()
        return rows[0].detach().as_strided((len(rows), width), (width, 1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(map(Tensor.view, grad.contiguous().unbind(), ctx.shapes))


def empty_parameter(*shape: int) -> nn.Parameter:
    return nn.Parameter(torch.empty(shape))


def shift_parameter(spec: ModelSpec) -> nn.Parameter:
    return empty_parameter(1, 1, spec.n_embd)


def channel_ramp(spec: ModelSpec, power: float) -> Tensor:
    return (torch.arange(spec.n_embd) / spec.n_embd) ** power


@torch.no_grad()
def init_orthogonal(weight: Tensor, gain: float = 1.0) -> None:
    """`nn.init.orthogonal_`, with RWKV-LM's larger gain for a layer that widens."""
    rows, columns = weight.shape
    gain *= math.sqrt(max(1.0, rows / columns))
    oblong = max(rows, columns) >= 3 * min(rows, columns)
    if oblong and weight.numel() >= LARGE_MATRIX:
        # QR by Cholesky is twice as fast, and no less exact here: a random matrix this oblong has
        # a condition number under 4.
        weight.normal_()
        tall = weight if rows > columns else weight.T
        triangle = torch.linalg.cholesky(tall.T @ tall, upper=True)
        torch.linalg.solve_triangular(triangle, tall, upper=True, left=False, out=tall)
        weight.mul_(gain)
    else:
        nn.init.orthogonal_(weight, gain)
