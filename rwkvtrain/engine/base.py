"""One training step, the same for one process, DDP and ZeRO."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rwkvtrain.data.rows import Row
from rwkvtrain.engine.feed import StepData
from rwkvtrain.engine.flat import Slot
from rwkvtrain.engine.optimizers import Groups, Optimizer
from rwkvtrain.engine.placement import Placed
from rwkvtrain.engine.rendezvous import World
from rwkvtrain.engine.stopwatch import Stopwatch
from rwkvtrain.engine.trainee import Trainee
from rwkvtrain.models.loss import Objective


@dataclass(frozen=True)
class StepResult:
    """Over the global batch."""

    loss: float
    tokens: int
    grad_norm: float
    compute_seconds: float  # of this process, by its device's clock
    launch_seconds: float | None  # how long the host took to hand a GPU that work
    stop_votes: list[str]  # the reasons to save or stop that any process has

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class LossScale:
    scale: float
    good_steps: int  # since the last overflow
    hysteresis: int = 1

    def gave_way(self, later: "LossScale | None") -> bool:
        """Whether an overflow has moved the scale towards a useful lower value."""
        if later is None or later.scale < 1:
            return False
        return (later.scale, later.hysteresis) < (self.scale, self.hysteresis)


class Engine(ABC):
    """Every process must call the same methods in the same order."""

    description: str
    _wrapped: nn.Module
    optimizer: Optimizer
    trainee: Trainee
    stage = 0  # of ZeRO

    def __init__(self, accelerator: Any, world: World, objective: Objective) -> None:
        self._accelerator, self.world = accelerator, world
        self.device: torch.device = accelerator.device
        self._stopwatch = Stopwatch(self.device)
        self._objective = objective.train()
        self.calls_finished = 0  # stands still while this process waits for another
        self.slots = {
            name: Slot(weight, 0, weight.shape)
            for name, weight in objective.model.trained().items()
        }
        self.shapes = {name: tuple(slot.shape) for name, slot in self.slots.items()}

    def _adopt(self, placed: Placed) -> Groups:
        self.trainee = placed.trainee
        self.slots |= self.trainee.slots
        return placed.groups

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Those that the optimizer steps, in the model's order."""
        return list(dict.fromkeys(slot.parameter for slot in self.slots.values()))

    def train_step(
        self, data: StepData, lr: float, stop_votes: Callable[[], Mapping[str, bool]] = dict
    ) -> StepResult:
        """Waits for the device once, at the end, and learns then what any process votes for."""
        self.optimizer.set_rate(lr)
        self._set_training(True)
        entropy, norm = self.device_step(data)

        own_votes = stop_votes()
        totals = torch.tensor([0, *own_votes.values()]).double().to(self.device, non_blocking=True)
        totals[0] = entropy
        if self.world.size > 1:
            dist.all_reduce(totals)
        grad_norm, nats, *votes = torch.cat([norm.to(totals).view(1), totals]).tolist()
        self.calls_finished += 1
        self._after_step(skipped=not math.isfinite(grad_norm))
        elapsed = self._stopwatch.take()
        return StepResult(
            loss=nats / max(1, data.scored),
            tokens=data.tokens,
            grad_norm=grad_norm,
            compute_seconds=elapsed.device,
            launch_seconds=elapsed.host if self.device.type == "cuda" else None,
            stop_votes=[reason for reason, count in zip(own_votes, votes, strict=True) if count],
        )

    def device_step(self, data: StepData) -> tuple[Tensor, Tensor]:
        """All the device's work: forward, backward, clipping and the update. Nothing is read back.

        Gives this process's summed cross-entropy, and the gradient's norm.
        """
        # Each scored token of the step weighs the same. The engine averages over batches and
        # processes, which this undoes.
        turns, share = len(data.batches), self.world.size / max(1, data.scored)
        loss_scale = self.loss_scale()
        expected_gradient = share * loss_scale.scale if loss_scale else share
        entropies = []
        for inputs, targets in data.batches:
            with self._accelerator.accumulate(self._wrapped):
                self._stopwatch.start()
                loss, entropy = self._forward(inputs, targets, expected_gradient)
                self._backward(loss * (share * turns))
            entropies.append(entropy)
        norm = self._update()
        self.trainee.refresh()
        return torch.stack(entropies).sum(), norm

    @torch.no_grad()
    def entropy(self, batch: Row) -> Tensor:
        """The summed cross-entropy of this process's batch."""
        self._set_training(False)
        inputs, targets = map(torch.from_numpy, batch)
        entropy = self._forward(inputs, targets)[1]
        self.calls_finished += 1
        return entropy

    def total(self, *numbers: float) -> list[float]:
        """Each number summed over all processes."""
        if self.world.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def wait_for_all(self) -> None:
        self.total(0)

    def _set_training(self, training: bool) -> None:
        if self._objective.training != training:  # DeepSpeed's own flag never changes
            self._wrapped.train(training)

    def _time_compute(self) -> None:
        """Compute is from forward until the first layer has its gradient, and the optimizer."""
        # Backward ends with the first two: the embedding, or the first pair of an adapter.
        for parameter in self.parameters[:2]:
            parameter.register_hook(self._stopwatch.stop)
        self.optimizer.inner.register_step_pre_hook(self._stopwatch.start)
        self.optimizer.inner.register_step_post_hook(self._stopwatch.stop)

    def _forward(
        self, inputs: Tensor, targets: Tensor, scale: float = 1.0
    ) -> tuple[Tensor, Tensor]:
        batch = (tensor.to(self.device, non_blocking=True) for tensor in (inputs, targets))
        return self._wrapped(*batch, scale)

    def _backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    @abstractmethod
    def _update(self) -> Tensor:
        """Finish the step, and return the gradient's norm; it is not finite if it was skipped."""

    def _after_step(self, skipped: bool) -> None:  # noqa: B027
        pass

    @abstractmethod
    def gather(self, name: str, moment: str | None = None) -> Tensor:
        """A parameter's whole fp32 master copy, or one of the optimizer's tensors for it."""

    @abstractmethod
    def restore_moments(self, updates: int, read: Callable[[str, str], Tensor]) -> None:
        """Set the optimizer's state after `updates` steps, from `read(name, moment)`."""

    @abstractmethod
    def loss_scale(self) -> LossScale | None: ...

    @abstractmethod
    def restore_loss_scale(self, saved: LossScale) -> None: ...

    def close(self) -> None:
        self.trainee.dissolve()
        self._accelerator.free_memory()
