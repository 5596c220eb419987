"""Optimizers, behind the one interface that the engines and checkpoints use."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rwkvtrain.base import hardware
from rwkvtrain.config.sections import EngineConfig
from rwkvtrain.engine import muon
from rwkvtrain.models.families import family_of
from rwkvtrain.models.interface import Model

Groups = list[dict[str, Any]]  # as torch's optimizers take them
_ADAMW_MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer(ABC):
    """A subclass builds `inner` and names its state. The engine supplies the clipping factor."""

    inner: torch.optim.Optimizer  # its groups have an `lr_scale`

    @abstractmethod
    def state_names(self, weight_name: str) -> tuple[str, ...]:
        """The tensors that it keeps for a weight, each of that weight's shape.

        A checkpoint stores them as WEIGHT.NAME.
        """

    @abstractmethod
    def blank_state(self, like: Tensor) -> dict[str, Any]:
        """The state before any step, with zeros for those tensors.

        `like` may be many weights end to end, or under ZeRO this rank's shard of them.
        """

    def set_matrix_shards(  # noqa: B027
        self, shard_of: Callable[[str], muon.MatrixShard], device: torch.device
    ) -> None:
        """Learn where the weights lie, if the step is not element by element."""

    def set_updates(self, updates: int) -> None:
        """Count that many steps as taken, as AdamW's bias correction needs."""
        for state in self.inner.state.values():
            if isinstance(state.get("step"), Tensor):
                state["step"].fill_(updates)
            elif "step" in state:
                state["step"] = updates

    def set_lr(self, lr: float) -> None:
        for group in self.inner.param_groups:
            group["lr"] = lr * group["lr_scale"]

    def update(self, grad_scale: Tensor, found_inf: Tensor) -> None:
        """Divide the gradients by `grad_scale` (loss scale × clip factor); step unless inf."""
        if not found_inf:
            for group in self.inner.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        parameter.grad /= grad_scale
            self.inner.step()


class AdamW(Optimizer):
    def __init__(self, groups: Groups, settings: EngineConfig) -> None:
        self.inner = torch.optim.AdamW(
            groups,
            lr=settings.lr_init,
            betas=(settings.beta1, settings.beta2),
            eps=settings.adam_eps,
            fused=True,
        )

    def state_names(self, weight_name: str) -> tuple[str, ...]:
        return _ADAMW_MOMENTS

    def blank_state(self, like: Tensor) -> dict[str, Any]:
        step: Any = 0  # as DeepSpeed's CPU optimizer counts
        if isinstance(self.inner, torch.optim.AdamW):
            step = torch.zeros((), device=like.device)
        return _adamw_state(like, step)

    def update(self, grad_scale: Tensor, found_inf: Tensor) -> None:
        """The fused kernel divides and skips within its one pass, and the host need not wait."""
        fused: Any = self.inner
        fused.grad_scale, fused.found_inf = grad_scale, found_inf.float()
        fused.step()


class Muon(Optimizer):
    inner: muon.MuonBesideAdamW

    def __init__(self, groups: Groups, settings: EngineConfig) -> None:
        self.inner = muon.MuonBesideAdamW(
            groups,
            lr=settings.lr_init,
            betas=(settings.beta1, settings.beta2),
            eps=settings.adam_eps,
        )
        self._matrices = dict.fromkeys(name for group in groups for name in group["matrices"])
        self._precision = settings.precision

    def set_matrix_shards(
        self, shard_of: Callable[[str], muon.MatrixShard], device: torch.device
    ) -> None:
        self.inner.matrices = {name: shard_of(name) for name in self._matrices}
        self.inner.device = device
        if device.type == "cuda":  # most CPUs multiply far slower in 16 bits
            self.inner.dtype = hardware.DTYPES[self._precision]

    def state_names(self, weight_name: str) -> tuple[str, ...]:
        return ("momentum",) if weight_name in self._matrices else _ADAMW_MOMENTS

    def blank_state(self, like: Tensor) -> dict[str, Any]:
        if any(like is matrix.owner for matrix in self.inner.matrices.values()):
            return {"momentum": torch.zeros_like(like)}
        return _adamw_state(like, torch.zeros((), device=like.device))


def _adamw_state(like: Tensor, step: Tensor | int) -> dict[str, Any]:
    return {"step": step} | {moment: torch.zeros_like(like) for moment in _ADAMW_MOMENTS}


def make_optimizer(groups: Groups, settings: EngineConfig) -> Optimizer:
    return Muon(groups, settings) if settings.optimizer == "muon" else AdamW(groups, settings)


def parameter_groups(model: Model, settings: EngineConfig) -> Groups:
    """The trained weights, grouped by learning-rate scale, weight decay and optimizer.

    A group's `matrices` are the names of its weights, if Muon steps them.
    """
    family = family_of(model.spec)
    scales = dict(family.lr_scales)
    if not settings.load_model:
        scales |= family.lr_scales_from_scratch
    for_muon = model.trained_block_matrices() if settings.optimizer == "muon" else {}
    groups: dict[tuple[float, float, bool], dict[str, nn.Parameter]] = {}
    for name, parameter in model.trainable_parameters().items():
        kind = name.rpartition(".")[2]
        is_2d_weight = kind == "weight" and parameter.ndim == 2
        decay = settings.weight_decay if is_2d_weight else 0.0
        groups.setdefault((scales.get(kind, 1.0), decay, name in for_muon), {})[name] = parameter
    return [
        {
            "params": list(weights.values()),
            "lr_scale": lr_scale,
            "weight_decay": decay,
            "matrices": list(weights) if is_muon else [],
        }
        for (lr_scale, decay, is_muon), weights in groups.items()
    ]
