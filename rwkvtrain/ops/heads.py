"""The autograd glue of the kernels in `cuda/heads`. They all take:

    forward    table, inputs, outputs
    backward   table, inputs, gradients of the outputs, of the table (per run), of the inputs

A recurrence's inputs end with its state and RWKV-7's `erased`, its outputs with the new state,
and the gradients of its outputs with scratch memory.
"""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from rwkvtrain.ops.catalogue import Kind, Op

ANCHOR_EVERY = 8


class HeadKernel(torch.autograd.Function):
    """`apply(backend, op, table, *sequences[, state])`."""

    @staticmethod
    def forward(ctx: Any, backend: Any, op: Op, *inputs: Tensor) -> tuple[Tensor, ...]:
        table, *arguments = _converted(backend, op, inputs)
        like, erased = arguments[1], []
        if op.state_rows:
            outputs = [torch.empty_like(x, dtype=torch.float32) for x in (like, arguments[-1])]
            erased = [torch.empty_like(outputs[0])] if op.name == "wkv7" else []
        else:
            outputs = [torch.empty_like(like) for _ in range(op.outputs)]
        backend.launch(op, "forward", like, [table, arguments + erased, outputs])
        ctx.backend, ctx.op, ctx.count = backend, op, len(inputs)
        ctx.save_for_backward(*inputs, *erased)
        return tuple(y if op.state_rows else y.to(inputs[2].dtype) for y in outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        backend, op, kept = ctx.backend, ctx.op, ctx.saved_tensors
        table, *arguments = _converted(backend, op, kept[: ctx.count])
        like = arguments[1]
        batch, time, channels = like.shape
        given = [g.to(table.dtype if op.state_rows else like.dtype).contiguous() for g in grads]
        if op.state_rows:
            # As SPACING in cuda/heads/recurrence.h.
            spacing = 4 * ANCHOR_EVERY if op.name == "wkv7" else ANCHOR_EVERY
            anchors = table.new_empty(batch, math.ceil(time / spacing), op.size, channels)
            given += [*(torch.empty_like(given[0]) for _ in range(3)), anchors]
        runs = 1 if op.state_rows else math.ceil(time / backend.mix_rows)
        parts = table.new_empty(batch * runs, *table.shape)
        gradients = [torch.empty_like(tensor) for tensor in arguments]
        arguments += kept[ctx.count :]
        backend.launch(op, "backward", like, [table, arguments, given, parts, gradients])
        return None, None, parts.sum(0), *gradients


def _converted(backend: Any, op: Op, inputs: tuple[Tensor, ...]) -> list[Tensor]:
    element = backend.element_type(inputs[2].dtype)
    dtypes = [element if kind is Kind.SEQUENCE else torch.float32 for kind in op.inputs]
    dtypes += [torch.float32] * bool(op.state_rows)
    return [tensor.to(dtype).contiguous() for tensor, dtype in zip(inputs, dtypes, strict=True)]
