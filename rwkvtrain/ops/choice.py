"""Pick the best backend that builds and agrees with the reference."""

import functools
from dataclasses import dataclass

import torch
from torch import Tensor

from rwkvtrain.errors import UserError, first_line
from rwkvtrain.ops.backend import OPS, WKV4, Backend, BackendError, Op
from rwkvtrain.ops.cpu import CpuBackend


@dataclass(frozen=True)
class Choice:
    backend: Backend
    summary: str
    fell_back: bool = False


@functools.cache
def choose(name: str, t_max: int, device: torch.device, dtype: torch.dtype) -> Choice:
    """`auto` falls back to the reference; a backend that was asked for by name fails instead."""
    native = "cuda" if device.type == "cuda" else "cpu"
    if name == "auto" and dtype == torch.float64:
        name = "reference"
    try:
        backend = build_backend(native if name == "auto" else name, t_max, device)
        if name != "reference":
            self_check(backend, device, dtype)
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
def self_check(backend: Backend, device: torch.device, dtype: torch.dtype) -> float:
    """Compare every op with float64 on a small input, and return the worst relative error."""
    tolerance = max(1e-4, 2 * torch.finfo(dtype).eps)
    worst = 0.0
    for op in OPS:
        # Odd sizes, and more steps than one CUDA tile.
        generator = torch.Generator().manual_seed(0)
        shapes = [(19,)] * op.parameters + [(2, 139, 19)] * (op.sequences + 1)
        *inputs, grad = (
            (2 * torch.randn(shape, generator=generator, device="cpu")).to(dtype)
            for shape in shapes
        )
        if op is WKV4:
            inputs[0] = -inputs[0].exp()
        found = _results(backend, op, [x.to(device) for x in inputs], grad.to(device))
        expected = _results(Backend(), op, [x.double() for x in inputs], grad.double())
        for ours, truth in zip(found, expected, strict=True):
            error = float((ours.cpu() - truth).abs().max() / truth.abs().max())
            if not error <= tolerance:
                raise BackendError(
                    f"{op.name} is off by {error:.1e} in its self-check. Try another compiler or "
                    "driver, and report this with the output of `rwkvtrain doctor`"
                )
            worst = max(worst, error)
    return worst


def _results(backend: Backend, op: Op, inputs: list[Tensor], grad: Tensor) -> list[Tensor]:
    inputs = [tensor.detach().requires_grad_() for tensor in inputs]
    output, _ = backend.run(op, *inputs)
    return [output.detach(), *torch.autograd.grad(output, inputs, grad)]
