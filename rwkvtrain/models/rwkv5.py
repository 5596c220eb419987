"""The mixers of RWKV-5.2 and RWKV-6, under upstream's weight names."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from rwkvtrain.models import rwkv4
from rwkvtrain.models.family import BlockCost, Family
from rwkvtrain.models.layers import (
    Compute,
    HeadMixer,
    MixingNorm,
    State,
    blank,
    init_orthogonal,
    ramp,
    share,
    table,
)
from rwkvtrain.models.spec import RWKV5, RWKV6, ModelSpec
from rwkvtrain.ops.backend import Stream
from rwkvtrain.ops.catalogue import head_op


class _GatedMixer(HeadMixer):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.time_faaaa = blank(spec.n_att // spec.head_size, spec.head_size)
        self.gate = nn.Linear(spec.n_embd, spec.n_att, bias=False)

    def _finish(self, x: Tensor, y: Tensor, rkv_and_gate: list[Tensor], compute: Compute) -> Stream:
        rows = self.ln_x(x, self.time_faaaa)
        gated, _ = compute.backend.run(head_op("norm6", self.size), rows, y, *rkv_and_gate)
        return Stream(x, self.output(gated))

    def _initialise_shared(self, layer: int, spec: ModelSpec) -> tuple[Tensor, list[Tensor]]:
        """Return the decay, and the current token's share in k, v, r and g."""
        super().initialise(layer, spec)
        depth, rest = layer / max(1, spec.n_layer - 1), 1 - layer / spec.n_layer
        across, wave = torch.linspace(0, 1, spec.n_att), (torch.arange(spec.n_att) + 1) % 3 - 1
        self.time_faaaa.view(-1).copy_(depth * (1 - across) + 0.1 * wave)
        init_orthogonal(self.gate.weight, 0.1)
        k, r = ramp(spec, rest), ramp(spec, rest / 2)
        return -6 + 5 * across ** (0.7 + 1.3 * depth), [k, k + 0.3 * depth, r, r]


class TimeMix5(_GatedMixer):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec)
        self.time_decay = blank(*self.time_faaaa.shape)
        self.time_mix_k, self.time_mix_v = share(spec), share(spec)
        self.time_mix_r, self.time_mix_g = share(spec), share(spec)

    def forward(
        self, stream: Stream, norm: MixingNorm, state: State, compute: Compute
    ) -> tuple[Stream, State]:
        shares = self.time_mix_r, self.time_mix_k, self.time_mix_v, self.time_mix_g
        layers = self.receptance, self.key, self.value, self.gate
        x, inputs, shift = norm(stream, shares, layers, state, compute)
        y, matrix = self._recur("wkv5", table(x, self.time_decay), inputs[:3], state, compute)
        return self._finish(x, y, inputs, compute), {"shift": shift, "wkv": matrix}

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        decay, shares = self._initialise_shared(layer, spec)
        self.time_decay.view(-1).copy_(decay)
        for letter, values in zip("kvrg", shares, strict=True):
            getattr(self, f"time_mix_{letter}").copy_(values)


class TimeMix6(_GatedMixer):
    """Its `time_maa` weights are shares of the token before, not of the current one."""

    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec)
        mixing, decaying = spec.ranks
        for letter in "xwkvrg":
            self.register_parameter(f"time_maa_{letter}", share(spec))
        self.time_maa_w1 = blank(spec.n_embd, 5 * mixing)
        self.time_maa_w2 = blank(5, mixing, spec.n_embd)
        self.time_decay = blank(1, 1, spec.n_att)
        self.time_decay_w1 = blank(spec.n_embd, decaying)
        self.time_decay_w2 = blank(decaying, spec.n_att)

    def forward(
        self, stream: Stream, norm: MixingNorm, state: State, compute: Compute
    ) -> tuple[Stream, State]:
        lead, *rows = (getattr(self, f"time_maa_{letter}") for letter in "xwkvrg")
        shares = torch.ones_like(lead), torch.zeros_like(lead), 1 - lead
        layers = _same, _same, lambda mix: mix @ self.time_maa_w1
        x, (now, before, low), shift = norm(stream, shares, layers, state, compute)
        parts = zip(low.tanh().chunk(5, dim=-1), self.time_maa_w2, strict=True)
        changes = [part @ weight for part, weight in parts]
        op = head_op("mix6", self.size)
        (xw, xk, xv, xr, xg), _ = compute.backend.run(op, table(x, *rows), now, before, *changes)
        rkv = [self.receptance(xr), self.key(xk), self.value(xv)]
        change = (xw @ self.time_decay_w1).tanh() @ self.time_decay_w2
        y, matrix = self._recur("wkv6", table(x, self.time_decay), [*rkv, change], state, compute)
        return self._finish(x, y, [*rkv, self.gate(xg)], compute), {"shift": shift, "wkv": matrix}

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        decay, shares = self._initialise_shared(layer, spec)
        self.time_decay.copy_(decay)
        for letter, values in zip("xwkvrg", [shares[0], shares[0], *shares], strict=True):
            getattr(self, f"time_maa_{letter}").copy_(1 - values)
        for first, second in (
            (self.time_maa_w1, self.time_maa_w2),
            (self.time_decay_w1, self.time_decay_w2),
        ):
            first.zero_()
            second.uniform_(-0.01, 0.01)


class ChannelMix6(rwkv4.ChannelMix):
    SHARES = ("time_maa_k", "time_maa_r")

    def _shares(self) -> list[Tensor]:
        return [1 - values for values in super()._shares()]

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        super().initialise(layer, spec)
        for values in super()._shares():
            values.copy_(1 - ramp(spec, (1 - layer / spec.n_layer) ** 3))


def _same(x: Tensor) -> Tensor:
    return x


def _earlier_rwkv5(keys: Collection[str]) -> str | None:
    if "blocks.0.att.time_faaaa" in keys and "blocks.0.att.gate.weight" in keys:
        return None
    return "an RWKV-5.0 or 5.1 model. Of RWKV-5, only 5.2 is supported"


def _ffn_width(width: int) -> int:
    return max(32, int(3.5 * width) // 32 * 32)


RWKV5_FAMILY = Family(
    RWKV5,
    time_mix=TimeMix5,
    channel_mix=rwkv4.ChannelMix,
    ops=("wkv5", "norm6", "squared_relu", "gated_add", "dropout"),
    mixes=(4, 2),
    ffn_width=_ffn_width,
    marker_key="ln_x.weight",
    head_size_key="time_faaaa",
    other_version=_earlier_rwkv5,
    rate_scales_from_scratch={"time_decay": 2.0},
    not_in_transformers="is plain RWKV-4",
    cost=BlockCost(fp32_vectors=3.5, narrow_vectors=7, launches=51, recurrence_flops=20),
)
RWKV6_FAMILY = Family(
    RWKV6,
    time_mix=TimeMix6,
    channel_mix=ChannelMix6,
    ops=("mix6", "wkv6", "norm6", "squared_relu", "gated_add", "dropout"),
    mixes=(3, 2),
    ffn_width=_ffn_width,
    ranks=lambda width: (32, 64),
    marker_key="time_maa_x",
    head_size_key="time_faaaa",
    rank_keys=("time_maa_w2", "time_decay_w2"),
    rate_scales_from_scratch={"time_decay": 2.0},
    not_in_transformers="is plain RWKV-4",
    cost=BlockCost(fp32_vectors=3.5, narrow_vectors=21, launches=94, recurrence_flops=20),
)
