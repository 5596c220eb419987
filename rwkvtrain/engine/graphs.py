"""A batch's forward and backward as CUDA graphs: recorded once, and replayed without Python.

Backward is one pass of autograd that is cut into several graphs. Between them the engine gets the
finished gradients, so that their exchange overlaps the rest.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rwkvtrain.data.rows import IGNORE
from rwkvtrain.engine.cuda_recorder import CudaRecorder
from rwkvtrain.ops.reference import Scale

_MOST_PIECES = 12  # of backward


class Batch(NamedTuple):
    """All that differs from one forward to the next."""

    tokens: Tensor
    targets: Tensor
    scale: Scale
    seeds: Tensor | None  # of dropout


Forward = Callable[[Batch], tuple[Tensor, Tensor]]  # gives the loss and the cross-entropy


@dataclass(frozen=True)
class _Piece:
    replay: Callable[[], None]
    gradients: dict[nn.Parameter, Tensor]  # the buffers that it finishes


class CapturedBatch:
    def __init__(
        self, module: nn.Module, forward: Forward, example: Batch, recorder: CudaRecorder
    ) -> None:
        """`example` is of the largest shape, all on the device. Its tensors become the buffers."""
        self._buffers = example
        assert isinstance(example.scale, Tensor)
        self._loss_gradient = example.scale.clone()
        self._pieces: list[_Piece] = []
        # A recording must end on the thread that began it, so backward stays on this one.
        with recorder.session(), torch.autograd.set_multithreading_enabled(False):
            # Kernels are compiled, and cuBLAS allocates for the stream, on first use.
            with unhooked(module, lambda *_: None):
                forward(example)[0].backward(self._loss_gradient)
            release_memory()
            self._record(module, forward, recorder)

    def _record(self, module: nn.Module, forward: Forward, recorder: CudaRecorder) -> None:
        waiting = {parameter for parameter in module.parameters() if parameter.requires_grad}
        enough = sum(parameter.numel() for parameter in waiting) / _MOST_PIECES
        finished: dict[nn.Parameter, Tensor] = {}

        def end_piece() -> None:
            self._pieces.append(_Piece(recorder.end(), dict(finished)))
            finished.clear()

        def collect(parameter: nn.Parameter, gradient: Tensor) -> None:
            finished[parameter] = gradient
            waiting.remove(parameter)
            if waiting and sum(map(Tensor.numel, finished)) >= enough:
                end_piece()
                recorder.begin()

        with unhooked(module, collect):
            recorder.begin()
            loss, entropy = forward(self._buffers)
            self._replay_forward = recorder.end()
            recorder.begin()
            loss.backward(self._loss_gradient)
            end_piece()
        self._loss, self._entropy = loss.detach(), entropy.detach()

    def replay(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Like `forward`: the loss's backward gives the module's parameters their gradients."""
        self._load(batch)
        self._replay_forward()
        loss = self._loss.clone()
        for piece in reversed(self._pieces):
            first = self._loss_gradient if piece is self._pieces[0] else None
            loss = _Replayed.apply(loss, piece, first, *piece.gradients)
        return loss, self._entropy.clone()

    def replay_unheard(self, batch: Batch) -> tuple[Tensor, dict[nn.Parameter, Tensor]]:
        """The loss and the gradients of `batch.scale` times it. The engine hears nothing."""
        self._load(batch)
        self._loss_gradient.fill_(batch.scale)
        self._replay_forward()
        gradients: dict[nn.Parameter, Tensor] = {}
        for piece in self._pieces:
            piece.replay()
            gradients |= piece.gradients
        return self._loss, gradients

    def _load(self, batch: Batch) -> None:
        buffers, (rows, length) = self._buffers, batch.tokens.shape
        if batch.tokens.shape != buffers.tokens.shape:  # the rest is padding, and scores nothing
            buffers.tokens.zero_()
            buffers.targets.fill_(IGNORE)
        buffers.tokens[:rows, :length].copy_(batch.tokens, non_blocking=True)
        buffers.targets[:rows, :length].copy_(batch.targets, non_blocking=True)
        assert isinstance(buffers.scale, Tensor)
        buffers.scale.fill_(batch.scale)
        if buffers.seeds is not None and batch.seeds is not None:
            buffers.seeds.copy_(batch.seeds, non_blocking=True)


class _Replayed(torch.autograd.Function):
    """Passes the loss on, and replays one piece in backward."""

    @staticmethod
    def forward(
        ctx: Any, loss: Tensor, piece: _Piece, loss_gradient: Tensor | None, *_: Tensor
    ) -> Tensor:
        ctx.piece, ctx.loss_gradient = piece, loss_gradient
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.loss_gradient is not None:
            ctx.loss_gradient.copy_(gradient)
        ctx.piece.replay()
        # The piece still holds these, so autograd copies or adds them, and never takes one over.
        return gradient, None, None, *ctx.piece.gradients.values()


@contextmanager
def unhooked(module: nn.Module, collect: Callable[[nn.Parameter, Tensor], None]) -> Iterator[None]:
    """Backward hands each gradient to `collect`, and neither DDP nor DeepSpeed hears of it."""
    places: Sequence[tuple[Any, str, nn.Parameter]] = [
        (layer._parameters, name, parameter)
        for layer in module.modules()
        for name, parameter in layer._parameters.items()
        if parameter is not None and parameter.requires_grad
    ]

    def alias_of(parameter: nn.Parameter) -> nn.Parameter:
        def hand_over(alias: Any) -> None:
            gradient, alias.grad = alias.grad, None
            collect(parameter, gradient)

        alias = nn.Parameter(parameter.detach())
        alias.register_post_accumulate_grad_hook(hand_over)
        return alias

    aliases = {parameter: alias_of(parameter) for _, _, parameter in places}
    try:
        for holder, name, parameter in places:
            holder[name] = aliases[parameter]
        yield
    finally:
        for holder, name, parameter in places:
            holder[name] = parameter


def release_memory() -> None:
    """Graphs allocate from a pool of their own, which cannot draw on what torch has cached."""
    # A backward that failed on this thread leaves its tasks queued, with their tensors.
    with torch.enable_grad():
        torch.zeros((), requires_grad=True).clone().backward()
    gc.collect()
    torch.cuda.empty_cache()
