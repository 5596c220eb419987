"""Random inputs for an op, and the comparison of a backend with the float64 reference."""

import torch

from rwkvtrain.ops.backend import LIF, WKV4, Backend

FP32_ERROR = 2e-5  # what a thousand steps of fp32 may add up to


def random_inputs(op, shape, dtype=torch.float32, seed=0, key_range=3.0):
    generator = torch.Generator().manual_seed(seed)

    def uniform(size, low, high):
        return low + (high - low) * torch.rand(size, generator=generator)

    if op is LIF:
        return [uniform(shape, -2, 4).to(dtype)]
    decay, bonus = -uniform(shape[2:], -8, 3).exp(), uniform(shape[2:], -3, 3)
    sequences = uniform(shape, -key_range, key_range), uniform(shape, -2, 2), uniform(shape, -4, 4)
    return [decay, bonus, *(x.to(dtype) for x in sequences)]


def scale_free(op, state):
    """A WKV state may be stored under any exponent; this is what it stands for."""
    if op is not WKV4:
        return state
    numerator, denominator, top = state.unbind(1)
    return torch.stack([numerator / denominator, denominator.log() + top], dim=1)


def results(backend, op, inputs, state, wide=False):
    """Output, state and all gradients, of a loss that depends on both output and state."""
    device = getattr(backend, "device", "cpu")
    dtype = inputs[-1].dtype
    leaves = [(x.double() if wide else x).detach().to(device).requires_grad_() for x in inputs]
    if state is not None:
        state = (state.double() if wide else state).detach().to(device).requires_grad_()
    output, new_state = backend.run(op, *leaves, state=state)
    meaning = scale_free(op, new_state)
    generator = torch.Generator().manual_seed(1)
    weights = [torch.randn(x.shape, generator=generator).to(dtype).to(x) for x in (output, meaning)]
    leaves += [] if state is None else [state]
    gradients = torch.autograd.grad([output, meaning], leaves, weights)
    names = ["output", "state", *(f"gradient {index}" for index in range(len(leaves)))]
    return dict(zip(names, (x.detach().cpu() for x in (output, meaning, *gradients)), strict=True))


def assert_matches_float64(backend, op, shape, dtype=torch.float32, carried=True, **options):
    inputs = random_inputs(op, shape, dtype, **options)
    state = None
    if carried:
        earlier = random_inputs(op, (shape[0], 5, shape[2]), **options | {"seed": 99})
        state = Backend().run(op, *earlier)[1]
    expected = results(Backend(), op, inputs, state, wide=True)
    found = results(backend, op, inputs, state)
    assert found["output"].dtype == dtype
    assert found["state"].dtype == torch.float32
    for name, value in found.items():
        # Arithmetic in fp32, then one rounding to the tensor's own type.
        tolerance = FP32_ERROR + torch.finfo(value.dtype).eps / 2
        error = (value - expected[name]).abs().max() / expected[name].abs().max().clamp(min=1)
        assert error <= tolerance, f"{op.name} {name}: off by {error:.1e}"
