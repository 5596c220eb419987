"""Let autograd forget tensors that are cheaper to make again than to keep."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor


@contextmanager
def recompute_in_backward(
    tensors: Sequence[Tensor], recompute: Callable[[], Sequence[Tensor]]
) -> Iterator[None]:
    """Operations in the block save no view of `tensors`; backward gets them from `recompute`."""
    indices = {tensor.untyped_storage().data_ptr(): index for index, tensor in enumerate(tensors)}
    recomputed: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> Any:
        if (index := indices.get(tensor.untyped_storage().data_ptr())) is not None:
            return index, tensor.size(), tensor.stride(), tensor.storage_offset()
        # A saved output would otherwise hold its own graph alive.
        return tensor if tensor.grad_fn is None else tensor.detach()

    def unpack(packed: Any) -> Tensor:
        if isinstance(packed, Tensor):
            return packed
        index, *layout = packed
        if index not in recomputed:
            with torch.no_grad():
                recomputed.update(enumerate(recompute()))
        return recomputed.pop(index).as_strided(*layout)

    with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
        yield
