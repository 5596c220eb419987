"""The autograd glue of the kernels that work channel by channel.

A kernel takes the shape, then:

    forward    [first state, last state, saved], inputs, output
    backward   [gradients of the last state and the first, saved], inputs, gradient of the output,
               gradients

Only ops with a state have the first three. The very first is null where there is none, and no
buffer needs filling. The residual stream passes its gradient straight through, so backward leaves
it out. Gradients of parameters come per batch row. `mix` and `dropout` have arguments of their
own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rwkvtrain.ops import reference
from rwkvtrain.ops.catalogue import DROPOUT, Kind, Op
from rwkvtrain.ops.compiled import CompiledBackend, dense

Result = tuple[Any, Any]


def keeping_inputs(
    backend: CompiledBackend, op: Op, inputs: Sequence[Tensor], state: Tensor | None
) -> Result:
    return _Channelwise.apply(backend, op, False, state, *inputs)


def keeping_output(
    backend: CompiledBackend, op: Op, inputs: Sequence[Tensor], state: Tensor | None
) -> Result:
    """For an op whose backward needs only its output, which the next product keeps anyway."""
    return _Channelwise.apply(backend, op, True, state, *inputs)


def mix(
    backend: CompiledBackend,
    op: Op,
    inputs: Sequence[Tensor],
    state: Tensor | None,
    update: Tensor | None = None,
    rate: float = 0.0,
    seed: Tensor | None = None,
) -> Result:
    *outputs, state = _Mix.apply(backend, op, rate, seed, state, *inputs, update)
    return outputs, state


def dropout(backend: CompiledBackend, stream: Tensor, rate: float, seed: Tensor) -> Result:
    return _Dropout.apply(backend, stream, rate, seed), None


class _Channelwise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        backend: CompiledBackend,
        op: Op,
        keeps_output: bool,
        state: Tensor | None,
        *inputs: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.op, ctx.has_state = backend, op, state is not None
        ctx.adds_to_stream = op.kinds[0] is Kind.STREAM
        arguments = backend.converted(op.kinds, inputs)
        like, carried = arguments[-1], []
        output = torch.empty_like(arguments[0] if ctx.adds_to_stream else like)
        if op.state_rows:
            batch, time, channels = like.shape
            first = _optional(state, torch.float32)
            state = like.new_empty((batch, op.state_rows, channels), dtype=torch.float32)
            carried = [first, state, state.new_empty(backend.saved_shape(op, state, time))]
        backend.launch(op, "forward", like, [*carried, *arguments, output])
        if ctx.adds_to_stream:
            kept = inputs[1:]
        else:
            output = output.to(inputs[-1].dtype)
            kept = (output,) if keeps_output else inputs
        ctx.save_for_backward(*carried[2:], *kept)
        return output, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, grad_state: Tensor | None) -> tuple[Any, ...]:
        op, kept = ctx.op, ctx.saved_tensors
        kinds = op.kinds[1:] if ctx.adds_to_stream else op.kinds
        arguments = ctx.backend.converted(kinds, kept[-len(kinds) :])
        like, carried = arguments[-1], []
        batch, _, channels = like.shape
        grad_type = torch.float32 if ctx.adds_to_stream else like.dtype
        # No model uses a state without the output, so the kernels are spared that case.
        grad = torch.zeros_like(like, dtype=grad_type) if grad is None else dense(grad, grad_type)
        if op.state_rows:
            grad_last = _optional(grad_state, torch.float32)
            grad_state = kept[0].new_empty(batch, op.state_rows, channels)
            carried = [grad_last, grad_state, kept[0]]
        parameters = kinds.count(Kind.PARAMETER)
        per_row = like.new_empty((parameters, batch, channels), dtype=torch.float32)
        per_step = [torch.empty_like(tensor) for tensor in arguments[parameters:]]
        ctx.backend.launch(op, "backward", like, [*carried, *arguments, grad, *per_row, *per_step])
        gradients = [grad] if ctx.adds_to_stream else []
        if parameters:
            gradients += per_row.sum(1)
        return None, None, None, grad_state if ctx.has_state else None, *gradients, *per_step


class _Mix(torch.autograd.Function):
    """The stream is an output too, so that its two gradients are added inside the kernel."""

    @staticmethod
    def forward(
        ctx: Any,
        backend: CompiledBackend,
        op: Op,
        rate: float,
        seed: Tensor | None,
        shift: Tensor | None,
        table: Tensor,
        x: Tensor,
        update: Tensor | None,
    ) -> tuple[Tensor, ...]:
        assert op.output_type
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.op, ctx.mask = backend, op, _mask(rate, seed)
        ctx.has_update, element = update is not None, backend.element_type(op.output_type)
        shift, update = _optional(shift, torch.float32), _optional(update, element)
        table, base = dense(table, torch.float32), dense(x, torch.float32)
        batch, time, channels = base.shape
        settled = None if update is None and seed is None else torch.empty_like(base)
        mixed = [torch.empty_like(base, dtype=element) for _ in range(op.size)]
        last, moments = base.new_empty(batch, 1, channels), base.new_empty(batch, time, 2)
        arguments = [shift, table, base, update, *ctx.mask, settled, mixed, last, moments]
        backend.launch(op, "forward", mixed[0], arguments)
        ctx.save_for_backward(shift, table, base if settled is None else settled, moments)
        mixed = [dense(tensor, op.output_type) for tensor in mixed]
        return x if settled is None else settled, *mixed, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        shift, table, x, moments = ctx.saved_tensors
        backend, op = ctx.backend, ctx.op
        element = backend.element_type(op.output_type)
        mixed = [_optional(grad, element) for grad in grads[1:-1]]
        given = _optional(grads[0], x.dtype), mixed, _optional(grads[-1], x.dtype)
        grad_shift = None if shift is None else torch.empty_like(shift)
        parts = x.new_empty(len(x) * math.ceil(x.shape[1] / backend.mix_rows), *table.shape)
        grad_x = torch.empty_like(x)
        # The update has the stream's gradient, which the kernel narrows where the types differ.
        narrows = ctx.has_update and element != x.dtype
        narrowed = torch.empty_like(x, dtype=element) if narrows else None
        wanted = grad_shift, parts, grad_x, narrowed
        like = torch.empty_like(x, dtype=element) if mixed[0] is None else mixed[0]
        backend.launch(op, "backward", like, [shift, table, x, moments, *ctx.mask, *given, *wanted])
        grad_update = grad_x if ctx.has_update and not narrows else narrowed
        return None, None, None, None, grad_shift, parts.sum(0), grad_x, grad_update


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: CompiledBackend, x: Tensor, rate: float, seed: Tensor) -> Tensor:
        ctx.backend, ctx.mask = backend, (rate, seed)
        output = torch.empty_like(x := x.float().contiguous())
        backend.launch(DROPOUT, "forward", x, [x, output, *_mask(rate, seed)])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, _Dropout.apply(ctx.backend, grad, *ctx.mask), None, None


def _mask(rate: float, seed: Tensor | None) -> tuple[Tensor | None, int, float]:
    return seed, reference.drop_below(rate), 1 / (1 - rate)


def _optional(tensor: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """Kernels take a null pointer for zeros, or for the state at the start of a text."""
    return None if tensor is None else dense(tensor, dtype)
