"""Every backend against float64, and the reference against the formulas."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkvtrain.ops.backend import LIF, OPS, WKV4, Backend
from tests.conftest import cpu_backend
from tests.ops.cases import FP32_ERROR, assert_matches_float64, random_inputs, results, scale_free

each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
HALVES = [torch.float16, torch.bfloat16]


def on(backend, tensors):
    return [x.to(getattr(backend, "device", "cpu")) for x in tensors]


def test_reference_wkv_is_the_weighted_average():
    w, u, k, v, r = (x.double() for x in random_inputs(WKV4, (2, 9, 3)))
    output, _ = Backend().run(WKV4, w, u, k, v, r)
    for t in range(9):
        weights = [((t - 1 - s) * w + k[:, s]).exp() for s in range(t)] + [(u + k[:, t]).exp()]
        average = sum(weight * v[:, s] for s, weight in enumerate(weights)) / sum(weights)
        torch.testing.assert_close(output[:, t], r[:, t].sigmoid() * average)


def test_reference_wkv_gradients_match_finite_differences():
    inputs = [x.double().requires_grad_() for x in random_inputs(WKV4, (1, 5, 2))]
    state = Backend().run(WKV4, *inputs)[1].detach().requires_grad_()

    def run(state, *inputs):
        output, new_state = Backend().run(WKV4, *inputs, state=state)
        return output, scale_free(WKV4, new_state)

    assert torch.autograd.gradcheck(run, (state, *inputs))


def test_lif_by_hand(backend):
    (current,) = on(backend, [torch.tensor([1.0, 1.5, 4.0, 1.0]).view(1, 4, 1)])
    spikes, membrane = backend.run(LIF, current.requires_grad_())
    assert spikes.flatten().tolist() == [0, 1, 1, 0]  # a charge of exactly 1 fires
    assert membrane.item() == 0.5
    (gradient,) = torch.autograd.grad(spikes[0, 1, 0], current)
    through_reset = 1 - 0.5 / (1 + (math.pi / 2) ** 2)
    assert gradient.flatten().tolist() == pytest.approx([through_reset / 4, 0.5, 0, 0])


@each_op
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("carried", [False, True])
def test_output_state_and_gradients(backend, op, dtype, carried):
    assert_matches_float64(backend, op, (2, 150, 37), dtype, carried)


@each_op
@pytest.mark.parametrize("length", [1, 17, 1025])
def test_keys_of_sixty_in_fp16(backend, op, length):
    assert_matches_float64(backend, op, (3, length, 96), torch.float16, key_range=60)


def test_slow_decay_under_a_large_key_does_not_drift(backend):
    """Adding the decay to an exponent near 60 loses most of its bits, unless that is undone."""
    inputs = random_inputs(WKV4, (1, 1024, 16))
    inputs[0] = -torch.logspace(-6, -2, 16)
    inputs[2] += 55
    inputs[2][:, 0] = 62
    expected = Backend().run(WKV4, *(x.double() for x in inputs))[0]
    assert (backend.run(WKV4, *on(backend, inputs))[0].cpu() - expected).abs().max() < FP32_ERROR


@each_op
@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 140), st.integers(1, 70), st.integers(0, 999))
def test_any_shape(backend, op, batch, time, channels, seed):
    assert_matches_float64(backend, op, (batch, time, channels), seed=seed)


@each_op
def test_pieces_with_carried_state_equal_the_whole(backend, op):
    inputs = [x.requires_grad_() for x in on(backend, random_inputs(op, (2, 64, 8)))]
    whole, _ = backend.run(op, *inputs)
    pieces, state = [], None
    for start in range(0, 64, 16):
        before = None if state is None else state.clone()
        part = [x if x.ndim == 1 else x[:, start : start + 16] for x in inputs]
        output, new_state = backend.run(op, *part, state=state)
        assert before is None or torch.equal(state, before)
        pieces, state = [*pieces, output], new_state
    joined = torch.cat(pieces, dim=1)
    torch.testing.assert_close(joined, whole)
    gradients = [torch.autograd.grad(y.square().sum(), inputs) for y in (joined, whole)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@each_op
def test_overflow_reaches_the_gradient(backend, op):
    """Loss scaling relies on that."""
    inputs = [x.requires_grad_() for x in on(backend, random_inputs(op, (1, 20, 4), torch.float16))]
    output, _ = backend.run(op, *inputs)
    gradients = torch.autograd.grad(output, inputs, torch.full_like(output, math.inf))
    assert not gradients[-1].isfinite().any()


@each_op
def test_cpu_bits_do_not_depend_on_threads(op):
    inputs = random_inputs(op, (1, 40, 300))
    alone = results(cpu_backend(), op, inputs, None)
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close(results(cpu_backend(), op, inputs, None), alone, rtol=0, atol=0)
    finally:
        torch.set_num_threads(1)


def test_a_wrong_shape_never_reaches_a_kernel():
    inputs = random_inputs(WKV4, (2, 5, 8))
    with pytest.raises(ValueError, match="shaped"):
        cpu_backend().run(WKV4, *inputs, state=torch.zeros(1, 3, 8))
