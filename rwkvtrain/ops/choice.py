"""Pick the best backend that builds and agrees with the reference."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.ops.backend import Backend, BackendError, Stream, outputs_of
from rwkvtrain.ops.catalogue import CROSS_ENTROPY, DROPOUT, Op, every_op, head_ops, random_inputs
from rwkvtrain.ops.cpu import CpuBackend


@dataclass(frozen=True)
class Choice:
    backend: Backend
    summary: str
    fell_back: bool = False


@functools.cache
def choose(
    name: str, t_max: int, device: torch.device, dtype: torch.dtype, head_size: int = 0
) -> Choice:
    """`auto` falls back to the reference; a backend that was asked for by name fails instead."""
    native = "cuda" if device.type == "cuda" else "cpu"
    if name == "auto" and dtype == torch.float64:
        name = "reference"
    try:
        backend = build_backend(native if name == "auto" else name, t_max, device)
        if name != "reference":
            self_check(backend, device, dtype, head_size)
    except BackendError as error:
        if name != "auto":
            raise UserError(f"--kernel {name} cannot be used: {error}.") from None
        reason = f"many times slower; the {native} backend cannot be used: {error}"
        return Choice(Backend(), f"reference ({reason})", fell_back=True)
    why = f"the fastest on {device.type.upper()}" if name == "auto" else "as asked"
    return Choice(backend, f"{backend.name} ({backend.description}; {why})")


def build_backend(name: str, t_max: int, device: torch.device) -> Backend:
    if name == "reference":
        return Backend()
    if name != device.type:
        if name == "cuda":
            raise BackendError("the model is not on a GPU. Use --kernel auto")
        raise BackendError("the model is on a GPU. Use --kernel auto, or --device cpu")
    return CpuBackend() if name == "cpu" else _open_cuda(device, t_max)


def _open_cuda(device: torch.device, t_max: int) -> Backend:
    try:
        from rwkvtrain.ops.cuda import CudaBackend

        return CudaBackend(device, t_max)
    except (ImportError, RuntimeError) as error:
        major = (torch.version.cuda or "12").split(".")[0]
        raise BackendError(
            f"NVIDIA's Python bindings do not load ({first_line(error)}). "
            f"Run: pip install 'cuda-bindings=={major}.*'"
        ) from None


@torch.inference_mode(False)
@torch.enable_grad()
def self_check(
    backend: Backend, device: torch.device, dtype: torch.dtype, head_size: int = 0
) -> float:
    """Compare every op with float64 on a small input, and return the worst relative error."""
    tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
    worst = 0.0
    ops = *every_op(dtype), DROPOUT, CROSS_ENTROPY, *(head_ops(head_size) if head_size else ())
    # More than one tile of time with wide loads, and a width that does not allow them.
    cases = [(op, (1, 19, 2 * head_size) if op.by_head else (2, 139, 24)) for op in ops]
    cases += [(op, (1, 5, 19)) for op in ops if not op.by_head]
    if backend.name == "cuda":  # with heads enough to fill the card, the recurrences change tiles
        cases += [(op, (32, 9, 2 * head_size)) for op in ops if op.by_head and op.state_rows]
    for op, shape in cases:
        inputs = random_inputs(op, shape, dtype)
        found = _results(backend, op, [x.to(device, copy=True) for x in inputs])
        expected = _results(Backend(), op, [x.double() for x in inputs])
        for ours, truth in zip(found, expected, strict=True):
            error = float((ours.cpu() - truth).abs().max() / truth.abs().max())
            if not error <= tolerance:
                raise BackendError(
                    f"{op.name} is off by {error:.1e} in its self-check. Try another compiler or "
                    "driver, and report this with the output of `rwkvtrain doctor`"
                )
            worst = max(worst, error)
    return worst


def _results(backend: Backend, op: Op, inputs: list[Tensor]) -> list[Tensor]:
    if op is DROPOUT:
        return [backend.dropout(inputs[0], 0.3, 7)]
    if op is CROSS_ENTROPY:
        logits = inputs[0][0]
        targets = torch.arange(len(logits), device=logits.device) % 17 - 1
        return [backend.cross_entropy(logits, targets, 17, 0.01, 2.0), logits]
    inputs = [x.requires_grad_() for x in inputs]
    if op.name == "mix":
        table, base = inputs
        update = (4 * base.detach()).round().to(op.output_type).requires_grad_()
        seed = torch.tensor(7, dtype=torch.int32, device=base.device)
        outputs = outputs_of(backend.mix(op, table, Stream(base, update, 0.3, seed), None)[0])
        inputs.append(update)
    else:
        outputs = outputs_of(backend.run(op, *inputs)[0])
    # Small whole numbers, which every type holds exactly.
    weights = torch.arange(outputs[0].numel(), device=outputs[0].device) % 7 - 3
    total = torch.stack([(output.flatten() * weights).sum().float() for output in outputs]).sum()
    return [*(output.detach() for output in outputs), *torch.autograd.grad(total, inputs)]
