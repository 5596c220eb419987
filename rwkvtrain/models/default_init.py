"""Build layers without torch's initialisation, for a model that overwrites all their weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

_NORMAL_BATCH = 16  # torch makes normal numbers in batches, and draws a ragged last one again
_PAIRS_AT_ONCE = 1 << 16


@contextmanager
def skipped() -> Iterator[None]:
    """Leave `nn.Linear` and `nn.Embedding` unfilled.

    The generator still ends where filling them would leave it, so a seed keeps its weights.
    """
    with _CountingDraws() as counter:
        yield
    _discard(counter.draws)


class _CountingDraws(TorchFunctionMode):
    draws = 0  # of 32 bits each

    def __torch_function__(
        self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func not in (nn.init.kaiming_uniform_, nn.init.normal_):
            return func(*args, **kwargs or {})
        weight = kwargs["tensor"]
        if weight.numel() < _NORMAL_BATCH or weight.dtype != torch.float32:  # drawn in other ways
            return func(*args, **kwargs)
        self.draws += weight.numel()
        if func is nn.init.normal_ and weight.numel() % _NORMAL_BATCH:
            self.draws += _NORMAL_BATCH
        return weight


def _discard(draws: int) -> None:
    """torch's generator cannot jump ahead. Whole 64-bit words are the fastest way through it."""
    pairs, odd = divmod(draws, 2)
    scratch = torch.empty(_PAIRS_AT_ONCE, dtype=torch.int64)
    for done in range(0, pairs, _PAIRS_AT_ONCE):
        scratch[: pairs - done].random_(-(2**63), None)
    torch.rand(odd, dtype=torch.float32)
