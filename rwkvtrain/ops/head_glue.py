"""The autograd glue of the kernels in `cuda/shared`, which work head by head. They all take:

    forward    table, inputs, outputs
    backward   table, inputs, gradients of the outputs, of the table (per run), of the inputs

A recurrence's inputs end with its state and RWKV-7's `erased`, its outputs with the new state,
and the gradients of its outputs with scratch memory.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rwkvtrain.ops.catalogue import Op
from rwkvtrain.ops.compiled import CompiledBackend


def per_token(
    backend: CompiledBackend, op: Op, inputs: Sequence[Tensor], state: None
) -> tuple[Any, None]:
    outputs = _PerToken.apply(backend, op, *inputs)
    return outputs if op.outputs > 1 else outputs[0], None


@dataclass(frozen=True)
class Recurrence:
    anchor_every: int  # steps between the states that backward holds; see cuda/shared/recurrence.h
    erases: bool = False  # forward then keeps what it erased at each token

    def __call__(
        self, backend: CompiledBackend, op: Op, inputs: Sequence[Tensor], state: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        state = op.empty_state(inputs[-1]) if state is None else state
        return _Recurrence.apply(backend, op, self, state, *inputs)


DECAYING = Recurrence(anchor_every=8)
# RWKV-7's decay has a far gentler slope, so it magnifies rounding errors less.
ERASING = Recurrence(anchor_every=32, erases=True)
DEFINES = {"DECAYING_ANCHORS": DECAYING.anchor_every, "ERASING_ANCHORS": ERASING.anchor_every}


class _PerToken(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, backend: CompiledBackend, op: Op, *inputs: Tensor) -> tuple[Tensor, ...]:
        table, *sequences = backend.converted(op.kinds, inputs)
        like = sequences[-1]
        outputs = [torch.empty_like(like) for _ in range(op.outputs)]
        backend.launch(op, "forward", like, [table, sequences, outputs])
        ctx.backend, ctx.op = backend, op
        ctx.save_for_backward(*inputs)
        return tuple(output.to(inputs[-1].dtype) for output in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        backend, op = ctx.backend, ctx.op
        table, *sequences = backend.converted(op.kinds, ctx.saved_tensors)
        like = sequences[-1]
        batch, time, _ = like.shape
        given = [grad.to(like.dtype).contiguous() for grad in grads]
        per_run = table.new_empty(batch * math.ceil(time / backend.mix_rows), *table.shape)
        gradients = [torch.empty_like(sequence) for sequence in sequences]
        backend.launch(op, "backward", like, [table, sequences, given, per_run, gradients])
        return None, None, per_run.sum(0), *gradients


class _Recurrence(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, backend: CompiledBackend, op: Op, how: Recurrence, state: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, Tensor]:
        table, *sequences = backend.converted(op.kinds, inputs)
        like, first = sequences[-1], state.float().contiguous()
        output, last = torch.empty_like(like, dtype=torch.float32), torch.empty_like(first)
        erased = [torch.empty_like(output)] if how.erases else []
        backend.launch(op, "forward", like, [table, [*sequences, first, *erased], [output, last]])
        ctx.backend, ctx.op, ctx.anchor_every = backend, op, how.anchor_every
        ctx.save_for_backward(*inputs, state, *erased)
        return output, last

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        backend, op, kept = ctx.backend, ctx.op, ctx.saved_tensors
        table, *sequences = backend.converted(op.kinds, kept[: len(op.inputs)])
        state, *erased = kept[len(op.inputs) :]
        like, first = sequences[-1], state.float().contiguous()
        batch, time, channels = like.shape
        given = [grad.float().contiguous() for grad in grads]
        between_passes = [torch.empty_like(given[0]) for _ in range(3)]
        anchors = table.new_empty(batch, math.ceil(time / ctx.anchor_every), op.size, channels)
        per_row = table.new_empty(batch, *table.shape)
        gradients, grad_first = [torch.empty_like(x) for x in sequences], torch.empty_like(first)
        arguments = [
            table,
            [*sequences, first, *erased],
            [*given, *between_passes, anchors],
            per_row,
            [*gradients, grad_first],
        ]
        backend.launch(op, "backward", like, arguments)
        return None, None, None, grad_first, per_row.sum(0), *gradients
