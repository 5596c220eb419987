"""The ops: what each takes and gives, and the formula that specifies it.

Which kernel carries one out is each backend's own business: see `KERNELS` in cpu.py and cuda.py.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from enum import Enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from rwkvtrain.ops import divergence, multihead_reference, reference, sampling


class InputKind(Enum):
    PARAM_VECTOR = "(channels), in fp32"
    PARAM_STACK = "(num_params, channels), in fp32"
    ACTIVATION = "(batch, time, channels), in the type of the matrix products"
    FP32_ACTIVATION = "(batch, time, channels), in fp32: the residual stream, or WKV's output"
    PER_HEAD = "(batch, time, heads), in fp32"


@dataclass(frozen=True)
class Input:
    name: str
    kind: InputKind = InputKind.ACTIVATION
    typical: tuple[float, float] = (-2.0, 4.0)  # the range that checks and benchmarks draw from


@dataclass(frozen=True)
class Op:
    name: str
    inputs: tuple[Input, ...]
    formula: Callable[..., Any]
    outputs: int = 1
    has_per_head_output: bool = False  # one more after those, shaped like a `PER_HEAD` input
    # Last come these once more, by their index among the activations and then the outputs. A second
    # reader takes the repeat, and so the op's own backward adds up the two gradients.
    repeated: tuple[int, ...] = ()
    output_type: torch.dtype | None = None  # where no input has it
    num_params: int = 0
    state_dim: int = 0  # a state is shaped (batch, state_dim, channels)
    initial_state: tuple[float, ...] = ()  # each row's value at a sequence's start, if not zero
    is_multihead: bool = False  # it works on heads of `size` channels
    size: int = 0  # a compile-time constant: the head size, or the number of lerps
    # Turns random inputs, by name, into ones that a model could produce.
    constrain: Callable[["Op", dict[str, Tensor]], None] | None = None

    @property
    def is_stateful(self) -> bool:
        return self.state_dim > 0

    @functools.cached_property
    def kinds(self) -> tuple[InputKind, ...]:
        return tuple(item.kind for item in self.inputs)

    def shapes(self, batch: int, time: int, channels: int) -> list[tuple[int, ...]]:
        small = {
            InputKind.PARAM_VECTOR: (channels,),
            InputKind.PARAM_STACK: (self.num_params, channels),
            InputKind.PER_HEAD: (batch, time, channels // max(1, self.size)),
        }
        return [small.get(kind, (batch, time, channels)) for kind in self.kinds]

    def empty_state(self, like: Tensor, sequences: int = 0) -> Tensor:
        batch, channels = sequences or len(like), like.shape[2]
        dtype = torch.promote_types(like.dtype, torch.float32)
        state = like.new_zeros((batch, self.state_dim, channels), dtype=dtype)
        for row, value in enumerate(self.initial_state):
            if value:
                state[:, row] = value
        return state


@dataclass(frozen=True)
class OpsInUse:
    """What a model runs besides the loss, with its sizes that the kernels' builds depend on."""

    names: tuple[str, ...] = ()
    num_lerps: tuple[int, ...] = ()  # in each of a block's calls of `token_shift`
    n_embd: int = 0
    n_att: int = 0
    n_ffn: int = 0
    head_size: int = 0
    rope_size: int = 0


def _negative_decay(_: Op, inputs: dict[str, Tensor]) -> None:
    inputs["decay"] = -inputs["decay"].exp()


def _normalized_kk(op: Op, inputs: dict[str, Tensor]) -> None:
    """A kk of any other length than 1 would let the state grow without bound."""
    inputs["kk"] = F.normalize(inputs["kk"].unflatten(2, (-1, op.size)), dim=3).flatten(2)
    inputs["kk_a"] = inputs["kk"] * inputs["kk_a"].sigmoid()


_RESIDUAL = Input("residual", InputKind.FP32_ACTIVATION)
WKV4 = Op(
    "wkv4",
    inputs=(
        Input("decay", InputKind.PARAM_VECTOR, typical=(-8, 3)),
        Input("bonus", InputKind.PARAM_VECTOR, typical=(-3, 3)),
        Input("key", typical=(-3, 3)),
        Input("value", typical=(-2, 2)),
        Input("gate", typical=(-4, 4)),
    ),
    formula=reference.wkv4,
    state_dim=3,
    initial_state=(0.0, 0.0, reference.NO_EXPONENT),
    constrain=_negative_decay,
)
LIF = Op("lif", (Input("current"),), reference.lif, state_dim=1)
GATED_LIF = Op("gated_lif", (Input("value"), Input("gate")), reference.gated_lif, state_dim=1)
GATED_ADD = Op("gated_add", (_RESIDUAL, Input("value"), Input("gate")), reference.gated_add)
SQUARED_RELU = Op("squared_relu", (Input("x"),), reference.squared_relu)
SWIGLU = Op("swiglu", (Input("gate"), Input("up")), reference.swiglu)
# These, and `rope`, take other arguments as well, so each has a method of its own in Backend.
DROPOUT = Op("dropout", (_RESIDUAL,), reference.dropout)
CROSS_ENTROPY = Op("cross_entropy", (Input("logits"),), reference.cross_entropy)
DIVERGENCE = Op("divergence", (Input("logits"), Input("teacher_logits")), divergence.divergence)
SAMPLE = Op("sample", (Input("logits"),), sampling.sample)
THIN_PRODUCT = Op("thin_product", (Input("x"),), torch.mm)  # only on CPUs


