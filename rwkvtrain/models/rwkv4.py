"""The two mixers of RWKV-4 and SpikeGPT, under upstream's weight names. Each adds to the stream."""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from rwkvtrain.models.family import BlockCost, Family
from rwkvtrain.models.layers import Compute, MixingNorm, State, init_orthogonal, ramp, share
from rwkvtrain.models.spec import RWKV4, SPIKEGPT, ModelSpec
from rwkvtrain.ops.backend import Stream
from rwkvtrain.ops.catalogue import GATED_ADD, GATED_LIF, LIF, SQUARED_RELU, WKV4


def _init_output(weight: Tensor, spec: ModelSpec) -> None:
    # Zero, as in RWKV, would leave every neuron far below its threshold. See docs/models.md.
    init_orthogonal(weight, 1.0 if spec.spiking else 0.0)


class TimeMix(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.spiking = spec.spiking
        self.time_decay = nn.Parameter(torch.empty(spec.n_att))
        self.time_first = nn.Parameter(torch.empty(spec.n_att))
        self.time_mix_k, self.time_mix_v, self.time_mix_r = (share(spec) for _ in range(3))
        self.key = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.value = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.receptance = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.output = nn.Linear(spec.n_att, spec.n_embd, bias=False)

    def forward(
        self, stream: Stream, norm: MixingNorm, state: State, compute: Compute
    ) -> tuple[Stream, State]:
        run, shares = compute.backend.run, (self.time_mix_k, self.time_mix_v, self.time_mix_r)
        layers = self.key, self.value, self.receptance
        x, inputs, shift = norm(stream, shares, layers, state, compute)
        decay, bonus = -self.time_decay.to(x.dtype).exp(), self.time_first.to(x.dtype)
        gated, sums = run(WKV4, decay, bonus, *inputs, state=state.get("wkv"))
        if not self.spiking:
            return Stream(x, self.output(gated)), {"shift": shift, "wkv": sums}
        x, membrane = run(LIF, x, self.output(gated), state=state.get("membrane"))
        return Stream(x), {"shift": shift, "wkv": sums, "membrane": membrane}

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        depth, rest = layer / max(1, spec.n_layer - 1), 1 - layer / spec.n_layer
        self.time_decay.copy_(-5 + 8 * torch.linspace(0, 1, spec.n_att) ** (0.7 + 1.3 * depth))
        self.time_first.copy_(math.log(0.3) + 0.5 * ((torch.arange(spec.n_att) + 1) % 3 - 1))
        self.time_mix_k.copy_(ramp(spec, rest))
        self.time_mix_v.copy_(ramp(spec, rest) + 0.3 * depth)
        self.time_mix_r.copy_(ramp(spec, rest / 2))
        init_orthogonal(self.value.weight)
        for silent in (self.key, self.receptance):
            silent.weight.zero_()
        _init_output(self.output.weight, spec)


class ChannelMix(nn.Module):
    SHARES = ("time_mix_k", "time_mix_r")

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spiking = spec.spiking
        for name in self.SHARES:
            self.register_parameter(name, share(spec))
        self.key = nn.Linear(spec.n_embd, spec.n_ffn, bias=False)
        self.receptance = nn.Linear(spec.n_embd, spec.n_embd, bias=False)
        self.value = nn.Linear(spec.n_ffn, spec.n_embd, bias=False)

    def forward(
        self, stream: Stream, norm: MixingNorm, state: State, compute: Compute
    ) -> tuple[Stream, State]:
        run, shares = compute.backend.run, self._shares()
        x, (key, gate), shift = norm(stream, shares, (self.key, self.receptance), state, compute)
        value = self.value(run(SQUARED_RELU, key)[0])
        if not self.spiking:
            return Stream(run(GATED_ADD, x, value, gate)[0]), {"shift": shift}
        x, membrane = run(GATED_LIF, x, value, gate, state=state.get("membrane"))
        return Stream(x), {"shift": shift, "membrane": membrane}

    def _shares(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.SHARES]

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        for name in self.SHARES:
            getattr(self, name).copy_(ramp(spec, 1 - layer / spec.n_layer))
        init_orthogonal(self.key.weight)
        self.receptance.weight.zero_()
        _init_output(self.value.weight, spec)


RWKV4_FAMILY = Family(
    RWKV4,
    time_mix=TimeMix,
    channel_mix=ChannelMix,
    # With SpikeGPT's, since a file may turn out to be either.
    ops=("wkv4", "squared_relu", "gated_add", "lif", "gated_lif", "dropout"),
    mixes=(3, 2),
    rate_scales_from_scratch={"time_decay": 2.0, "time_first": 3.0},
    cost=BlockCost(fp32_vectors=2.2, narrow_vectors=6, launches=40),
)
# Its files have the same keys as RWKV-4's; `io/probe.py` tells them apart.
SPIKEGPT_FAMILY = replace(
    RWKV4_FAMILY,
    name=SPIKEGPT,
    defaults={"dropout": 0.03, "adam_eps": 4e-9},
    not_in_transformers="has no spiking neurons",
    cost=BlockCost(fp32_vectors=2.3, narrow_vectors=7, launches=42),
)
