"""A step's batches as tensors, made on another thread while the step before it runs."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from rwkvtrain.data.rows import collate
from rwkvtrain.data.sampler import Sampler


@dataclass(frozen=True)
class StepData:
    batches: list[tuple[Tensor, Tensor]]  # this process's inputs and targets
    # Over all processes:
    tokens: int
    scored: int


class Feed(ThreadPoolExecutor):
    def __init__(self, sampler: Sampler, device: torch.device) -> None:
        # Pinning on a thread that has chosen no card would open a context on card 0.
        choose_card = (lambda: torch.cuda.set_device(device)) if device.type == "cuda" else None
        super().__init__(1, initializer=choose_card)
        self._sampler, self._pinned = sampler, device.type == "cuda"
        self._ahead: dict[int, Future[StepData]] = {}

    def take(self, position: int) -> StepData:
        """The step that starts at `position` of the data order."""
        wanted = self._ahead.get(position) or self.submit(self._make, position)
        following = position + self._sampler.global_batch
        self._ahead = {following: self.submit(self._make, following)}
        return wanted.result()

    def _make(self, position: int) -> StepData:
        batches = []
        for rows in self._sampler.batches(position):
            inputs, targets = map(torch.from_numpy, collate(rows))
            if self._pinned:
                inputs, targets = inputs.pin_memory(), targets.pin_memory()
            batches.append((inputs, targets))
        tokens, scored = self._sampler.count(position)
        return StepData(batches, tokens=tokens, scored=scored)
