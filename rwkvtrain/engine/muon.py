"""Muon: Nesterov momentum, then Newton-Schulz orthogonalisation of each matrix's update."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.optim.adamw import adamw

MOMENTUM = 0.95
ITERATIONS = 5
_MAX_STACKED = 1 << 24  # elements, of matrices that share their launches
_QUINTIC = (3.4445, -4.775, 2.0315)  # steep at 0, and leaves singular values near 1
_LEAST_NORM = 1e-12  # momentum fades where gradients are 0, and its squares underflow first
_ADAMW_RMS = 0.2  # of AdamW's usual update, so that its learning rates carry over


@dataclass(frozen=True)
class MatrixShard:
    """What this process holds of a matrix: all of it, or under ZeRO a part or nothing."""

    shape: torch.Size
    owner: Tensor  # the parameter, flat or shard that the optimizer steps
    start: int  # in the owner
    elements: slice  # in the flattened matrix
    is_split: bool = False  # between processes

    def of(self, like_owner: Tensor) -> Tensor:
        size = self.elements.stop - self.elements.start
        return like_owner.view(-1)[self.start : self.start + size]

    @property
    def direction(self) -> Tensor:
        assert self.owner.grad is not None
        return self.of(self.owner.grad)


def newton_schulz(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Newton-Schulz on a stack. With a norm of 1 first, it stays within the range of fp16."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    wide = matrices.mT if is_tall else matrices
    norms = torch.linalg.matrix_norm(wide, keepdim=True)
    x = (wide / norms.clamp(min=_LEAST_NORM)).to(dtype)
    linear, cubic, quintic = _QUINTIC
    for _ in range(ITERATIONS):
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=cubic, alpha=quintic)
        x = torch.baddbmm(x, polynomial, x, beta=linear)
    return x.mT if is_tall else x


class MuonBesideAdamW(torch.optim.Optimizer):
    """Groups that name `matrices` take Muon's step, and the others AdamW's.

    The gradients come unscaled and clipped. ZeRO calls `step` with one group at a time.
    """

    def __init__(self, groups: list[dict[str, Any]], **adamw_options: Any) -> None:
        super().__init__(groups, adamw_options)
        self.matrices: dict[str, MatrixShard] = {}
        self.device, self.dtype = torch.device("cpu"), torch.float32  # of the products

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            parameters = [parameter for parameter in group["params"] if parameter.grad is not None]
            if group["matrices"]:
                self._muon_step(group, parameters)
            else:
                self._adamw_step(group, parameters)

    def _adamw_step(self, group: dict[str, Any], parameters: list[Any]) -> None:
        def states(name: str) -> list[Tensor]:
            return [self.state[parameter][name] for parameter in parameters]

        adamw(
            params=parameters,
            grads=[parameter.grad for parameter in parameters],
            exp_avgs=states("exp_avg"),
            exp_avg_sqs=states("exp_avg_sq"),
            max_exp_avg_sqs=[],
            state_steps=states("step"),
            fused=True,
            amsgrad=False,
            beta1=group["betas"][0],
            beta2=group["betas"][1],
            lr=group["lr"],
            weight_decay=group["weight_decay"],
            eps=group["eps"],
            maximize=False,
        )

    def _muon_step(self, group: dict[str, Any], parameters: list[Any]) -> None:
        for parameter in parameters:
            momentum = self.state[parameter]["momentum"]
            momentum.lerp_(parameter.grad, 1 - MOMENTUM)
            parameter.grad.lerp_(momentum, MOMENTUM)  # the gradient becomes Nesterov's direction
            if group["weight_decay"]:
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
        matrices = [self.matrices[name] for name in group["matrices"]]
        matrices = [matrix for matrix in matrices if matrix.owner.grad is not None]
        # All exchanges come first, so that no process waits for another's products.
        gathered = [(matrix, self._all_gather(matrix)) for matrix in matrices if matrix.is_split]
        for matrix, direction in gathered:
            if matrix.direction.numel():
                self._apply_update([matrix], direction[None], group["lr"])
        own = [matrix for matrix in matrices if matrix.direction.numel() and not matrix.is_split]
        for alike in _of_one_shape(own):
            self._apply_update(
                alike, torch.stack([matrix.direction for matrix in alike]), group["lr"]
            )

    def _all_gather(self, matrix: MatrixShard) -> Tensor:
        full = torch.zeros(matrix.shape.numel(), device=self.device, dtype=matrix.owner.dtype)
        full[matrix.elements] = matrix.direction
        dist.all_reduce(full)
        return full

    def _apply_update(self, matrices: Sequence[MatrixShard], directions: Tensor, lr: float) -> None:
        shape, owner = matrices[0].shape, matrices[0].owner
        updates = newton_schulz(directions.to(self.device).view(-1, *shape), self.dtype)
        step = lr * _ADAMW_RMS * math.sqrt(max(shape))
        for matrix, update in zip(matrices, updates.flatten(1).to(owner), strict=True):
            matrix.of(matrix.owner).sub_(update[matrix.elements], alpha=step)


def _of_one_shape(matrices: Sequence[MatrixShard]) -> Iterator[list[MatrixShard]]:
    by_shape: dict[torch.Size, list[MatrixShard]] = defaultdict(list)
    for matrix in matrices:
        by_shape[matrix.shape].append(matrix)
    for shape, alike in by_shape.items():
        most = stack_size(shape, len(alike))
        for start in range(0, len(alike), most):
            yield alike[start : start + most]


def stack_size(shape: torch.Size, count: int) -> int:
    return max(1, min(count, _MAX_STACKED // shape.numel()))


def flops(shape: torch.Size) -> int:
    short, long = sorted(shape)
    return ITERATIONS * (4 * short**2 * long + 2 * short**3)
