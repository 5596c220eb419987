"""The two mixers of RWKV-4 and SpikeGPT, under upstream's weight names."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.ops.backend import WKV4, Backend

# What a layer carries from one call to the next. An empty one starts a text.
State = dict[str, Tensor]

# From scratch, these learn at a multiple of the rate.
LR_SCALES = {"time_decay": 2.0, "time_first": 3.0}


@dataclass(frozen=True)
class Compute:
    backend: Backend
    dtype: torch.dtype  # of the matrix products; the residual stream is fp32 or better


def init_orthogonal(weight: Tensor, gain: float = 1.0) -> None:
    rows, columns = weight.shape
    nn.init.orthogonal_(weight, gain * math.sqrt(max(1.0, rows / columns)))


def _init_output(weight: Tensor, spec: ModelSpec) -> None:
    # Zero, as in RWKV, would leave every neuron far below its threshold. See docs/models.md.
    init_orthogonal(weight, 1.0 if spec.spiking else 0.0)


def _mixed(x: Tensor, state: State, dtype: torch.dtype, *shares: Tensor) -> list[Tensor]:
    """For each share: that much of a token's input, and the rest from the token before."""
    first = state["shift"].to(x.dtype) if state else torch.zeros_like(x[:, :1])
    before = torch.cat([first, x[:, :-1]], dim=1)
    change = x - before
    return [torch.addcmul(before, change, share.to(x.dtype)).to(dtype) for share in shares]


def _last(x: Tensor) -> Tensor:
    return x[:, -1:].clone()  # a view would keep the whole sequence alive


def _share(spec: ModelSpec) -> nn.Parameter:
    return nn.Parameter(torch.empty(1, 1, spec.n_embd))


def _ramp(share: Tensor, power: float) -> Tensor:
    width = share.shape[-1]
    return (torch.arange(width) / width) ** power


class TimeMix(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.time_decay = nn.Parameter(torch.empty(spec.n_att))
        self.time_first = nn.Parameter(torch.empty(spec.n_att))
        self.time_mix_k, self.time_mix_v, self.time_mix_r = (_share(spec) for _ in range(3))
        self.key = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.value = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.receptance = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.output = nn.Linear(spec.n_att, spec.n_embd, bias=False)

    def forward(self, x: Tensor, state: State, compute: Compute) -> tuple[Tensor, State]:
        shares = self.time_mix_k, self.time_mix_v, self.time_mix_r
        xk, xv, xr = _mixed(x, state, compute.dtype, *shares)
        decay, bonus = -self.time_decay.to(x.dtype).exp(), self.time_first.to(x.dtype)
        inputs = decay, bonus, self.key(xk), self.value(xv), self.receptance(xr)
        gated, sums = compute.backend.run(WKV4, *inputs, state=state.get("wkv"))
        return self.output(gated), {"shift": _last(x), "wkv": sums}

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        depth, rest = layer / max(1, spec.n_layer - 1), 1 - layer / spec.n_layer
        self.time_decay.copy_(-5 + 8 * torch.linspace(0, 1, spec.n_att) ** (0.7 + 1.3 * depth))
        self.time_first.copy_(math.log(0.3) + 0.5 * ((torch.arange(spec.n_att) + 1) % 3 - 1))
        self.time_mix_k.copy_(_ramp(self.time_mix_k, rest))
        self.time_mix_v.copy_(_ramp(self.time_mix_v, rest) + 0.3 * depth)
        self.time_mix_r.copy_(_ramp(self.time_mix_r, rest / 2))
        init_orthogonal(self.value.weight)
        for silent in (self.key, self.receptance):
            silent.weight.zero_()
        _init_output(self.output.weight, spec)


class ChannelMix(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.time_mix_k, self.time_mix_r = _share(spec), _share(spec)
        self.key = nn.Linear(spec.n_embd, spec.n_ffn, bias=False)
        self.receptance = nn.Linear(spec.n_embd, spec.n_embd, bias=False)
        self.value = nn.Linear(spec.n_ffn, spec.n_embd, bias=False)

    def forward(self, x: Tensor, state: State, compute: Compute) -> tuple[Tensor, State]:
        xk, xr = _mixed(x, state, compute.dtype, self.time_mix_k, self.time_mix_r)
        active = F.relu(self.key(xk))
        # Not square(), which autocast on CUDA would widen to fp32.
        output = torch.sigmoid(self.receptance(xr)) * self.value(active * active)
        return output, {"shift": _last(x)}

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        for share in (self.time_mix_k, self.time_mix_r):
            share.copy_(_ramp(share, 1 - layer / spec.n_layer))
        init_orthogonal(self.key.weight)
        self.receptance.weight.zero_()
        _init_output(self.value.weight, spec)
