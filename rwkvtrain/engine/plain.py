"""One process, or several under DDP: fp32 parameters, with autocast for fp16 and bf16."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.config import Settings
from rwkvtrain.data.rows import collate
from rwkvtrain.engine.base import MOMENTS, Engine, LossScale, empty_adam_state, make_optimizer
from rwkvtrain.engine.meeting import World
from rwkvtrain.models.loss import Objective

# As in the DeepSpeed presets.
FIRST_SCALE, GROWTH_INTERVAL = 2.0**16, 200


class PlainEngine(Engine):
    def __init__(
        self, accelerator: Any, world: World, objective: Objective, settings: Settings
    ) -> None:
        super().__init__(accelerator, world, objective.to(accelerator.device))
        self.description = "DDP" if world.size > 1 else "plain PyTorch"
        self._clip = settings.grad_clip or math.inf
        self._scaler = None
        if settings.precision == "fp16":
            # Set by hand, because on a CPU Accelerate would silently run fp32.
            self._scaler = torch.amp.GradScaler(
                self.device.type, FIRST_SCALE, growth_interval=GROWTH_INTERVAL
            )
            accelerator.native_amp, accelerator.scaler = True, self._scaler
        self._optimizer = make_optimizer(objective.model, settings)
        self._wrapped = accelerator.prepare(objective)
        if world.size > 1:
            # DDP regroups its buckets after the first backward, which changes the order of its
            # sums. Getting that over with makes a resumed run add like an unbroken one.
            self._wrapped(*self._on_device(collate([])))[0].backward()
            self._optimizer.zero_grad()

    def _update(self) -> float:
        if self._scaler:
            self._scaler.unscale_(self._optimizer)
        norm = torch.nn.utils.clip_grad_norm_(self.parameters.values(), self._clip).item()
        if math.isfinite(norm):
            self._optimizer.step()
        if self._scaler:
            self._scaler.update()
        self._optimizer.zero_grad()
        return norm

    def gather(self, name: str, moment: str | None = None) -> Tensor:
        parameter = self.parameters[name]
        return (self._optimizer.state[parameter][moment] if moment else parameter).detach()

    def restore_moments(self, updates: int, read: Callable[[str, str], Tensor]) -> None:
        for name, parameter in self.parameters.items():
            state = self._optimizer.state[parameter] = empty_adam_state(parameter, updates)
            for moment in MOMENTS:
                state[moment].copy_(read(name, moment))

    def loss_scale(self) -> LossScale | None:
        if not self._scaler:
            return None
        state = self._scaler.state_dict()
        return LossScale(state["scale"], state["_growth_tracker"])

    def restore_loss_scale(self, saved: LossScale) -> None:
        if self._scaler:
            restored = {"scale": saved.scale, "_growth_tracker": saved.good_steps % GROWTH_INTERVAL}
            self._scaler.load_state_dict(self._scaler.state_dict() | restored)
