"""Count the spikes of a SpikeGPT."""

import functools
import statistics
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from rwkvtrain.data.examples import IGNORE
from rwkvtrain.models.interface import Model
from rwkvtrain.models.stack import Block
from rwkvtrain.objectives.batch import Batch


class SpikeCounter(ExitStack):
    """It counts until it is closed. Run the model through `counted`."""

    def __init__(self, model: Model) -> None:
        super().__init__()
        blocks = [m for m in model.modules() if isinstance(m, Block) and model.spec.spiking]
        mixers = [mixer for block in blocks for mixer in block.mixers]
        self._model = model
        self._n_embd, self._loss_tokens = model.spec.n_embd, 0
        self._spikes: list[Tensor | int] = [0] * len(mixers)
        self._to_come: list[Tensor] = []  # for each layer, which tokens are scored
        for index, mixer in enumerate(mixers):
            self.enter_context(mixer.register_forward_hook(functools.partial(self._count, index)))

    def counted(self, batch: Batch, score: Callable[[], Tensor]) -> Tensor:
        """The result of `score`, which runs the model on the batch. Only scored tokens count."""
        if not self._spikes:
            return score()
        scored = batch.labels != IGNORE
        self._loss_tokens += int(scored.sum())
        before = list(self._spikes)
        while True:
            self._spikes = list(before)
            self._to_come = [scored] * len(before)
            widened = self._model.widened
            result = score()
            if self._model.widened == widened:  # otherwise, a pass that overflowed was counted
                return result

    def numbers(self) -> list[float]:
        """To add up over the ranks, for `rates`."""
        return [self._loss_tokens * self._n_embd, *map(int, self._spikes)]

    def _count(self, index: int, _: object, __: object, outputs: Any) -> None:
        fired = outputs[0].delta > 0
        length, scored = fired.shape[1], self._to_come[index].to(fired.device)
        # Segments take their turn. ZeRO-3 may pad them.
        scored = F.pad(scored, (0, max(0, length - scored.shape[1])))
        self._to_come[index] = scored[:, length:]
        self._spikes[index] = self._spikes[index] + (fired.sum(-1) * scored[:, :length]).sum()


def rates(numbers: Sequence[float]) -> dict[str, Any]:
    """The fraction of the neurons that fire: as a mean, and after each block's two mixers."""
    each = [spikes / numbers[0] for spikes in numbers[1:]]
    layers = [{"att": att, "ffn": ffn} for att, ffn in zip(each[::2], each[1::2], strict=True)]
    return {"mean": statistics.fmean(each), "layers": layers}


def as_scores(found: dict[str, Any]) -> dict[str, float]:
    """By their keys in metrics.jsonl, without the split."""
    return {"firing_rate": found["mean"]} | {
        f"firing_rate/{block}.{mixer}": rate
        for block, layer in enumerate(found["layers"])
        for mixer, rate in layer.items()
    }
