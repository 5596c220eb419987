"""The mixers of RWKV-7, under upstream's weight names. `x_*` are shares of the token before."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from rwkvtrain.models.family import BlockCost, Family, Shapes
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
from rwkvtrain.models.spec import RWKV7, ModelSpec
from rwkvtrain.ops.backend import Stream
from rwkvtrain.ops.catalogue import SQUARED_RELU, head_op

# Layer 0 leaves its values under this key of its state, and the stack hands them to the others.
FIRST_VALUE = "first_value"


class TimeMix(HeadMixer):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__(spec)
        for letter in "rwkvag":
            self.register_parameter(f"x_{letter}", share(spec))
        for letter, rank in zip("wavg", spec.ranks, strict=True):
            if letter != "v" or layer:
                if letter != "g":
                    self.register_parameter(f"{letter}0", blank(1, 1, spec.n_att))
                self.register_parameter(f"{letter}1", blank(spec.n_embd, rank))
                self.register_parameter(f"{letter}2", blank(rank, spec.n_att))
        self.k_k, self.k_a = blank(1, 1, spec.n_att), blank(1, 1, spec.n_att)
        self.r_k = blank(spec.n_att // spec.head_size, spec.head_size)

    def forward(
        self, stream: Stream, norm: MixingNorm, state: State, compute: Compute
    ) -> tuple[Stream, State]:
        def weight(name: str) -> Tensor:
            return getattr(self, name)

        def fused(name: str, *inputs: Tensor) -> Tensor:
            return compute.backend.run(head_op(name, self.size), *inputs)[0]

        def values(mix: Tensor) -> Tensor:
            if (first := state.get(FIRST_VALUE)) is None:
                return self.value(mix)
            change = mix @ weight("v1") @ weight("v2")
            start = table(stream.base, weight("v0"))
            return fused("values7", start, self.value(mix), first, change)

        layers = (
            self.receptance,
            self.key,
            values,
            lambda mix: (mix @ weight("w1")).tanh() @ weight("w2"),
            lambda mix: mix @ weight("a1") @ weight("a2"),
            lambda mix: (mix @ weight("g1")).sigmoid() @ weight("g2"),
        )
        shares = (1 - table(stream.base, *(weight(f"x_{letter}") for letter in "rkvwag"))).unbind()
        x, (r, k, v, decay, rate, gate), shift = norm(stream, shares, layers, state, compute)
        k, unit, erasing = fused("keys7", table(x, weight("a0"), self.k_k, self.k_a), k, rate)
        inputs = [r, k, v, decay, unit, erasing]
        y, matrix = self._recur("wkv7", table(x, weight("w0")), inputs, state, compute)
        gated = fused("norm7", self.ln_x(x, self.r_k), y, r, k, v, gate)
        first = {} if FIRST_VALUE in state else {FIRST_VALUE: v}
        return Stream(x, self.output(gated)), {"shift": shift, "wkv": matrix} | first

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        super().initialise(layer, spec)
        depth, rest = layer / max(1, spec.n_layer - 1), 1 - layer / spec.n_layer
        across = torch.linspace(0, 1, spec.n_att)
        within = torch.linspace(-1, 1, spec.head_size).repeat(spec.n_att // spec.head_size)
        tilt, zigzag = across - 0.5, within * within.abs()
        powers = {"r": 0.2, "g": 0.2, "w": 0.9, "a": 0.9, "k": 0.7, "v": 0.7}
        starts = {f"x_{letter}": 1 - ramp(spec, power * rest) for letter, power in powers.items()}
        starts |= {
            "w0": -5.5 + 6 * across ** (1 + depth**0.3) + 2.5 * zigzag,
            "a0": -0.19 + 0.3 * zigzag + 0.4 * tilt,
            "v0": 0.73 - 0.4 * tilt,
            "k_k": 0.71 - 0.1 * tilt,
            "k_a": torch.tensor(1.02),
            "r_k": torch.tensor(-0.04),
        }
        for name, parameter in self.named_parameters(recurse=False):
            if name in starts:
                parameter.copy_(starts[name])
            elif name.endswith("2"):
                init_orthogonal(parameter, 0.1)
            else:
                parameter.zero_()


class ChannelMix(nn.Module):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.x_k = share(spec)
        self.key = nn.Linear(spec.n_embd, spec.n_ffn, bias=False)
        self.value = nn.Linear(spec.n_ffn, spec.n_embd, bias=False)

    def forward(
        self, stream: Stream, norm: MixingNorm, state: State, compute: Compute
    ) -> tuple[Stream, State]:
        x, (key,), shift = norm(stream, [1 - self.x_k], [self.key], state, compute)
        return Stream(x, self.value(compute.backend.run(SQUARED_RELU, key)[0])), {"shift": shift}

    def initialise(self, layer: int, spec: ModelSpec) -> None:
        self.x_k.copy_(1 - ramp(spec, (1 - layer / spec.n_layer) ** 4))
        init_orthogonal(self.key.weight)
        self.value.weight.zero_()


def _ranks(width: int) -> tuple[int, ...]:
    """Of w, a, v and g: multiples of 32 that grow with the root of the width, as upstream's."""
    return tuple(32 * max(1, round(factor * width**0.5 / 32)) for factor in (2.5, 2.5, 1.7, 5))


def _first_block_s_values(spec: ModelSpec) -> Shapes:
    rank = spec.ranks[2]
    return {
        "blocks.0.att.v0": (1, 1, spec.n_att),
        "blocks.0.att.v1": (spec.n_embd, rank),
        "blocks.0.att.v2": (rank, spec.n_att),
    }


def _deep_embed(keys: Collection[str]) -> str | None:
    # RWKV-7b has the weights of 7a as well, so it comes first.
    marks = {".qkv.qq.": "RWKV-7b (DeepEmbed attention)", ".ffn.s_emb": "RWKV-7a (DeepEmbed)"}
    for mark, variant in marks.items():
        if any(mark in key for key in keys):
            return (
                f"an {variant} model, which is not supported. Use a plain RWKV-7 file, such as one "
                "whose name starts with rwkv7-g1 or RWKV-x070"
            )
    return None


_STATE_ADVICE = """The `rwkv` package ignores an RWKV-7's tuned state unless you pass it in:
    weights, state = torch.load({path!r}), model.generate_zero_state()
    for block in range(model.n_layer):
        state[3 * block + 1].copy_(weights[f"blocks.{{block}}.att.time_state"])
    logits, state = model.forward(tokens, state)"""

RWKV7_FAMILY = Family(
    RWKV7,
    time_mix=TimeMix,
    channel_mix=ChannelMix,
    ops=("keys7", "values7", "wkv7", "norm7", "squared_relu", "dropout"),
    mixes=(6, 1),
    ranks=_ranks,
    marker_key="k_k",
    head_size_key="r_k",
    rank_keys=("w2", "a2", "v2", "g2"),
    other_version=_deep_embed,
    unused_weights=_first_block_s_values,
    defaults={"adam_eps": 1e-18},
    rate_scales={"w0": 2.0},
    state_advice=_STATE_ADVICE,
    cost=BlockCost(fp32_vectors=4.5, narrow_vectors=12, launches=89, recurrence_flops=36),
)
