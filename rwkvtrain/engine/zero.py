"""DeepSpeed ZeRO, stages 1 to 3. Only this and zero_passes.py use DeepSpeed's private state."""

import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
import torch.nn.functional as F
from deepspeed import utils as fragments
from torch import Tensor

from rwkvtrain.base import hardware
from rwkvtrain.base.patches import replaced
from rwkvtrain.config.sections import EngineConfig
from rwkvtrain.engine import placement, zero_passes
from rwkvtrain.engine.base import Engine, LossScale
from rwkvtrain.engine.flat import ParameterView
from rwkvtrain.engine.muon import MatrixShard
from rwkvtrain.engine.optimizers import make_optimizer, parameter_groups
from rwkvtrain.engine.rendezvous import World
from rwkvtrain.engine.train_module import TrainModule
from rwkvtrain.engine.zero_config import SMALL_BUCKET
from rwkvtrain.engine.zero_json import Json
from rwkvtrain.models.interface import move_weight
from rwkvtrain.objectives.batch import Batch
from rwkvtrain.objectives.objective import Loss, Objective


def adapt_to_cpu() -> None:
    # Gloo is enough, and the shared-memory op would take minutes to build. The table is replaced
    # unread, since to read it would probe every op with a compiler, which takes seconds.
    deepspeed.ops.__compatible_ops__ = {"deepspeed_shm_comm": False}
    # fp16 is slow on most CPUs, but it works, and lets a V100 set-up be rehearsed.
    deepspeed.get_accelerator().is_fp16_supported = lambda: True


def _partition(
    objective: Objective, config: Json, device: torch.device, dtype: torch.dtype
) -> None:
    """One weight at a time, so that no rank ever holds more than its shards and one weight."""

    class Partition(deepspeed.zero.Init):
        def _convert_to_zero_parameters(self, parameters: Iterable[Tensor], **_: Any) -> None:
            for parameter in parameters:
                move_weight(parameter, device, dtype)
                super()._convert_to_zero_parameters([parameter])

    Partition(objective, config_dict_or_path=config, dtype=dtype)
    objective.model.in_fp16 = dtype == torch.float16


class _Fragment(NamedTuple):
    elements: slice  # in the flattened weight
    values: Tensor


def _own_fragment(view: ParameterView, moment: str | None) -> _Fragment | None:
    """What this process keeps of a weight's master copy or moment, under stages 1 and 2."""
    if not (mapping := vars(view.parameter)["_hp_mapping"]):
        return None
    held = mapping.lp_fragment_address
    start, stop = max(view.start, held.start), min(view.stop, held.start + held.numel)
    if start >= stop:
        return None
    values = mapping.get_hp_fragment(moment).detach()[start - held.start : stop - held.start]
    return _Fragment(slice(start - view.start, stop - view.start), values)


