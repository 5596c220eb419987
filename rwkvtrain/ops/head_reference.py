"""The ops of RWKV-5, 6 and 7 in plain torch. Each takes a table of per-channel parameters first.

A state is shaped (batch, key, channels): each head's values lie side by side. The arithmetic runs
in the table's type, which is fp32 or better.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

HEAD_NORM_EPS = 64e-5


def wkv5(size: int, table: Tensor, r: Tensor, k: Tensor, v: Tensor, state: Tensor) -> list[Tensor]:
    """As `wkv6`, with a decay that does not depend on the token."""
    return wkv6(size, table, r, k, v, 0.0, state)


def wkv6(
    size: int, table: Tensor, r: Tensor, k: Tensor, v: Tensor, change: Tensor | float, state: Tensor
) -> list[Tensor]:
    """Reads the state at r, decays it, and adds k times v. `change` is added to the raw decay."""
    r, k, v = (x.to(table.dtype) for x in (r, k, v))
    decay = torch.exp(-torch.exp(table[0] + change)).expand_as(r)
    matrix, outputs = _split(state, size), []
    for (r_t, k_t, w_t), v_t in zip(_by_key(size, r, k, decay), _by_value(size, v), strict=True):
        outputs.append((matrix * r_t).sum(1))
        matrix = matrix * w_t + k_t * v_t
    return [torch.stack(outputs, dim=1).flatten(2), matrix.flatten(2)]


def wkv7(
    size: int,
    table: Tensor,
    r: Tensor,
    k: Tensor,
    v: Tensor,
    change: Tensor,
    unit: Tensor,
    erasing: Tensor,
    state: Tensor,
) -> list[Tensor]:
    """Decays the state, erases what it holds at `unit`, adds k times v, and reads it at r."""
    r, k, v, unit, erasing = (x.to(table.dtype) for x in (r, k, v, unit, erasing))
    decay = torch.exp(-math.exp(-0.5) * torch.sigmoid(table[0] + change))
    matrix, outputs = _split(state, size), []
    keys = _by_key(size, r, k, decay, unit, erasing)
    for (r_t, k_t, w_t, unit_t, erasing_t), v_t in zip(keys, _by_value(size, v), strict=True):
        held = (matrix * unit_t).sum(1, keepdim=True)
        matrix = matrix * w_t - held * erasing_t + k_t * v_t
        outputs.append((matrix * r_t).sum(1))
    return [torch.stack(outputs, dim=1).flatten(2), matrix.flatten(2)]


def mix6(size: int, table: Tensor, x: Tensor, before: Tensor, *changes: Tensor) -> list[Tensor]:
    """Five mixes of a token with the one before, each with a share that depends on the token."""
    wide = x.to(table.dtype)
    gap = before - wide
    return [(wide + gap * (row + c)).to(x.dtype) for row, c in zip(table, changes, strict=True)]


def keys7(size: int, table: Tensor, k: Tensor, change: Tensor) -> list[Tensor]:
    """The key to write at, the unit key to erase at, and that times the rate of erasing."""
    a0, k_k, k_a = table
    wide, rate = k.to(table.dtype), torch.sigmoid(a0 + change)
    unit = F.normalize(_split(wide * k_k, size), dim=-1, eps=1e-12).flatten(2)
    return [y.to(k.dtype) for y in (wide * (1 + (rate - 1) * k_a), unit, unit * rate)]


def values7(size: int, table: Tensor, v: Tensor, first: Tensor, change: Tensor) -> Tensor:
    wide = v.to(table.dtype)
    return (wide + (first - wide) * torch.sigmoid(table[0] + change)).to(v.dtype)


def norm6(size: int, table: Tensor, y: Tensor, *rkv_and_gate: Tensor) -> Tensor:
    """Adds the current token's bonus, normalises each head, and gates through SiLU."""
    *rkv, gate = (x.to(table.dtype) for x in rkv_and_gate)
    normed = _head_norm(size, table, y + _bonus(size, table, *rkv))
    return (normed * F.silu(gate)).to(rkv_and_gate[0].dtype)


def norm7(size: int, table: Tensor, y: Tensor, *rkv_and_gate: Tensor) -> Tensor:
    """Normalises each head, adds the current token's bonus, and gates."""
    *rkv, gate = (x.to(table.dtype) for x in rkv_and_gate)
    return ((_head_norm(size, table, y) + _bonus(size, table, *rkv)) * gate).to(
        rkv_and_gate[0].dtype
    )


def _head_norm(size: int, table: Tensor, y: Tensor) -> Tensor:
    return (
        F.layer_norm(_split(y, size), (size,), eps=HEAD_NORM_EPS).flatten(2) * table[0] + table[1]
    )


def _bonus(size: int, table: Tensor, r: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return (_split(r * k * table[2], size).sum(-1, keepdim=True) * _split(v, size)).flatten(2)


def _split(x: Tensor, size: int) -> Tensor:
    return x.unflatten(-1, (-1, size))


def _by_key(size: int, *sequences: Tensor) -> list[tuple[Tensor, ...]]:
    """For each step, each sequence as (batch, key, head, 1)."""
    turned = (_split(x, size).transpose(2, 3)[..., None].unbind(1) for x in sequences)
    return list(zip(*turned, strict=True))


def _by_value(size: int, sequence: Tensor) -> tuple[Tensor, ...]:
    """For each step: (batch, 1, head, value)."""
    return _split(sequence, size)[:, :, None].unbind(1)
