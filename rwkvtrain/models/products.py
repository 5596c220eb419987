"""Matrix products that keep the tensor cores' fp32 sums, or save a pass over memory."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

_TRIED_SIZE = 64


def accumulated(total: Tensor | None, left: Tensor, right: Tensor) -> Tensor:
    """`total += left @ right`, in fp32 even if the factors are in 16 bits. None starts a sum."""
    dtype = torch.promote_types(left.dtype, torch.float32)
    if left.dtype == dtype:
        return left @ right if total is None else total.addmm_(left, right)
    if not _has_fp32_results(left.device, left.dtype):
        return (left @ right).float() if total is None else total.add_(left @ right)
    if total is None:
        return torch.mm(left, right, out_dtype=dtype)
    return torch.addmm(total, left, right, out_dtype=dtype, out=total)


def mm_to_fp32(left: Tensor, right: Tensor) -> Tensor:
    """It cannot overflow, whatever the factors."""
    if _has_fp32_results(left.device, left.dtype):
        return torch.mm(left, right, out_dtype=torch.float32)
    return left.float() @ right.float()


def scaled_mm(left: Tensor, right: Tensor, scale: float) -> Tensor:
    """`scale * left @ right` in one kernel."""
    return left.new_empty(len(left), right.shape[1]).addmm_(left, right, beta=0, alpha=scale)


def side_product(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """(x, x @ weight). In backward the product adds straight into the gradient of the x returned.

    So that x must go to one linear layer alone, which shares its gradient with nothing.
    """
    return _SideProduct.apply(x, weight.to(x.dtype))


class _SideProduct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        return x.detach(), x @ weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad_x: Tensor, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        x, weight = ctx.saved_tensors
        grad, grad_x = grad.flatten(0, -2), grad_x.contiguous()
        grad_x.flatten(0, -2).addmm_(grad, weight.T)
        return grad_x, None if x is None else x.flatten(0, -2).T @ grad


@functools.cache
def _has_fp32_results(device: torch.device, dtype: torch.dtype) -> bool:
    """That depends on the card and on torch."""
    total = torch.full((_TRIED_SIZE, _TRIED_SIZE), 2.0**-12, device=device)
    ones = torch.ones_like(total, dtype=dtype)
    try:
        torch.addmm(total, ones, ones, out_dtype=total.dtype, out=total)
    except RuntimeError:
        return False
    return bool((total == _TRIED_SIZE + 2.0**-12).all())