class ZeroEngine(Engine):
    def __init__(
        self, accelerator: Any, world: World, objective: Objective, settings: EngineConfig
    ) -> None:
        super().__init__(accelerator, world, objective)
        # DeepSpeed rounds the parameters to 16 bits first, and copies its masters from those.
        unrounded = {name: view.parameter.data for name, view in self.parameter_views.items()}
        config = accelerator.state.deepspeed_plugin.deepspeed_config
        self.zero_stage = config["zero_optimization"]["stage"]
        groups = self._adopt(self._place_weights(config, settings))
        self.optimizer = make_optimizer(groups, settings)
        self._deepspeed, _ = accelerator.prepare(self.train_module, self.optimizer.inner)
        if self.device.type == "cuda":
            # Or a small tensor would settle in a large block that DeepSpeed has freed, and pin it.
            torch.cuda.empty_cache()
        self.train_module.cast_weights()
        self._wrapped, self._zero = self._deepspeed, self._deepspeed.optimizer
        # Accelerate may have swapped it for DeepSpeed's CPU optimizer. DeepSpeed does the
        # unscaling, clipping and skipping, so `Optimizer.update` is not used here.
        self.optimizer.inner = self._zero.optimizer
        offload = " with optimizer offload" if self._deepspeed.zero_use_cpu_optimizer() else ""
        self.description = f"DeepSpeed ZeRO-{self.zero_stage}{offload}"
        self._scaler = None
        self._hooks: list[Any] = []
        if settings.precision != "fp32":
            for name, value in unrounded.items():
                self._set_local_shard(name, None, value.float())
        if settings.precision == "fp16":
            self._scaler = self._zero.loss_scaler
            self._scaler.raise_error_at_min_scale = False  # the trainer stops, with advice
            # DeepSpeed would double the scale before it unscales, and so halve that step's
            # gradient. `_finish_step` updates it instead.
            self._update_scale = self._scaler.update_scale
            self._scaler.update_scale = lambda _: None
        self.optimizer.set_matrix_shards(self._matrix_shard, self.device)
        self._create_optimizer_state()
        self._register_timing_hooks()
        self._overlaps_grad_reduce = (
            self.zero_stage == 2 and self._zero.overlap_comm and self._zero.contiguous_gradients
        )
        if self._overlaps_grad_reduce:
            self._overlap_grad_reduce()
        if self.device.type == "cuda" and self.zero_stage != 3 and not offload:
            zero_passes.shorten(self._zero, world.size)

    def _overlap_grad_reduce(self) -> None:
        """Start each large gradient's exchange at once, and let backward go on beside it."""
        zero, reduce_to_owner = self._zero, self._zero.allreduce_and_copy

        def send_if_large(_: Tensor) -> None:
            # DeepSpeed reduces a bucket only when the next gradient overflows it. Here that would
            # be a whole flat parameter later.
            for dtype, bucket in zero.ipg_buckets.items():
                if bucket.elements >= zero.reduce_bucket_size / 2:
                    zero.reduce_ipg_grads(comm_dtype=dtype)
                    bucket.index = 1 - bucket.index

        def without_sync(*arguments: Any, **options: Any) -> None:
            # With `overlap_comm`, `allreduce_and_copy` syncs the device, for gradients outside the
            # buckets. We have none, and are on the reduction's stream already.
            with replaced(zero, "overlap_comm", False):
                reduce_to_owner(*arguments, **options)

        zero.allreduce_and_copy = without_sync
        self._hooks = [x.register_post_accumulate_grad_hook(send_if_large) for x in self.parameters]

    def adapt_to_graphs(self) -> None:
        """Under ZeRO-2, exchange each large gradient in the graphs' own buffer, and leave it there.

        An eager backward's gradients would have to be kept until the card has sent them.
        """
        zero = self._zero
        if not self._overlaps_grad_reduce or self._deepspeed.zero_use_cpu_optimizer():
            return
        # DeepSpeed exchanges in place whatever is larger than its bucket.
        zero.reduce_bucket_size = min(zero.reduce_bucket_size, SMALL_BUCKET)
        self.train_module.lends_grads = True

        def copy_if_overwritten(parameter: Any, *_: object) -> None:
            is_in_the_bucket = parameter.numel() <= zero.reduce_bucket_size
            if is_in_the_bucket or not zero.is_gradient_accumulation_boundary():
                parameter.grad.data = parameter.grad.clone()

        if zero.gradient_accumulation_dtype == zero.dtype:  # a sum in fp32 has its own buffer
            zero.copy_grads_in_partition = copy_if_overwritten

    def _matrix_shard(self, name: str) -> MatrixShard:
        """Under stages 1 and 2, where each process has one shard of each group."""
        view, own = self.parameter_views[name], _own_fragment(self.parameter_views[name], None)
        groups = self.optimizer.inner.param_groups
        (shard,) = next(group["params"] for group in groups if name in group["matrices"])
        is_split = self.all_reduce_sum(own is not None)[0] > 1
        if not own:
            return MatrixShard(view.shape, shard, 0, slice(0, 0), is_split)
        start = int(own.values.storage_offset() - shard.storage_offset())
        return MatrixShard(view.shape, shard, start, own.elements, is_split)

    def _place_weights(self, config: Json, settings: EngineConfig) -> placement.Placed:
        objective = self.objective
        if self.zero_stage == 3:  # it gathers layer by layer, so the weights are not flattened
            _partition(objective, config, self.device, hardware.DTYPES[settings.precision])
            groups = parameter_groups(objective.model, settings)
            train_module = TrainModule(objective, [])
            # The fused loss reads these without calling the head. DeepSpeed would notice only at
            # the first such read, which breaks the order of gathers that it has recorded by then.
            for weight in objective.model.head.parameters():
                deepspeed.zero.register_external_parameter(train_module, weight)
            return placement.Placed(train_module, groups)
        bucket = float(config["zero_optimization"].get("reduce_bucket_size", math.inf))
        return placement.for_zero(objective, settings, self.device, bucket)

    def _forward(self, batch: Batch) -> Loss:
        if self.zero_stage == 3 and self.objective.model.segment_len:
            # Each segment gathers the weights, so all ranks need the same number of segments.
            longest = torch.tensor(batch.length, device=self.device)
            dist.all_reduce(longest, dist.ReduceOp.MAX)
            batch = batch.pad(int(longest))
        return super()._forward(batch)

    def any_in_lockstep(self, holds: bool) -> bool:
        return bool(self.all_reduce_sum(holds)[0]) if self.zero_stage == 3 else holds

    def _finish_step(self) -> Tensor:
        # Accelerate's backward has already made DeepSpeed take the step.
        has_overflowed = getattr(self._zero, "overflow", False)
        if self._scaler:
            self._update_scale(has_overflowed)
        if has_overflowed:
            return torch.tensor(math.inf)
        return torch.as_tensor(self._deepspeed.get_global_grad_norm())

    def gather(self, name: str, moment: str | None = None) -> Tensor:
        view = self.parameter_views[name]
        if self.zero_stage == 3 and moment:
            return fragments.safe_get_full_optimizer_state(view.parameter, moment).detach()
        if self.zero_stage == 3:
            return fragments.safe_get_full_fp32_param(view.parameter).detach()
        whole = torch.zeros(view.shape, dtype=torch.float32, device=self.device)
        if own := _own_fragment(view, moment):
            whole.view(-1)[own.elements] = own.values
        if self.world.size > 1:
            dist.all_reduce(whole, group=vars(view.parameter)["_dp_group"])
        return whole

    def load_weights(self, weights: Iterable[Tensor]) -> None:
        if self.zero_stage == 3:  # it may have gathered some already, for the next forward
            self._deepspeed.empty_partition_cache()
        super().load_weights(weights)

    def _load_weight(self, name: str, weight: Tensor) -> None:
        if self.zero_stage == 3:
            parameter = self.parameter_views[name].parameter
            with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
                parameter.data.copy_(weight)
        else:
            super()._load_weight(name, weight)
        self._set_local_shard(name, None, weight)

    def restore_moments(self, updates: int, read: Callable[[str, str], Tensor]) -> None:
        self.optimizer.set_updates(updates)
        for name in self.parameter_views:
            for moment in self.optimizer.state_names(name):
                self._set_local_shard(name, moment, read(name, moment))

    def loss_scale(self) -> LossScale | None:
        if not (scaler := self._scaler):
            return None
        if not scaler.dynamic:
            return LossScale(float(scaler.cur_scale), 0)
        good_steps = scaler.cur_iter - scaler.last_overflow_iter - 1
        return LossScale(float(scaler.cur_scale), good_steps, scaler.cur_hysteresis)

    def restore_loss_scale(self, saved: LossScale) -> None:
        if (scaler := self._scaler) and scaler.dynamic:
            scaler.cur_scale, scaler.cur_hysteresis = saved.scale, saved.hysteresis
            scaler.cur_iter, scaler.last_overflow_iter = saved.good_steps, -1

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        self._deepspeed.destroy()
        self._accelerator.deepspeed_engine_wrapped = None
        super().close()

    def _create_optimizer_state(self) -> None:
        # Made ahead of the first step, because DeepSpeed would link each parameter to its shard
        # of the state after stepping only the first group.
        if self.zero_stage == 3:
            shards = self._zero.fp32_partitioned_groups_flat
        else:
            shards = [
                shard for group in self.optimizer.inner.param_groups for shard in group["params"]
            ]
        for shard in shards:
            self.optimizer.inner.state[shard] = self.optimizer.blank_state(shard)
        if self.zero_stage != 3:
            self._zero._hp_optimizer_states_linked = False
            self._zero._lazy_init_hp_params_optimizer_state()

    def _set_local_shard(self, name: str, moment: str | None, value: Tensor) -> None:
        parameter: Any = self.parameter_views[name].parameter
        if self.zero_stage != 3:
            if own := _own_fragment(self.parameter_views[name], moment):
                own.values.copy_(value.flatten()[own.elements])
            return
        # The stage 3 setter for whole tensors fails when their size does not divide evenly.
        size = parameter.ds_tensor.ds_numel
        shard = value.flatten()[size * self.world.rank :][:size]
        self._zero.set_local_hp_param(F.pad(shard, (0, size - len(shard))), parameter, moment)
