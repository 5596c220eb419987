"""One training step, the same for one process, DDP and ZeRO."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rwkvtrain.engine.flat import ParameterView
from rwkvtrain.engine.optimizers import Groups, Optimizer
from rwkvtrain.engine.placement import Placed
from rwkvtrain.engine.rendezvous import World
from rwkvtrain.engine.source import StepData
from rwkvtrain.engine.step_timer import StepTimer
from rwkvtrain.engine.train_module import TrainModule
from rwkvtrain.models import overflow, widening
from rwkvtrain.objectives.batch import Batch
from rwkvtrain.objectives.objective import Loss, Objective

Result = TypeVar("Result")


@dataclass(frozen=True)
class StepResult:
    means: dict[str, float]  # the objective's sums over the global batch, over its denominator
    grad_norm: float
    compute_seconds: float  # of this process, by its device's clock
    launch_seconds: float | None  # how long the host took to queue that work on a GPU
    votes: list[str]  # the reasons to save or stop that any process has

    @property
    def loss(self) -> float:
        return self.means["loss"]

    @property
    def skipped(self) -> bool:
        return not math.isfinite(self.grad_norm)


@dataclass(frozen=True)
class LossScale:
    scale: float
    good_steps: int  # since the last overflow
    hysteresis: int = 1  # overflows that DeepSpeed still waits for before it halves the scale

    def scale_decreased(self, later: "LossScale | None") -> bool:
        """Whether an overflow has lowered the scale or used up hysteresis, so a retry may work."""
        if later is None or later.scale < 1:
            return False
        return (later.scale, later.hysteresis) < (self.scale, self.hysteresis)


class Engine(ABC):
    """Every process must call the same methods in the same order."""

    description: str
    optimizer: Optimizer
    train_module: TrainModule
    _wrapped: nn.Module  # the train module inside DDP or DeepSpeed
    zero_stage = 0
    allows_graphs = True  # by --cuda_graphs, also for the decoder

    def __init__(self, accelerator: Any, world: World, objective: Objective) -> None:
        self._accelerator, self.world = accelerator, world
        self.device: torch.device = accelerator.device
        self._timer = StepTimer(self.device)
        self.objective = objective.train()
        self.calls_finished = 0  # a progress counter for the stall watchdog
        # For training. Scoring may widen more layers, which holds only until the next step.
        self.widened = objective.widened
        # By each weight's name, its slice of the parameter that the optimizer steps.
        self.parameter_views = {
            name: ParameterView(weight, 0, weight.shape)
            for name, weight in objective.model.trainable_parameters().items()
        }
        self.shapes = {name: tuple(view.shape) for name, view in self.parameter_views.items()}

    def _adopt(self, placed: Placed) -> Groups:
        self.train_module = placed.train_module
        self.parameter_views |= self.train_module.parameter_views
        return placed.groups

    @property
    def parameters(self) -> list[nn.Parameter]:
        """Those that the optimizer steps, in the model's order."""
        return list(dict.fromkeys(view.parameter for view in self.parameter_views.values()))

    def train_step(
        self, data: StepData, lr: float, poll_votes: Callable[[], Mapping[str, bool]] = dict
    ) -> StepResult:
        """One optimizer step. `poll_votes` says whether this process wants to save or stop.

        The sums and the votes share one all-reduce, and one read from the device at the end.
        """
        self.optimizer.set_lr(lr)
        self.set_training(True)
        sums, norm = self.device_step(data)
        own_votes = poll_votes()
        votes = torch.tensor([*own_votes.values()], dtype=torch.float64)
        totals = torch.cat([sums, votes.to(self.device, non_blocking=True)])
        if self.world.size > 1:
            dist.all_reduce(totals)
        grad_norm, *numbers = torch.cat([norm.to(totals).view(1), totals]).tolist()
        totals_by_name = dict(zip([*self.objective.sum_names, *own_votes], numbers, strict=True))
        self.calls_finished += 1
        self._after_step(skipped=not math.isfinite(grad_norm))
        elapsed, denominator = self._timer.take(), max(1, data.denominator)
        means = {name: totals_by_name[name] / denominator for name in self.objective.sum_names}
        return StepResult(
            means=means | dict(data.means),
            grad_norm=grad_norm,
            compute_seconds=elapsed.device,
            launch_seconds=elapsed.host if self.device.type == "cuda" else None,
            votes=[reason for reason in own_votes if totals_by_name[reason]],
        )

    def device_step(self, data: StepData) -> tuple[Tensor, Tensor]:
        """Queue forward, backward, clipping and the update. Gives this rank's sums and the norm."""
        # The gradient must be the sum over the global batch, over its denominator. DDP and ZeRO
        # divide by the ranks, and Accelerate by --grad_accum, so both are multiplied back in.
        accelerator = self._accelerator
        grad_accum = accelerator.gradient_accumulation_steps
        loss_weight = self.world.size / max(1, data.denominator)
        loss_scale = self.loss_scale()
        expected_grad_output = loss_weight * loss_scale.scale if loss_scale else loss_weight
        sums: list[Tensor] = []
        for batch in data.batches:  # packed examples may make more or fewer than --grad_accum
            accelerator.sync_gradients = is_last = len(sums) + 1 == len(data.batches)
            # ZeRO-2 and 3 keep no whole gradient, so they reduce each micro-batch regardless.
            with nullcontext() if is_last else accelerator.no_sync(self._wrapped):
                self._timer.start()
                loss = self._forward(batch._replace(expected_grad_output=expected_grad_output))
                self._backward(loss.loss_sum * (loss_weight * grad_accum))
            sums.append(loss.metric_sums)
        norm = self._finish_step()
        self.train_module.cast_weights()
        return torch.stack(sums).sum(0), norm

    @torch.no_grad()
    def eval_step(self, batch: Batch) -> Tensor:
        """The objective's sums over this rank's batch."""
        self.set_training(False)
        sums = self.guarded(lambda: self._forward(batch).metric_sums)
        self.calls_finished += 1
        return sums

    def eval_with(self, function: Callable[[Batch], Tensor], batch: Batch) -> Tensor:
        """Another figure of this rank's batch than the objective's sums."""
        on_device = batch.to(self.device)
        return self.guarded(lambda: self.call_in_eval(lambda: function(on_device)))

    def guarded(self, compute: overflow.Compute) -> Tensor:
        return overflow.guarded(self.objective.model, compute, self.any_in_lockstep)

    def widen_for(self, batches: Sequence[Batch], seed: int) -> list[str]:
        """Widen, in all processes, the layers that overflow in any. Returns those that are new."""

        def forward() -> Tensor:
            torch.manual_seed(seed)  # for the step's own dropout
            self.calls_finished += 1
            return torch.stack([self._forward(batch).metric_sums for batch in batches])

        self.set_training(True)
        objective, before = self.objective, self.widened
        if objective.teacher:  # first, or its overflow would be sought in the student
            objective.teacher.widen_for([batch.to(self.device) for batch in batches])
        overflow.widen(objective.model, forward, self.any_in_lockstep)
        own = set(objective.widened)
        known = [
            start + name
            for start, model in objective.models.items()
            for name in (widening.STREAM, model.head_name, *model.widenable_layers())
        ]
        counts = self.all_reduce_sum(*(name in own for name in known))
        found = [name for name, count in zip(known, counts, strict=True) if count]
        objective.widen(overflow.outermost([*before, *found]))
        self.widened = objective.widened
        return [name for name in self.widened if name not in before]

    def adapt_to_graphs(self) -> None:  # noqa: B027
        """Called in all processes, once they have captured their CUDA graphs."""

    def any_in_lockstep(self, holds: bool) -> bool:
        """Over the processes that must call the model's layers together: under ZeRO-3, all."""
        return holds

    @torch.no_grad()
    def call_in_eval(self, function: Callable[[], Result]) -> Result:
        """Call a function that runs the model. Under ZeRO-3, all ranks must make the same calls."""
        self.set_training(False)
        result = self._wrapped(function)
        self.calls_finished += 1
        return result

    def all_reduce_sum(self, *numbers: float) -> list[float]:
        if self.world.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64, device=self.device)
        dist.all_reduce(tensor)
        return tensor.tolist()

    def barrier(self) -> None:
        self.all_reduce_sum(0)

    def set_training(self, training: bool) -> None:
        # `train` visits every layer, so it is called only on a change. The objective is asked,
        # because DeepSpeed's engine does not update its own `training`.
        if self.objective.training != training:
            self._wrapped.train(training)
        if training:
            self.objective.widen(self.widened)

    def _register_timing_hooks(self) -> None:
        """Compute time is forward, backward and the optimizer, without the wait for other ranks."""
        # Backward reaches these last: the embedding, or the first blocks' flat parameters.
        for parameter in self.parameters[:2]:
            parameter.register_hook(self._timer.stop)
        self.optimizer.inner.register_step_pre_hook(self._timer.start)
        self.optimizer.inner.register_step_post_hook(self._timer.stop)

    def _forward(self, batch: Batch) -> Loss:
        return self._wrapped(batch.to(self.device))

    def _backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss)

    @abstractmethod
    def _finish_step(self) -> Tensor:
        """Finish the step, and return the gradient's norm; it is not finite if it was skipped."""

    def _after_step(self, skipped: bool) -> None:  # noqa: B027
        pass

    @abstractmethod
    def gather(self, name: str, moment: str | None = None) -> Tensor:
        """A weight's whole fp32 master copy, or one of the optimizer's tensors for it."""

    def load_weights(self, weights: Iterable[Tensor]) -> None:
        """In the order of `parameter_views`, for forward and for `gather`."""
        for name, weight in zip(self.parameter_views, weights, strict=True):
            self._load_weight(name, weight)
        self.train_module.cast_weights()

    def _load_weight(self, name: str, weight: Tensor) -> None:
        view = self.parameter_views[name]
        view.of(view.parameter).copy_(weight)

    @abstractmethod
    def restore_moments(self, updates: int, read: Callable[[str, str], Tensor]) -> None:
        """Set the optimizer's state after `updates` steps, from `read(name, moment)`."""

    @abstractmethod
    def loss_scale(self) -> LossScale | None: ...

    @abstractmethod
    def restore_loss_scale(self, saved: LossScale) -> None: ...

    def close(self) -> None:
        self.train_module.unflatten()
        self._accelerator.free_memory()
