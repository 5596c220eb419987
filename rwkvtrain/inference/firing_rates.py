"""Count the spikes of a SpikeGPT."""

import functools
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.models.interface import Model
from rwkvtrain.models.stack import Block


class SpikeCounter:
    """Set `counted`, shaped like the tokens, before each call of the model."""

    def __init__(self, model: Model) -> None:
        blocks = [m for m in model.modules() if isinstance(m, Block) and model.spec.spiking]
        pairs = [pair for b in blocks for pair in zip((b.ln1, b.ln2), b.mixers, strict=True)]
        self.counted = torch.tensor(True)
        self._totals: list[Tensor | int] = [0] * len(pairs)
        self._streams: list[Tensor] = []  # the one that the running mixer adds its spikes to
        for index, (norm, mixer) in enumerate(pairs):
            norm.register_forward_hook(lambda _, __, outputs: self._streams.append(outputs[0]))
            mixer.register_forward_hook(functools.partial(self._count, index))

    def totals(self) -> list[int]:
        """For each block: after its first mixer, then after its second."""
        return [int(total) for total in self._totals]

    def _count(self, index: int, _: object, __: object, outputs: Any) -> None:
        fired = outputs[0].x - self._streams.pop() > 0.5  # the kernel has added them already
        self._totals[index] += (fired.sum(-1) * self.counted).sum()
