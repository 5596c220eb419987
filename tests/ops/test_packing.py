"""Packed sequences, for every op with a state, on every backend: each as if it were alone."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkvtrain.ops import catalogue
from rwkvtrain.ops.backend import ReferenceBackend
from rwkvtrain.ops.catalogue import GATED_LIF, LIF, WKV4, multihead_op, random_inputs, token_shift
from tests.conftest import cuda_backend
from tests.ops.cases import assert_close, assert_packed_matches_float64, packing_of

RECURRENT = {op.name: op for op in (WKV4, LIF, GATED_LIF, token_shift(3, torch.float32))}
RECURRENT |= {f"{name} by heads": multihead_op(name, 12) for name in ("wkv5", "wkv6", "wkv7")}
TILED = {f"{name} in tiles": multihead_op(name, 64) for name in ("wkv5", "wkv6", "wkv7")}
# Empty, single, and around the borders of a chunk, a task, and a tile or span.
LENGTHS = st.lists(st.sampled_from([0, 1, 2, 7, 8, 9, 16, 17, 33, 65, 128, 131]), max_size=4)


@pytest.mark.parametrize("name", RECURRENT | TILED)
@settings(max_examples=4)
@given(
    lengths=LENGTHS, last=st.integers(1, 20), slack=st.sampled_from([0, 140]), carried=st.booleans()
)
def test_each_sequence_runs_as_if_alone(backend, name, lengths, last, slack, carried):
    op, channels = (TILED[name], 64) if name in TILED else (RECURRENT[name], 24)
    assert_packed_matches_float64(backend, op, [*lengths, last, 0], channels, slack, carried)


@pytest.mark.gpu
@pytest.mark.parametrize("op", [WKV4, LIF], ids=lambda op: op.name)
def test_sequences_may_end_in_any_launch(op):
    assert_packed_matches_float64(cuda_backend(150), op, [301, 0, 150, 3, 151], 19)


def test_a_packing_must_be_that_of_the_batch():
    packed = cuda_backend().with_packing(packing_of([3, 4], cuda_backend().device))
    inputs = [x.to(packed.device) for x in random_inputs(WKV4, (1, 9, 8), torch.float32)]
    with pytest.raises(ValueError, match="packing of another batch"):
        packed.run(WKV4, *inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize(("head_size", "tables"), [(64, 1), (10, 2)])
def test_rope_and_its_gradient(backend, dtype, head_size, tables):
    shape, device = (2, 5, 9 * head_size), getattr(backend, "device", "cpu")
    x, grad = (random_inputs(catalogue.rope(head_size), shape, dtype, seed)[0] for seed in (0, 1))
    cos, sin = torch.randn(2, tables, 5, head_size, generator=torch.Generator().manual_seed(0))

    def results(on, *tensors):
        y = on.rope(tensors[0].requires_grad_(), *tensors[2:])
        return y, *torch.autograd.grad(y, tensors[0], tensors[1])

    expected = results(ReferenceBackend(), *(tensor.double() for tensor in (x, grad, cos, sin)))
    found = results(backend, *(tensor.to(device) for tensor in (x, grad, cos, sin)))
    for ours, truth in zip(found, expected, strict=True):
        assert_close("rope", ours, truth)


def test_dropout_keeps_its_input_s_type_and_shape(backend):
    x = torch.ones(37, 24, dtype=torch.float16)
    found = backend.dropout(x.to(getattr(backend, "device", "cpu")), 0.5, 3)
    assert found.dtype == torch.float16
    assert torch.equal(found.cpu(), ReferenceBackend().dropout(x, 0.5, 3))
