"""One training step, the same for one process, DDP and ZeRO."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rwkvtrain.config import Settings
from rwkvtrain.data.rows import IGNORE, Row, collate
from rwkvtrain.engine.meeting import World
from rwkvtrain.models.loss import Objective
from rwkvtrain.models.rwkv4 import LR_SCALES

MOMENTS = ("exp_avg", "exp_avg_sq")


@dataclass(frozen=True)
class StepResult:
    """Over the global batch."""

    loss: float
    tokens: int
    grad_norm: float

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
        self.parameters = dict(objective.model.named_parameters())
        self.shapes = {name: tuple(value.shape) for name, value in self.parameters.items()}

    def train_step(self, batches: Sequence[Sequence[Row]], lr: float) -> StepResult:
        for group in self._optimizer.param_groups:
            group["lr"] = lr * group["lr_scale"]
        collated = [collate(rows) for rows in batches]
        scored = sum(int((targets != IGNORE).sum()) for _, targets in collated)
        tokens = sum(len(inputs) for rows in batches for inputs, _ in rows)
        scored, tokens = map(round, self.total(scored, tokens))
        # Each scored token of the step weighs the same. The engine averages over batches and
        # processes, which this undoes.
        weight = len(batches) * self.world.size / max(1, scored)
        entropy = torch.zeros((), dtype=torch.float64, device=self.device)
        self._wrapped.train()
        for batch in collated:
            with self._accelerator.accumulate(self._wrapped):
                loss, batch_entropy = self._wrapped(*self._on_device(batch))
                self._accelerator.backward(loss * weight)
            entropy += batch_entropy
        grad_norm = self._update()
        return StepResult(self.total(entropy.item())[0] / max(1, scored), tokens, grad_norm)

    @torch.no_grad()
    def entropy(self, batch: Row) -> Tensor:
        """The summed cross-entropy of this process's batch."""
        self._wrapped.eval()
        return self._wrapped(*self._on_device(batch))[1]

    def total(self, *numbers: float) -> list[float]:
        """Each number summed over all processes."""
        if self.world.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def _on_device(self, batch: Row) -> list[Tensor]:
        return [torch.from_numpy(array).to(self.device) for array in batch]

    @abstractmethod
    def _update(self) -> float:
        """Finish the step, and return the gradient's norm; it is not finite if it was skipped."""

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


def make_optimizer(model: nn.Module, settings: Settings) -> torch.optim.AdamW:
    groups: dict[tuple[float, float], list[nn.Parameter]] = {}
    for name, parameter in model.named_parameters():
        kind = name.rpartition(".")[2]
        lr_scale = 1.0 if settings.load_model else LR_SCALES.get(kind, 1.0)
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
