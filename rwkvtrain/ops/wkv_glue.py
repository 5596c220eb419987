"""The autograd glue of `cuda/wkv_tiled.cu`: one launch forward, and three backward."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.compiled import CompiledBackend, Glue
from rwkvtrain.ops.wkv_tiles import HEAD_SIZE, SPAN, TILED_BUILDS, choose_tiles, runs_in_tiles

_SEQUENCES = ("r", "k", "v", "w", "kk", "kk_a")  # RWKV-5 has the first three, and RWKV-6 four


@dataclass(frozen=True)
class Tiled:
    without_tiles: Glue

    def __call__(
        self, backend: CompiledBackend, op: Op, inputs: Sequence[Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if not runs_in_tiles(op.size, backend.arch):
            return self.without_tiles(backend, op, inputs, state)
        return _Tiled.apply(backend, op, torch.is_grad_enabled(), state, *inputs)


class _Tensors(NamedTuple):
    """The arguments of a pass. It gets only those that it uses, and null pointers for the rest."""

    params: Tensor
    inputs: Sequence[Tensor | None]  # these two are in the activations' type, all others in fp32
    grads: Sequence[Tensor | None] = ()
    first_state: Tensor | None = None  # None stands for zeros, in this and the next
    grad_last_state: Tensor | None = None
    end: Tensor | None = None  # where a pass by value leaves its matrix, if anywhere
    y: Tensor | None = None
    grad_y: Tensor | None = None
    sa: Tensor | None = None  # RWKV-7: −kk · S, as in RWKV-LM's kernel
    grad_sa: Tensor | None = None
    span_states: Tensor | None = None  # (borders, head, value, key); None without backward
    grad_span_states: Tensor | None = None
    # For the decay's gradient, from one pass by key to the other:
    decay_grad_terms: Tensor | None = None
    decay_grad_at_span_ends: Tensor | None = None  # (spans, 1, channels)
    grad_params: Tensor | None = None  # in the same shape


class _Tiled(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: CompiledBackend,
        op: Op,
        with_backward: bool,
        state: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor]:
        params, *activations = backend.as_kernel_inputs(op.kinds, inputs)
        like = activations[-1]
        batch, channels = backend.sequences_in(op, like)[0], like.shape[2]
        heads = channels // HEAD_SIZE
        tiles = choose_tiles(batch * heads, backend.sm_count, backend.arch)
        ctx.by_value, ctx.by_key = (TILED_BUILDS[op.name, tile].op for tile in tiles)

        y, first = params.new_empty(like.shape), _in_fp32(state)
        if backend.overwrites_states and first is not None:
            last = first.detach()  # each thread reads its own entries before it writes them
        else:
            last = params.new_empty(batch, HEAD_SIZE, channels)
        sa = torch.empty_like(y) if op.name == "wkv7" else None
        max_borders = (like.shape[:2].numel() - 1) // SPAN
        span_states_shape = max_borders, heads, HEAD_SIZE, HEAD_SIZE
        span_states = params.new_empty(span_states_shape) if with_backward else None
        tensors = _Tensors(
            params,
            activations,
            first_state=first,
            end=last,
            y=y,
            sa=sa,
            span_states=span_states,
        )
        backend.launch(ctx.by_value, "forward", like, list(tensors))

        ctx.backend, ctx.op = backend, op
        ctx.save_for_backward(state, span_states, sa, *inputs)
        ctx.set_materialize_grads(False)  # training seldom uses the last state
        return y, last

    @staticmethod
    @once_differentiable
    def backward(
        ctx: Any, grad_y: Tensor | None, grad_last: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        backend, (state, span_states, sa, *inputs) = ctx.backend, ctx.saved_tensors
        state_wants_grad, params_want_grad = ctx.needs_input_grad[3:5]
        params, *activations = backend.as_kernel_inputs(ctx.op.kinds, inputs)
        like = activations[-1]
        batch, channels = backend.sequences_in(ctx.op, like)[0], like.shape[2]

        grads = [torch.empty_like(x) for x in activations]
        grad_first = (
            backend.new_grad_buffer(batch, HEAD_SIZE, channels) if state_wants_grad else None
        )
        partial_grads = backend.new_grad_buffer(
            backend.num_slices(ctx.op, like, SPAN), *params.shape, needs_zeroing=params_want_grad
        )
        in_all = _Tensors(
            params,
            activations,
            grad_last_state=_in_fp32(grad_last),
            grad_y=params.new_zeros(like.shape) if grad_y is None else _in_fp32(grad_y),
            grad_sa=None if sa is None else torch.empty_like(sa),
            grad_span_states=torch.empty_like(span_states),
        )
        by_key = in_all._replace(
            sa=sa,
            decay_grad_terms=params.new_empty(like.shape),
            decay_grad_at_span_ends=torch.empty_like(partial_grads),
        )
        of_values = in_all._replace(
            inputs=_only(activations, "r", "k", "w", "kk", "kk_a"),
            grads=_only(grads, "v"),
            end=grad_first,
        )
        of_reads = by_key._replace(
            grads=_only(grads, "r", "kk"), first_state=_in_fp32(state), span_states=span_states
        )
        of_writes = by_key._replace(grads=_only(grads, "k", "w", "kk_a"), grad_params=partial_grads)
        # The directions are those in time.
        backend.launch(ctx.by_value, "backward", like, list(of_values))
        backend.launch(ctx.by_key, "forward", like, list(of_reads))
        backend.launch(ctx.by_key, "backward", like, list(of_writes))
        return (
            None,
            None,
            None,
            grad_first,
            partial_grads.sum(0) if params_want_grad else None,
            *grads,
        )


def _only(tensors: Sequence[Tensor], *names: str) -> list[Tensor | None]:
    named = zip(_SEQUENCES, tensors, strict=False)
    return [tensor if name in names else None for name, tensor in named]


def _in_fp32(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.float().contiguous()
