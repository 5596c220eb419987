"""One process, or several under DDP: fp32 parameters, with autocast for fp16 and bf16."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rwkvtrain.config.sections import EngineConfig
from rwkvtrain.engine import placement
from rwkvtrain.engine.base import Engine, LossScale
from rwkvtrain.engine.muon import MatrixShard
from rwkvtrain.engine.optimizers import make_optimizer
from rwkvtrain.engine.rendezvous import World
from rwkvtrain.engine.source import StepData
from rwkvtrain.objectives.objective import Objective

# As in the DeepSpeed presets.
INITIAL_SCALE, GROWTH_INTERVAL = 2.0**16, 200


class PlainEngine(Engine):
    """It does its own loss scaling, because reading the scale of torch's GradScaler is a sync."""

    def __init__(
        self, accelerator: Any, world: World, objective: Objective, settings: EngineConfig
    ) -> None:
        super().__init__(accelerator, world, objective)
        groups = self._adopt(placement.for_autocast(objective, settings, self.device))
        self.description = "DDP" if world.size > 1 else "plain PyTorch"
        self._clip = settings.grad_clip or math.inf
        self._scale = LossScale(INITIAL_SCALE, 0) if settings.precision == "fp16" else None
        self._bucket_views: list[Tensor | None] = []
        self.optimizer = make_optimizer(groups, settings)
        self.optimizer.set_matrix_shards(self._matrix_shard, self.device)
        self._create_optimizer_state()
        self._wrapped = accelerator.prepare(self.train_module)
        self.train_module.cast_weights()
        if world.size > 1:
            # Buffers, such as masks and rotary frequencies, were sent at the start and stay alike.
            self._wrapped.broadcast_buffers = False
            self._rebuild_buckets()
        self._register_timing_hooks()

    def _rebuild_buckets(self) -> None:
        """DDP rebuilds its buckets in its second forward, which changes the order of its sums.

        With that forced before the first step, a resumed run reduces in an unbroken one's order.
        """
        empty = self.objective.collate([])
        self._forward(empty).loss_sum.backward()
        self.optimizer.inner.zero_grad()  # or the gradients would keep the old buckets alive
        self._forward(empty).loss_sum.backward()
        self._bucket_views = [parameter.grad for parameter in self.parameters]
        self.optimizer.inner.zero_grad()

    def device_step(self, data: StepData) -> tuple[Tensor, Tensor]:
        if len(data.batches) > 1:
            # DDP's gradients are views of its buckets. Starting from None, accumulation would
            # allocate a second set beside those.
            for parameter, view in zip(self.parameters, self._bucket_views, strict=False):
                parameter.grad = None if view is None else view.zero_()
        return super().device_step(data)

    def _matrix_shard(self, name: str) -> MatrixShard:
        view = self.parameter_views[name]
        return MatrixShard(view.shape, view.parameter, view.start, slice(0, view.shape.numel()))

    def _create_optimizer_state(self) -> None:
        for parameter in self.parameters:
            self.optimizer.inner.state[parameter] = self.optimizer.blank_state(parameter)

    def _backward(self, loss: Tensor) -> None:
        self._accelerator.backward(loss * self._scale.scale if self._scale else loss)

    def _finish_step(self) -> Tensor:
        self._timer.start()
        scale = self._scale.scale if self._scale else 1.0
        gradients = [p.grad for p in self.parameters if p.grad is not None]
        norm = _total_norm(gradients) / scale
        self._timer.stop()
        clipping = (norm / self._clip).clamp(min=1)
        self.optimizer.update(grad_scale=scale * clipping, found_inf=~norm.isfinite())
        self.optimizer.inner.zero_grad()
        return norm

    def _after_step(self, skipped: bool) -> None:
        if not (now := self._scale):
            return
        if skipped:
            self._scale = LossScale(now.scale / 2, 0)
        elif now.good_steps + 1 >= GROWTH_INTERVAL:
            self._scale = LossScale(now.scale * 2, 0)
        else:
            self._scale = LossScale(now.scale, now.good_steps + 1)

    def gather(self, name: str, moment: str | None = None) -> Tensor:
        view, state = self.parameter_views[name], self.optimizer.inner.state
        return view.of(state[view.parameter][moment] if moment else view.parameter)

    def restore_moments(self, updates: int, read: Callable[[str, str], Tensor]) -> None:
        self.optimizer.set_updates(updates)
        for name in self.parameter_views:
            for moment in self.optimizer.state_names(name):
                self.gather(name, moment).copy_(read(name, moment))

    def loss_scale(self) -> LossScale | None:
        return self._scale

    def restore_loss_scale(self, saved: LossScale) -> None:
        if self._scale:
            self._scale = LossScale(saved.scale, saved.good_steps % GROWTH_INTERVAL)


def _total_norm(tensors: list[Tensor]) -> Tensor:
    if tensors[0].is_cuda:
        return torch.nn.utils.get_total_norm(tensors, foreach=True)
    # A CPU's dot product uses all threads, and its norm only one.
    return torch.stack([x.flatten() @ x.flatten() for x in tensors]).sum().sqrt()
