"""RWKV-4 (Peng et al., 2023) and SpikeGPT (Zhu et al., 2023), under RWKV-LM's weight names.

SpikeGPT is RWKV-4 with a layer of leaky integrate-and-fire neurons after each mixer, so that only
spikes are added to the residual stream. `ops/reference.py` has each fused op in plain torch.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from rwkvtrain.models.family import BlockCost, Family
from rwkvtrain.models.layers import (
    ForwardContext,
    LayerState,
    TokenShiftNorm,
    channel_ramp,
    init_orthogonal,
    shift_parameter,
)
from rwkvtrain.models.spec import RWKV4, SPIKEGPT, ModelSpec
from rwkvtrain.ops.backend import Residual
from rwkvtrain.ops.catalogue import GATED_ADD, GATED_LIF, LIF, SQUARED_RELU, WKV4


def _init_output(weight: Tensor, spec: ModelSpec) -> None:
    # RWKV leaves it at zero, which would keep every neuron far below its threshold.
    if spec.spiking:
        init_orthogonal(weight)


class TimeMix(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.spiking = spec.spiking
        self.time_decay = nn.Parameter(torch.empty(spec.n_att))
        self.time_first = nn.Parameter(torch.empty(spec.n_att))
        self.time_mix_k, self.time_mix_v, self.time_mix_r = (
            shift_parameter(spec) for _ in range(3)
        )
        self.key = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.value = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.receptance = nn.Linear(spec.n_embd, spec.n_att, bias=False)
        self.output = nn.Linear(spec.n_att, spec.n_embd, bias=False)

    def forward(
        self, residual: Residual, norm: TokenShiftNorm, state: LayerState, context: ForwardContext
    ) -> tuple[Residual, LayerState]:
        run = context.backend.run
        # k, v, r = W · (μ ⊙ xₜ + (1 − μ) ⊙ xₜ₋₁)
        mus = self.time_mix_k, self.time_mix_v, self.time_mix_r
        projections = self.key, self.value, self.receptance
        x, (k, v, r), shift = norm(residual, lambda: mus, projections, state, context)
        # wkvₜ = (Σ_{i<t} exp((t−1−i)w + kᵢ) vᵢ + exp(u + kₜ) vₜ) / (the same sums without v)
        # rwkv = σ(r) ⊙ wkv
        w = context.constant(self, "w", lambda: -self.time_decay.to(x.dtype).exp())
        u = context.constant(self, "u", lambda: self.time_first.to(x.dtype))
        rwkv, wkv_state = run(WKV4, w, u, k, v, r, state=state.get("wkv"))
        if not self.spiking:
            return Residual(x, self.output(rwkv)), {"shift": shift, "wkv": wkv_state}
        # x = x + LIF(W_o · rwkv)
        spikes, membrane = run(LIF, self.output(rwkv), state=state.get("membrane"))
        return Residual(x, spikes), {"shift": shift, "wkv": wkv_state, "membrane": membrane}

    def init_weights(self, layer: int, spec: ModelSpec) -> None:
        ratio_0_to_1, ratio_1_to_almost0 = (
            layer / max(1, spec.n_layer - 1),
            1 - layer / spec.n_layer,
        )
        self.time_decay.copy_(
            -5 + 8 * torch.linspace(0, 1, spec.n_att) ** (0.7 + 1.3 * ratio_0_to_1)
        )
        self.time_first.copy_(math.log(0.3) + 0.5 * ((torch.arange(spec.n_att) + 1) % 3 - 1))
        self.time_mix_k.copy_(channel_ramp(spec, ratio_1_to_almost0))
        self.time_mix_v.copy_(channel_ramp(spec, ratio_1_to_almost0) + 0.3 * ratio_0_to_1)
        self.time_mix_r.copy_(channel_ramp(spec, ratio_1_to_almost0 / 2))
        init_orthogonal(self.value.weight)
        _init_output(self.output.weight, spec)


class ChannelMix(nn.Module):
    TIME_MIX_NAMES = ("time_mix_k", "time_mix_r")

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spiking = spec.spiking
        for name in self.TIME_MIX_NAMES:
            self.register_parameter(name, shift_parameter(spec))
        self.key = nn.Linear(spec.n_embd, spec.n_ffn, bias=False)
        self.receptance = nn.Linear(spec.n_embd, spec.n_embd, bias=False)
        self.value = nn.Linear(spec.n_ffn, spec.n_embd, bias=False)

    def forward(
        self, residual: Residual, norm: TokenShiftNorm, state: LayerState, context: ForwardContext
    ) -> tuple[Residual, LayerState]:
        run, projections = context.backend.run, (self.key, self.receptance)
        x, (k, r), shift = norm(residual, self._mus, projections, state, context)
        # x = x + σ(r) ⊙ (W_v · relu(k)²)
        kv = self.value(run(SQUARED_RELU, k)[0])
        if not self.spiking:
            return Residual(run(GATED_ADD, x, kv, r)[0]), {"shift": shift}
        # x = x + LIF(σ(r) ⊙ kv)
        spikes, membrane = run(GATED_LIF, kv, r, state=state.get("membrane"))
        return Residual(x, spikes), {"shift": shift, "membrane": membrane}

    def _mus(self) -> list[Tensor]:
        return [getattr(self, name) for name in self.TIME_MIX_NAMES]

    def init_weights(self, layer: int, spec: ModelSpec) -> None:
        for name in self.TIME_MIX_NAMES:
            getattr(self, name).copy_(channel_ramp(spec, 1 - layer / spec.n_layer))
        init_orthogonal(self.key.weight)
        _init_output(self.value.weight, spec)


RWKV4_FAMILY = Family(
    RWKV4,
    time_mix=TimeMix,
    channel_mix=ChannelMix,
    # With SpikeGPT's, since a file may turn out to be either.
    ops=("wkv4", "squared_relu", "gated_add", "lif", "gated_lif", "dropout"),
    time_mix_lerps=3,
    channel_mix_lerps=2,
    lr_scales_from_scratch={"time_decay": 2.0, "time_first": 3.0},
    cost=BlockCost(fp32_vectors=2.2, compute_vectors=6, launches=40),
)
# Its files have the same keys as RWKV-4's; `io/probe.py` tells them apart.
SPIKEGPT_FAMILY = replace(
    RWKV4_FAMILY,
    name=SPIKEGPT,
    defaults={"dropout": 0.03, "adam_eps": 4e-9},
    not_in_transformers="has no spiking neurons",
    cost=BlockCost(fp32_vectors=2.3, compute_vectors=7, launches=42),
)
