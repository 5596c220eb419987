"""The autograd glue that the compiled backends share.

A kernel takes a `Shape`, then:

    forward    [state, saved], inputs, output
    backward   [gradient of the state, saved], inputs, gradient of the output, gradients

Only ops with a state have the first two, and update the first in place. The residual stream
passes its gradient straight through, so backward leaves it out. Gradients of parameters come per
batch row. `mix`, `dropout` and `cross_entropy` have arguments of their own.
"""

import ctypes
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rwkvtrain.ops import reference
from rwkvtrain.ops.backend import Backend
from rwkvtrain.ops.catalogue import CROSS_ENTROPY, DROPOUT, SQUARED_RELU, Kind, Op
from rwkvtrain.ops.heads import HeadKernel

MOST_POINTERS = 10
Argument = Tensor | Sequence[Tensor] | int | float


class CompiledBackend(Backend, ABC):
    device: torch.device
    mix_rows: int  # time steps whose parameter gradients one task of `mix` adds up

    @abstractmethod
    def element_type(self, dtype: torch.dtype) -> torch.dtype:
        """The type in which the kernels take sequences that arrive as `dtype`."""

    @abstractmethod
    def saved_shape(self, op: Op, state: Tensor, time: int) -> tuple[int, ...]:
        """The buffer of states that forward leaves for backward."""

    @abstractmethod
    def launch(self, op: Op, direction: str, sequence: Tensor, arguments: list[Any]) -> None:
        """Run a kernel over all of time. `sequence` gives the shape and the element type."""

    def run(self, op: Op, *inputs: Tensor, state: Tensor | None = None) -> tuple[Any, Any]:
        self._check(op, inputs, state)
        if op.name == "mix":
            *outputs, state = _Mix.apply(self, op, state, *inputs)
            return outputs, state
        if op.source != "heads":
            return _Kernel.apply(self, op, state, *inputs)
        if op.state_rows:
            state = op.empty_state(inputs[-1]) if state is None else state
            return HeadKernel.apply(self, op, *inputs, state)
        outputs = HeadKernel.apply(self, op, *inputs)
        return outputs if op.outputs > 1 else outputs[0], None

    def dropout(self, stream: Tensor, rate: float, seed: int) -> Tensor:
        self._check(DROPOUT, [stream], None)
        return _Dropout.apply(self, stream, rate, seed)

    def cross_entropy(
        self, logits: Tensor, targets: Tensor, vocab_size: int, penalty: float, scale: float
    ) -> Tensor:
        if targets.shape != logits.shape[:1] or not 0 < vocab_size <= logits.shape[1]:
            raise ValueError("cross_entropy needs a target for each row, and vocab_size columns")
        rows = logits.to(self.element_type(logits.dtype)).contiguous()
        results = rows.new_empty((len(rows), 2), dtype=torch.float32)
        wanted = targets.to(self.device, torch.int64).contiguous()
        arguments = [rows, wanted, results, vocab_size, float(penalty), float(scale)]
        self.launch(CROSS_ENTROPY, "forward", rows[None], arguments)
        if rows is not logits and scale:
            logits.copy_(rows)
        return results

    def _check(self, op: Op, inputs: Sequence[Tensor], state: Tensor | None) -> None:
        # Kernels take raw pointers, so a wrong shape would read foreign memory.
        batch, time, channels = inputs[-1].shape
        shapes, tensors = op.shapes(batch, time, channels), list(inputs)
        if state is not None:
            shapes.append((batch, op.state_rows, channels))
            tensors.append(state)
        found = [tuple(tensor.shape) for tensor in tensors]
        if found != shapes or not batch * time * channels:
            raise ValueError(f"{op.name} needs non-empty tensors shaped {shapes}, got {found}")
        if op.source == "heads" and channels % op.size:
            raise ValueError(f"{op.name} needs whole heads of {op.size}, not {channels} channels")
        if any(tensor.device != self.device for tensor in tensors):
            raise ValueError(f"{op.name} needs all its tensors on {self.device}")


def as_c(argument: Argument) -> Any:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int | float):
        return ctypes.c_int(argument) if isinstance(argument, int) else ctypes.c_float(argument)
    return (ctypes.c_void_p * MOST_POINTERS)(*(tensor.data_ptr() for tensor in argument))


class _Kernel(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: CompiledBackend, op: Op, state: Tensor | None, *inputs: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        ctx.set_materialize_grads(False)
        ctx.backend, ctx.op, ctx.has_state = backend, op, state is not None
        ctx.adds = op.inputs[0] is Kind.STREAM
        arguments = _converted(backend, op.inputs, inputs)
        like, carried = arguments[-1], []
        output = torch.empty_like(arguments[0] if ctx.adds else like)
        if op.state_rows:
            state = op.empty_state(like) if state is None else _float_copy(state)
            carried = [state, state.new_empty(backend.saved_shape(op, state, like.shape[1]))]
        backend.launch(op, "forward", like, [*carried, *arguments, output])
        output = output if ctx.adds else output.to(inputs[-1].dtype)
        # The next matrix product keeps the square anyway, and its root is all that backward needs.
        kept = [output] if op is SQUARED_RELU else inputs[ctx.adds :]
        ctx.save_for_backward(*carried[1:], *kept)
        return output, state

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor | None, grad_state: Tensor | None) -> tuple[Any, ...]:
        op, kinds, kept = ctx.op, ctx.op.inputs[ctx.adds :], ctx.saved_tensors
        arguments = _converted(ctx.backend, kinds, kept[-len(kinds) :])
        like, carried = arguments[-1], []
        batch, _, channels = like.shape
        grad = _gradient(grad, like, like.shape, torch.float32 if ctx.adds else like.dtype)
        if op.state_rows:
            if grad_state is None:
                grad_state = kept[0].new_zeros(batch, op.state_rows, channels)
            else:
                grad_state = _float_copy(grad_state)
            carried = [grad_state, kept[0]]
        count = kinds.count(Kind.PARAMETER)
        per_row = like.new_zeros((count, batch, channels), dtype=torch.float32)
        per_step = [torch.empty_like(tensor) for tensor in arguments[count:]]
        ctx.backend.launch(op, "backward", like, [*carried, *arguments, grad, *per_row, *per_step])
        gradients = [*[grad] * ctx.adds, *(per_row.sum(1) if count else ()), *per_step]
        return None, None, grad_state if ctx.has_state else None, *gradients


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
    def forward(ctx: Any, backend: CompiledBackend, x: Tensor, rate: float, seed: int) -> Tensor:
        ctx.backend, ctx.mask = backend, (rate, seed)
        output = torch.empty_like(x := x.float().contiguous())
        mask = seed, reference.drop_below(rate), 1 / (1 - rate)
        backend.launch(DROPOUT, "forward", x, [x, output, *mask])
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None, None]:
        return None, _Dropout.apply(ctx.backend, grad, *ctx.mask), None, None


def _converted(
    backend: CompiledBackend, kinds: Sequence[Kind], inputs: Sequence[Tensor]
) -> list[Tensor]:
    element = backend.element_type(inputs[-1].dtype)
    return [
        tensor.to(element if kind is Kind.SEQUENCE else torch.float32).contiguous()
        for kind, tensor in zip(kinds, inputs, strict=True)
    ]


def _gradient(grad: Tensor | None, like: Tensor, shape: torch.Size, dtype: torch.dtype) -> Tensor:
    return like.new_zeros(shape, dtype=dtype) if grad is None else grad.to(dtype).contiguous()


def _float_copy(tensor: Tensor) -> Tensor:
    return tensor.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
