"""The ops in plain torch: the specification that the compiled kernels are checked against.

Sequences are shaped (batch, time, channels) and states (batch, rows, channels). The arithmetic
runs in the state's type, which is fp32 or better, and outputs take the inputs' type.
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

NO_EXPONENT = -1e38
NORM_EPS = 1e-5

# What the loss's gradient is multiplied by; 0 asks for none. A tensor is never read on the host.
GradOutput = float | Tensor


def wants_gradient(grad_output: GradOutput) -> bool:
    return isinstance(grad_output, Tensor) or grad_output != 0


def wkv4(
    decay: Tensor, bonus: Tensor, key: Tensor, value: Tensor, gate: Tensor, state: Tensor
) -> tuple[Tensor, Tensor]:
    """sigmoid(gate) times the average of the values so far.

    The current value has weight exp(bonus + key), and one from n + 1 steps ago has weight
    exp(n * decay + key). The state's rows are the numerator, the denominator and the exponent
    that both are divided by, against overflow. That only sets a scale, so it gets no gradient.
    """
    numerator, denominator, max_exponent = state.unbind(1)
    decay, bonus = decay.to(state.dtype), bonus.to(state.dtype)
    averages = []
    for k, v in zip(key.to(state.dtype).unbind(1), value.to(state.dtype).unbind(1), strict=True):
        new_max = torch.maximum(max_exponent, k + bonus).detach()
        past, now = torch.exp(max_exponent - new_max), torch.exp((k - new_max) + bonus)
        averages.append((past * numerator + now * v) / (past * denominator + now))

        # Subtracting the exponents first is exact, so the rounding of `max_exponent` cancels out.
        new_max = torch.maximum(max_exponent + decay, k).detach()
        past, now = torch.exp((max_exponent - new_max) + decay), torch.exp(k - new_max)
        numerator, denominator, max_exponent = (
            past * numerator + now * v,
            past * denominator + now,
            new_max,
        )
    output = torch.sigmoid(gate.to(state.dtype)) * torch.stack(averages, dim=1)
    return output.to(key.dtype), torch.stack([numerator, denominator, max_exponent], dim=1)


def lif(current: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    """The spikes of a leaky integrate-and-fire neuron.

    Its time constant is 2, its threshold 1, and it resets to 0.
    """
    membrane = state[:, 0]
    spikes = []
    for x in current.to(state.dtype).unbind(1):
        charged = membrane + (x - membrane) / 2
        # A charge that has overflowed gives NaN, where a spike alone would hide it.
        spikes.append(heaviside(charged - 1) + 0 * charged.detach())
        membrane = charged * (1 - spikes[-1])
    return torch.stack(spikes, dim=1).to(current.dtype), membrane[:, None]


def gated_lif(value: Tensor, gate: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
    spikes, state = lif(torch.sigmoid(gate.to(state.dtype)) * value, state)
    return spikes.to(value.dtype), state


def gated_add(residual: Tensor, value: Tensor, gate: Tensor) -> Tensor:
    return residual + torch.sigmoid(gate.to(residual.dtype)) * value


def squared_relu(x: Tensor) -> Tensor:
    active = F.relu(x)
    return active * active  # not square(), which autocast on CUDA would widen to fp32


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """The gate of a Llama-style MLP."""
    wide = torch.promote_types(gate.dtype, torch.float32)
    return (F.silu(gate.to(wide)) * up.to(wide)).to(gate.dtype)


def rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotate each head of x, with channel i and channel i + size / 2 as a pair.

    `cos` and `sin` are shaped (batch or 1, time, size), as transformers makes them.
    """
    heads = x.to(torch.promote_types(x.dtype, torch.float32)).unflatten(2, (-1, cos.shape[2]))
    x1, x2 = heads.chunk(2, dim=3)
    rotated = heads * cos[:, :, None] + torch.cat([-x2, x1], dim=3) * sin[:, :, None]
    return rotated.flatten(2).to(x.dtype)


def dropout(x: Tensor, p: float, seed: int | Tensor) -> Tensor:
    """The mask is a hash of index and seed, so backward can make it again instead of saving it."""
    indices = torch.arange(x.numel(), device=x.device).view(x.shape)
    kept = fmix32(fmix32(indices & 0xFFFFFFFF) ^ seed) >> 8 >= drop_below(p)
    return x * kept * (1 / (1 - p))


def drop_below(p: float) -> int:
    return round(p * 2**24)


def fmix32(bits: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser."""
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ bits >> shift) * factor & 0xFFFFFFFF
    return bits ^ bits >> 16


def token_shift(
    params: Tensor, residual: Tensor, state: Tensor, dtype: torch.dtype
) -> tuple[list[Tensor], Tensor]:
    """Layer norm and token shift: the stream itself, then μ ⊙ x̃ₜ + (1 − μ) ⊙ x̃ₜ₋₁ for each μ.

    The rows of `params` are the norm's weight, its bias, and each μ.
    The state is the last token's norm.
    """
    weight, bias, *mus = params
    normed = F.layer_norm(residual, weight.shape, weight, bias, NORM_EPS)
    before = torch.cat([state, normed[:, :-1]], dim=1)
    shift_delta = normed - before
    lerps = [(before + shift_delta * mu).to(dtype) for mu in mus]
    return [residual, *lerps], normed[:, -1:].clone()  # a view would keep the sequence alive


def cross_entropy(
    logits: Tensor, labels: Tensor, vocab_size: int, penalty: float, grad_output: GradOutput
) -> Tensor:
    """Per row: its cross-entropy and its largest logit squared, or zeros if its target is negative.

    Unless `grad_output` is 0, `logits` is overwritten with it times the gradient of
    cross-entropy + `penalty` × that square. Columns from `vocab_size` on are padding, and get zero.
    """
    in_fp32 = logits[:, :vocab_size].to(torch.promote_types(logits.dtype, torch.float32))
    label_ids, scored = labels[:, None].clamp(min=0), labels[:, None] >= 0
    max_logit, argmax = in_fp32.max(1, keepdim=True)
    logprobs = in_fp32.log_softmax(1)
    results = torch.where(
        scored, torch.cat([-logprobs.gather(1, label_ids), max_logit * max_logit], dim=1), 0
    )
    if wants_gradient(grad_output):
        grad_logits = logprobs.exp_().scatter_add_(1, label_ids, -torch.ones_like(max_logit))
        grad_logits.scatter_add_(1, argmax, 2 * penalty * max_logit)
        logits[:, :vocab_size] = grad_logits.mul_(grad_output).masked_fill_(~scored, 0)
        logits[:, vocab_size:] = 0
    return results


def heaviside(z: Tensor) -> Tensor:
    """1 where z >= 0, else 0, with the arctangent surrogate as its gradient."""
    return _Heaviside.apply(z)


class _Heaviside(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor) -> Tensor:
        ctx.save_for_backward(z)
        return torch.ge(z, 0, out=torch.empty_like(z))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (z,) = ctx.saved_tensors
        return grad / torch.addcmul(z.new_ones(()), z, z, value=math.pi**2)
