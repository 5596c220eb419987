"""A copy of a checkpoint's tensors in host memory, which training can move on from."""

from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

_FLOATS_IN_A_PAGE = 1024


class Snapshot:
    """One buffer serves every save: fresh pages cost several times as much as the copy."""

    def __init__(self, size_bytes: int) -> None:
        # From numpy, which asks for huge pages and keeps out of the pool that a step draws on.
        self._buffer = np.empty(size_bytes // 4, np.float32)

    def touch_pages(self) -> None:
        """Make the system hand the memory over now, instead of during the first copy."""
        self._buffer[::_FLOATS_IN_A_PAGE] = 0

    def take(self, tensors: Iterable[Tensor]) -> list[Tensor]:
        """The copies last until the next call."""
        copies, start = [], 0
        for tensor in tensors:
            end = start + tensor.numel()
            view = torch.from_numpy(self._buffer[start:end]).view(tensor.shape)
            copies.append(view.copy_(tensor))
            start = end
        return copies
