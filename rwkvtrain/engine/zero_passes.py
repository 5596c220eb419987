"""Fewer passes over the gradient in a step of ZeRO-1 or 2 on a GPU.

DeepSpeed divides the gradient before its exchange. Then it scans its shard for an overflow, copies
it to fp64 for the norm, joins its pieces, copies it to fp32 and unscales it, each in a pass of its
own. Here NCCL divides as it adds, one pass gives the norm, and one more the unscaled fp32 shard.
A step's sum in fp32 takes each bucket without a copy, and keeps its place in memory.
"""

import functools
from typing import Any

import deepspeed.comm
import torch
import torch.distributed as dist
from deepspeed.runtime.zero.stage_1_and_2 import DeepSpeedZeroOptimizer
from torch import Tensor

from rwkvtrain.base.patches import replaced

_NORM_EPS = 1e-6  # as in DeepSpeed's own clipping


def shorten(zero: Any, processes: int) -> None:
    """`zero` is DeepSpeed's optimizer, without offload."""
    if not isinstance(zero, DeepSpeedZeroOptimizer):  # ZeRO-1 in bf16 with fp32 sums has its own
        return
    shards = _GradientShards(zero)
    zero.check_overflow = lambda **_: None  # it also skips a step whose norm is not finite
    zero.scaled_global_norm = shards.scaled_norm
    zero._get_preflattened_grad_partition = shards.unscaled
    zero.unscale_and_clip_grads = lambda *_: None
    zero._add_to_grad_partition_buffer = _add_to_fp32_sum
    if zero.partition_gradients and zero.overlap_comm:
        _keep_fp32_sums(zero)
    # NCCL multiplies by 1 / processes in the gradient's own type, which is exact only for these.
    is_power_of_two = processes > 1 and processes.bit_count() == 1
    reduces_to_owners = zero.reduce_scatter and not zero.use_multi_rank_bucket_allreduce
    if is_power_of_two and reduces_to_owners:
        _average_in_nccl(zero)


def _add_to_fp32_sum(total: Tensor | None, gradient: Tensor) -> None:
    """A card widens each number as it adds. DeepSpeed would first copy the bucket to fp32."""
    if total is not None:
        total.add_(gradient)


def _keep_fp32_sums(zero: Any) -> None:
    """Clear the sums for each step, where DeepSpeed would free them and allocate them anew.

    It does so on the exchange's stream, whose freed memory backward cannot use. There a bucket's
    copy may settle in the freed block first, and then the sum needs a second block of its size.
    """
    groups = filter(zero._use_compact_grad_partition_buffer, range(len(zero.bit16_groups)))
    sums = {group: zero._build_compact_grad_partition_buffer(group) for group in groups}

    def cleared(group: int) -> Any:
        sums[group].flat_partition.zero_()
        return sums[group]

    zero._build_compact_grad_partition_buffer = cleared


def _average_in_nccl(zero: Any) -> None:
    """NCCL scales each term before it adds, so the sum overflows no sooner."""
    exchange = zero.average_tensor
    averaging = functools.partial(deepspeed.comm.reduce, op=deepspeed.comm.ReduceOp.AVG)

    def average_tensor(*arguments: Any) -> None:
        with (
            replaced(zero, "gradient_average", False),
            replaced(deepspeed.comm, "reduce", averaging),
        ):
            exchange(*arguments)

    zero.average_tensor = average_tensor


class _GradientShards:
    """This process's shard of each group's gradient, which DeepSpeed holds as a list of pieces."""

    def __init__(self, zero: Any) -> None:
        self._zero = zero
        self._joined = zero._get_preflattened_grad_partition  # None unless they lie end to end
        self._factor = torch.ones(1)  # unscales and clips the step under way

    def scaled_norm(self) -> Tensor:
        zero = self._zero
        pieces = [piece for group in zero.averaged_gradients.values() for piece in group]
        norms = [torch.linalg.vector_norm(piece, dtype=torch.float32) for piece in pieces]
        squares = torch.stack(norms).square().sum()
        dist.all_reduce(squares, group=zero.dp_process_group)
        norm = squares.sqrt()
        clipping = torch.ones_like(norm)
        if zero.clip_grad > 0:
            clipping = ((norm / zero.loss_scale + _NORM_EPS) / zero.clip_grad).clamp(min=1)
        # With a dimension, so that a product with 16 bits is taken in fp32.
        self._factor = (1 / (clipping * zero.loss_scale)).view(1)
        return norm

    def unscaled(self, group: int) -> Tensor:
        joined = self._joined(group)
        if joined is not None and joined.dtype == torch.float32:
            return joined.mul_(self._factor)
        pieces = self._zero.averaged_gradients[group]
        shard = self._factor.new_empty(int(self._zero.partition_size[group]))
        places = shard.split([piece.numel() for piece in pieces])
        for piece, place in zip(pieces, places, strict=True):
            torch.mul(piece.flatten(), self._factor, out=place)
        return shard
