"""One training step, the same for one process, DDP and ZeRO."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from itertools import compress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rwkvtrain.config.settings import Settings
from rwkvtrain.data.rows import Row
from rwkvtrain.engine.feed import StepData
from rwkvtrain.engine.rendezvous import World
from rwkvtrain.engine.stopwatch import Stopwatch
from rwkvtrain.models.interface import Model
from rwkvtrain.models.loss import Objective

MOMENTS = ("exp_avg", "exp_avg_sq")
# These learn at a multiple of the rate, as upstream.
LR_SCALES = {"w0": 2.0}
LR_SCALES_FROM_SCRATCH = LR_SCALES | {"time_decay": 2.0, "time_first": 3.0}


@dataclass(frozen=True)
class StepResult:
    """Over the global batch."""

    loss: float
    tokens: int
    grad_norm: float
    compute_seconds: float  # of this process
    wishes: list[str]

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
    _optimizer: Any

    def __init__(self, accelerator: Any, world: World, objective: Objective) -> None:
        self._accelerator, self.world = accelerator, world
        self.device: torch.device = accelerator.device
        self._stopwatch = Stopwatch(self.device)
        self._objective = objective
        self.calls_finished = 0  # stands still while this process waits for another
        self.parameters = objective.model.trained()
        self.shapes = {name: tuple(value.shape) for name, value in self.parameters.items()}

    def train_step(
        self, data: StepData, lr: float, wishes: Callable[[], Mapping[str, bool]] = dict
    ) -> StepResult:
        """Waits for the device once, at the end, and learns then what any process `wishes`."""
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        # Each scored token of the step weighs the same. The engine averages over batches and
        # processes, which this undoes.
        turns, share = len(data.batches), self.world.size / max(1, data.scored)
        scale = self.loss_scale()
        entropies = []
        self._set_training(True)
        for batch in data.batches:
            with self._accelerator.accumulate(self._wrapped):
                self._stopwatch.start()
                loss, entropy = self._forward(*batch, share * (scale.scale if scale else 1))
                self._backward(loss * (share * turns))
            entropies.append(entropy)
        norm, own = self._update(), wishes()
        totals = torch.tensor([0, *own.values()]).double().to(self.device, non_blocking=True)
        totals[0] = torch.stack(entropies).sum()
        if self.world.size > 1:
            dist.all_reduce(totals)
        grad_norm, nats, *votes = torch.cat([norm.to(totals).view(1), totals]).tolist()
        self.calls_finished += 1
        self._after_step(skipped=not math.isfinite(grad_norm))
        numbers = nats / max(1, data.scored), data.tokens, grad_norm
        return StepResult(*numbers, self._stopwatch.take_seconds(), list(compress(own, votes)))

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

    def _set_training(self, training: bool) -> None:
        if self._objective.training != training:  # DeepSpeed's own flag never changes
            self._wrapped.train(training)

    def _time_compute(self) -> None:
        """Compute is from forward until the first layer has its gradient, and the optimizer."""
        for parameter in list(self.parameters.values())[:2]:
            parameter.register_hook(self._stopwatch.stop)
        self._optimizer.register_step_pre_hook(self._stopwatch.start)
        self._optimizer.register_step_post_hook(self._stopwatch.stop)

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
        """A parameter's whole fp32 master copy, or one of its Adam moments."""

    @abstractmethod
    def restore_moments(self, updates: int, read: Callable[[str, str], Tensor]) -> None:
        """Set Adam's state after `updates` steps, from `read(name, moment)`."""

    @abstractmethod
    def loss_scale(self) -> LossScale | None: ...

    @abstractmethod
    def restore_loss_scale(self, saved: LossScale) -> None: ...

    def close(self) -> None:
        self._accelerator.free_memory()


def make_optimizer(model: Model, settings: Settings) -> torch.optim.AdamW:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.trained().items():
        kind = name.rpartition(".")[2]
        lr_scale = (LR_SCALES if settings.load_model else LR_SCALES_FROM_SCRATCH).get(kind, 1.0)
        decay = settings.weight_decay if kind == "weight" and parameter.ndim == 2 else 0.0
        groups.setdefault((lr_scale, decay), []).append(parameter)
    return torch.optim.AdamW(
        [
            {"params": parameters, "lr_scale": lr_scale, "weight_decay": decay}
            for (lr_scale, decay), parameters in groups.items()
        ],
        lr=settings.lr_init,
        betas=(settings.beta1, settings.beta2),
        eps=settings.adam_eps,
        fused=True,
    )


def empty_adam_state(parameter: Tensor, updates: int) -> dict[str, Any]:
    step = torch.tensor(float(updates), device=parameter.device)
    return {"step": step} | {moment: torch.zeros_like(parameter) for moment in MOMENTS}
