"""Count the spikes of a SpikeGPT."""

import functools
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.models import rwkv4
from rwkvtrain.models.interface import Model


class SpikeCounter:
    """Set `counted`, shaped like the tokens, before each call of the model."""

    def __init__(self, model: Model) -> None:
        kinds = rwkv4.TimeMix, rwkv4.ChannelMix
        mixers = [m for m in model.modules() if isinstance(m, kinds) and m.spiking]
        self.counted = torch.tensor(True)
        self._totals: list[Tensor | int] = [0] * len(mixers)
        for index, mixer in enumerate(mixers):
            mixer.register_forward_hook(functools.partial(self._count, index))

    def totals(self) -> list[int]:
        """For each block: after its first mixer, then after its second."""
        return [int(total) for total in self._totals]

    def _count(self, index: int, _: object, inputs: tuple[Any, ...], outputs: Any) -> None:
        fired = outputs[0] - inputs[0] > 0.5  # the kernel has added them to the stream already
        self._totals[index] += (fired.sum(-1) * self.counted).sum()
