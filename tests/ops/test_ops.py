"""Every backend against float64, and the reference against the formulas."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkvtrain.ops import catalogue
from rwkvtrain.ops.backend import ReferenceBackend, outputs_of
from rwkvtrain.ops.catalogue import LIF, SQUARED_RELU, WKV4, token_shift
from tests.conftest import cpu_backend
from tests.ops.cases import (
    FP32_ERROR,
    OPS,
    assert_loss_matches_float64,
    assert_matches_float64,
    results,
    scale_free,
)

each_op = pytest.mark.parametrize("op", OPS, ids=lambda op: op.name)
HALVES = [torch.float16, torch.bfloat16]


def random_inputs(op, shape, dtype=torch.float32):
    return catalogue.random_inputs(op, shape, dtype)


def on(backend, tensors):
    return [x.to(getattr(backend, "device", "cpu")) for x in tensors]


def test_reference_wkv_is_the_weighted_average():
    w, u, k, v, r = (x.double() for x in random_inputs(WKV4, (2, 9, 3)))
    output, _ = ReferenceBackend().run(WKV4, w, u, k, v, r)
    for t in range(9):
        weights = [((t - 1 - s) * w + k[:, s]).exp() for s in range(t)] + [(u + k[:, t]).exp()]
        average = sum(weight * v[:, s] for s, weight in enumerate(weights)) / sum(weights)
        torch.testing.assert_close(output[:, t], r[:, t].sigmoid() * average)


def test_reference_wkv_gradients_match_finite_differences():
    inputs = [x.double().requires_grad_() for x in random_inputs(WKV4, (1, 5, 2))]
    state = ReferenceBackend().run(WKV4, *inputs)[1].detach().requires_grad_()

    def run(state, *inputs):
        output, new_state = ReferenceBackend().run(WKV4, *inputs, state=state)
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


@pytest.mark.slow
@each_op
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
@pytest.mark.parametrize("carried", [False, True])
def test_output_state_and_gradients(backend, op, dtype, carried):
    assert_matches_float64(backend, op, (2, 150, 37), dtype, carried)


@pytest.mark.slow
@pytest.mark.parametrize("op", [WKV4, LIF], ids=lambda op: op.name)
@pytest.mark.parametrize("length", [1, 17, 1025])
def test_keys_of_sixty_in_fp16(backend, op, length):
    assert_matches_float64(backend, op, (3, length, 96), torch.float16, key_range=60)


def test_slow_decay_under_a_large_key_does_not_drift(backend):
    """Adding the decay to an exponent near 60 loses most of its bits, unless that is undone."""
    inputs = random_inputs(WKV4, (1, 1024, 16))
    inputs[0] = -torch.logspace(-6, -2, 16)
    inputs[2] += 55
    inputs[2][:, 0] = 62
    expected = ReferenceBackend().run(WKV4, *(x.double() for x in inputs))[0]
    assert (backend.run(WKV4, *on(backend, inputs))[0].cpu() - expected).abs().max() < FP32_ERROR


@pytest.mark.slow
@each_op
@settings(max_examples=15)
@given(st.integers(1, 3), st.integers(1, 140), st.integers(1, 70), st.integers(0, 999))
def test_any_shape(backend, op, batch, time, channels, seed):
    channels += 3 * (op.name == "token_shift")  # the norm of a few channels is ill-conditioned
    assert_matches_float64(backend, op, (batch, time, channels), seed=seed)


@each_op
def test_pieces_with_carried_state_equal_the_whole(backend, op):
    inputs = [x.requires_grad_() for x in on(backend, random_inputs(op, (2, 64, 8)))]
    whole = outputs_of(backend.run(op, *inputs)[0])[-1]
    pieces, state = [], None
    for start in range(0, 64, 16):
        before = None if state is None else state.clone()
        part = [x if x.ndim < 3 else x[:, start : start + 16] for x in inputs]
        output, new_state = backend.run(op, *part, state=state)
        assert before is None or torch.equal(state, before)
        pieces, state = [*pieces, outputs_of(output)[-1]], new_state
    joined = torch.cat(pieces, dim=1)
    torch.testing.assert_close(joined, whole)
    gradients = [torch.autograd.grad(y.square().sum(), inputs) for y in (joined, whole)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@each_op
def test_overflow_reaches_the_gradient(backend, op):
    """Loss scaling relies on that."""
    inputs = [x.requires_grad_() for x in on(backend, random_inputs(op, (1, 20, 4), torch.float16))]
    output = outputs_of(backend.run(op, *inputs)[0])[-1]
    gradients = torch.autograd.grad(output, inputs, torch.full_like(output, math.inf))
    assert not gradients[-1][output != 0].isfinite().any()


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


@pytest.mark.slow
@pytest.mark.parametrize(("count", "width"), [(1, 5), (2, 700), (6, 257)])
def test_any_number_of_mixes_at_any_width(backend, count, width):
    assert_matches_float64(backend, token_shift(count, torch.float32), (2, 67, width))


def test_the_norm_survives_a_large_mean(backend):
    op = token_shift(3, torch.float32)
    params, residual = random_inputs(op, (1, 5, 64))
    expected = ReferenceBackend().run(
        token_shift(3, torch.float64), params.double(), (residual + 300).double()
    )[0][1]
    found = backend.run(op, *on(backend, [params, residual + 300]))[0][1]
    assert (found.cpu() - expected).abs().max() < 1e-3 * expected.abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("dtype", HALVES, ids=str)
def test_squared_relu_s_gradient_is_within_two_roundings(backend, dtype):
    (x,) = on(backend, random_inputs(SQUARED_RELU, (2, 50, 64), dtype))
    output, _ = backend.run(SQUARED_RELU, x.requires_grad_())
    (gradient,) = torch.autograd.grad(output.sum(), x)
    # Below 2**-12, fp16 cannot hold the square.
    torch.testing.assert_close(gradient, 2 * x.relu(), rtol=torch.finfo(dtype).eps, atol=2**-11)


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, *HALVES], ids=str)
def test_the_loss_on_a_padded_neox_vocabulary(backend, dtype):
    assert_loss_matches_float64(backend, 5, 50277, 27, dtype)


@settings(max_examples=15)
@given(st.integers(1, 9), st.integers(1, 2500), st.integers(0, 70), st.integers(0, 999))
def test_the_loss_at_any_size(backend, rows, vocab_size, padding, seed):
    assert_loss_matches_float64(backend, rows, vocab_size, padding, seed=seed)


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_broken_logit_shows_in_loss_and_gradient(backend, bad):
    logits, targets = on(backend, [torch.ones(1, 300), torch.tensor([3])])
    logits[0, 77] = bad
    assert not backend.cross_entropy(logits, targets, 300, 0.0, 1.0)[0, 0].isfinite()
    assert not logits.isfinite().all()


@pytest.mark.parametrize("p", [0.03, 0.5])
def test_dropout_is_the_same_everywhere_and_fair(backend, p):
    (ones,) = on(backend, [torch.ones(3, 301, 111)])
    found, other = (backend.dropout(ones.requires_grad_(), p, seed) for seed in (2**31 - 1, 5))
    assert torch.equal(found.cpu(), ReferenceBackend().dropout(ones.cpu(), p, 2**31 - 1))
    assert torch.equal(torch.autograd.grad(found.sum(), ones)[0], found)
    assert found.mean().item() == pytest.approx(1, abs=0.01)
    dropped = found == 0
    for neighbour in (other == 0, dropped.roll(1, 1), dropped.roll(1, 2)):
        assert (dropped & neighbour).float().mean().item() == pytest.approx(p**2, abs=p / 100)
