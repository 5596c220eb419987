"""The autograd glue of the kernels that work channel by channel.

A kernel takes the shape, then:

    forward    [state, saved], inputs, output
    backward   [gradient of the state, saved], inputs, gradient of the output, gradients

Only ops with a state have the first two, and update the first in place. The residual stream
passes its gradient straight through, so backward leaves it out. Gradients of parameters come per
batch row. `mix` and `dropout` have arguments of their own.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rwkvtrain.ops import reference
from rwkvtrain.ops.catalogue import DROPOUT, Kind, Op
from rwkvtrain.ops.compiled import CompiledBackend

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


def mix(backend: CompiledBackend, op: Op, inputs: Sequence[Tensor], state: Tensor | None) -> Result:
    *outputs, state = _Mix.apply(backend, op, state, *inputs)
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
            state = op.empty_state(like) if state is None else _float_copy(state)
            carried = [state, state.new_empty(backend.saved_shape(op, state, like.shape[1]))]
        backend.launch(op, "forward", like, [*carried, *arguments, output])
        if ctx.adds_to_stream:
            kept = inputs[1:]
        else:
            output = output.to(inputs[-1].dtype)
            kept = (output,) if keeps_output else inputs
        ctx.save_for_backward(*carried[1:], *kept)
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
        grad = _gradient(grad, like, like.shape, grad_type)
        if op.state_rows:
            if grad_state is None:
                grad_state = kept[0].new_zeros(batch, op.state_rows, channels)
            else:
                grad_state = _float_copy(grad_state)
            carried = [grad_state, kept[0]]
        parameters = kinds.count(Kind.PARAMETER)
        per_row = like.new_zeros((parameters, batch, channels), dtype=torch.float32)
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
        ctx: Any, backend: CompiledBackend, op: Op, shift: Tensor | None, table: Tensor, x: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.op, ctx.has_state = backend, op, shift is not None
        assert op.output_type
        shift = op.empty_state(x) if shift is None else shift
        shift, table, stream = (tensor.float().contiguous() for tensor in (shift, table, x))
        element = backend.element_type(op.output_type)
        mixed = [torch.empty_like(stream, dtype=element) for _ in range(op.size)]
        last, moments = torch.empty_like(shift), stream.new_empty(*x.shape[:2], 2)
        backend.launch(op, "forward", mixed[0], [shift, table, stream, mixed, last, moments])
        ctx.save_for_backward(shift, table, stream, moments)
        return x, *(tensor.to(op.output_type) for tensor in mixed), last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Any, ...]:
        shift, table, x, moments = ctx.saved_tensors
        backend, op = ctx.backend, ctx.op
        element = backend.element_type(op.output_type)
        mixed = [_gradient(grad, x, x.shape, element) for grad in grads[1:-1]]
        stream = _gradient(grads[0], x, x.shape, x.dtype)
        last = _gradient(grads[-1], x, shift.shape, x.dtype)
        grad_shift, grad_x = torch.empty_like(shift), torch.empty_like(x)
        parts = x.new_empty(len(x) * math.ceil(x.shape[1] / backend.mix_rows), *table.shape)
        arguments = [shift, table, x, moments, stream, mixed, last, grad_shift, parts, grad_x]
        backend.launch(op, "backward", mixed[0], arguments)
        return None, None, grad_shift if ctx.has_state else None, parts.sum(0), grad_x


class _Dropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: CompiledBackend, x: Tensor, rate: float, seed: Tensor) -> Tensor:
        ctx.backend, ctx.mask = backend, (rate, seed)
        output = torch.empty_like(x := x.float().contiguous())
        mask = seed, reference.drop_below(rate), 1 / (1 - rate)
        backend.launch(DROPOUT, "forward", x, [x, output, *mask])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, _Dropout.apply(ctx.backend, grad, *ctx.mask), None, None


def _gradient(grad: Tensor | None, like: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return like.new_zeros(shape, dtype=dtype) if grad is None else grad.to(dtype).contiguous()


def _float_copy(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