@functools.cache
def rope(head_size: int) -> Op:
    return Op("rope", (Input("x"),), reference.rope, size=head_size)


@functools.cache
def token_shift(count: int, dtype: torch.dtype) -> Op:
    """For `count` lerps in the type `dtype`."""
    return Op(
        "token_shift",
        inputs=(Input("params", InputKind.PARAM_STACK), _RESIDUAL),
        formula=functools.partial(reference.token_shift, dtype=dtype),
        output_type=dtype,
        num_params=2 + count,
        state_dim=1,
        size=count,
    )


def _activations(*names: str) -> tuple[Input, ...]:
    return tuple(Input(name, typical=(-1.5, 1.5)) for name in names)


_W0 = Input("w0", InputKind.PARAM_STACK, typical=(-7, 2))
_PARAMS = Input("params", InputKind.PARAM_STACK, typical=(-1, 1))
_Y = Input("y", InputKind.FP32_ACTIVATION, (-1.5, 1.5))
_BONUS = Input("bonus", InputKind.PER_HEAD, (-3, 3))
_DDLERP_OFFSETS = _activations("m_w", "m_k", "m_v", "m_r", "m_g")
# The ops of RWKV-5, 6 and 7, still without a head size. Recurrences give their output in fp32.
_RECURRENCES = (
    Op("wkv5", (_W0, *_activations("r", "k", "v")), multihead_reference.wkv5, num_params=1),
    Op("wkv6", (_W0, *_activations("r", "k", "v", "w")), multihead_reference.wkv6, num_params=1),
    Op(
        "wkv7",
        inputs=(_W0, *_activations("r", "k", "v", "w", "kk", "kk_a")),
        formula=multihead_reference.wkv7,
        num_params=1,
        constrain=_normalized_kk,
    ),
)
_PER_TOKEN = (
    Op(
        "ddlerp",
        inputs=(_PARAMS, *_activations("x", "x_prev"), *_DDLERP_OFFSETS),
        formula=multihead_reference.ddlerp,
        outputs=5,
        num_params=5,
    ),
    Op(
        "kv_update",
        inputs=(_PARAMS, *_activations("r", "k", "a", "v", "v_first", "v_gate")),
        formula=multihead_reference.kv_update,
        outputs=4,
        has_per_head_output=True,
        repeated=(0, 4, 9),  # r, v_first and the new v
        num_params=5,
    ),
    Op(
        "gated_group_norm6",
        inputs=(_PARAMS, _Y, *_activations("r", "k", "v", "gate")),
        formula=multihead_reference.gated_group_norm6,
        num_params=3,
    ),
    Op(
        "gated_group_norm7",
        inputs=(_PARAMS, _Y, _BONUS, *_activations("v", "gate")),
        formula=multihead_reference.gated_group_norm7,
        num_params=2,
    ),
)
_MULTIHEAD_OPS = {op.name: op for op in (*_RECURRENCES, *_PER_TOKEN)}


@functools.cache
def multihead_op(name: str, size: int) -> Op:
    """An op of RWKV-5, 6 or 7, for heads of `size` channels."""
    op = _MULTIHEAD_OPS[name]
    return replace(
        op,
        formula=functools.partial(op.formula, size),
        state_dim=size if op in _RECURRENCES else 0,
        is_multihead=True,
        size=size,
    )


def multihead_ops(size: int) -> tuple[Op, ...]:
    return tuple(multihead_op(name, size) for name in _MULTIHEAD_OPS)


def channelwise_ops(dtype: torch.dtype) -> tuple[Op, ...]:
    """One of each op that `Backend.run` takes, but for the multi-head ops."""
    return WKV4, LIF, GATED_LIF, GATED_ADD, SQUARED_RELU, SWIGLU, token_shift(3, dtype)


def random_inputs(
    op: Op,
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    seed: int = 0,
    key_range: float | None = None,
) -> list[Tensor]:
    """On the CPU, in the ranges that training meets. `key_range` replaces that of `key`."""
    generator = torch.Generator().manual_seed(seed)
    inputs = {}
    for item, size in zip(op.inputs, op.shapes(*shape), strict=True):
        low, high = (-key_range, key_range) if key_range and item.name == "key" else item.typical
        values = low + (high - low) * torch.rand(size, generator=generator, device="cpu")
        inputs[item.name] = values.to(dtype if item.kind is InputKind.ACTIVATION else torch.float32)
    if op.constrain:
        op.constrain(op, inputs)
    return list(inputs.values())
