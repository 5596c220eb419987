"""A batch's forward and backward as CUDA graphs: captured once, and replayed without Python.

Backward is captured in one pass of autograd, but cut into several graphs. Between two replays, DDP
or DeepSpeed gets the finished gradients, so that their all-reduce overlaps the rest of backward.
"""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rwkvtrain.engine.graph_pool import GraphPool, syncs_forbidden
from rwkvtrain.objectives.batch import Batch
from rwkvtrain.objectives.objective import Loss

_MAX_BACKWARD_GRAPHS = 12


@dataclass(frozen=True)
class _BackwardGraph:
    replay: Callable[[], None]
    grads: dict[nn.Parameter, Tensor]  # the static buffers that it finishes


def capture(
    module: nn.Module, static_batches: Sequence[Batch], pool: GraphPool, warm_up_all: bool = False
) -> list["CapturedGraphs"]:
    """Capture each batch's graphs. Pass the largest first, and every field on the device.

    The others reuse its memory and its gradients' buffers, so only one may be under way at a time.
    The module's own hooks are bypassed: once a run is under way, DeepSpeed's wait for the device.
    """
    grad_buffers: dict[nn.Parameter, Tensor] = {}
    # A capture must end on the thread that began it, so backward may not use autograd's own.
    with pool.side_stream(), torch.autograd.set_multithreading_enabled(False):
        # The warm-up: on first use, kernels are compiled and cuBLAS allocates its workspace.
        for static_batch in static_batches if warm_up_all else static_batches[:1]:
            with without_hooks(module), syncs_forbidden():
                module.forward(static_batch).loss_sum.backward(
                    torch.as_tensor(static_batch.expected_grad_output)
                )
        release_memory()
        return [
            CapturedGraphs(module, static_batch, pool, grad_buffers)
            for static_batch in static_batches
        ]


class CapturedGraphs:
    def __init__(
        self,
        module: nn.Module,
        static_batch: Batch,
        pool: GraphPool,
        grad_buffers: dict[nn.Parameter, Tensor],
    ) -> None:
        self._static_batch = static_batch
        self._static_grad_loss = torch.as_tensor(static_batch.expected_grad_output).clone()
        self._backward_graphs: list[_BackwardGraph] = []
        self._grad_buffers = grad_buffers
        self._capture(module, pool)

    def _capture(self, module: nn.Module, pool: GraphPool) -> None:
        pending = {parameter for parameter in module.parameters() if parameter.requires_grad}
        numel_per_graph = sum(parameter.numel() for parameter in pending) / _MAX_BACKWARD_GRAPHS
        finished: dict[nn.Parameter, Tensor] = {}

        def end_graph() -> None:
            self._backward_graphs.append(_BackwardGraph(pool.end_capture(), dict(finished)))
            finished.clear()

        def on_grad(parameter: nn.Parameter, grad: Tensor) -> None:
            finished[parameter] = buffer = self._grad_buffers.setdefault(parameter, grad)
            if buffer is not grad:
                buffer.copy_(grad)
            pending.remove(parameter)
            if pending and sum(map(Tensor.numel, finished)) >= numel_per_graph:
                end_graph()
                pool.begin_capture()

        with without_hooks(module, on_grad):
            pool.begin_capture()
            loss = module.forward(self._static_batch)
            self._replay_forward = pool.end_capture()
            pool.begin_capture()
            loss.loss_sum.backward(self._static_grad_loss)
            end_graph()
        self._static_loss = Loss(loss.loss_sum.detach(), loss.metric_sums.detach())

    def holds(self, batch: Batch) -> bool:
        return batch.length <= self._static_batch.length

    def replay(self, batch: Batch, lends_grads: bool = False) -> Loss:
        """Like the module's forward: the loss's backward gives its parameters their gradients.

        With `lends_grads` those are the graphs' own buffers, which the next replay overwrites.
        """
        self._static_batch.copy_(batch)
        self._replay_forward()
        total = self._static_loss.loss_sum.clone()
        # A chain of autograd nodes, built from its far end, so that backward meets them in order.
        for graph in reversed(self._backward_graphs):
            grad_loss = self._static_grad_loss if graph is self._backward_graphs[0] else None
            total = _ReplayInBackward.apply(total, graph, grad_loss, lends_grads, *graph.grads)
        return Loss(total, self._static_loss.metric_sums.clone())

    def replay_without_hooks(self, batch: Batch) -> tuple[Tensor, dict[nn.Parameter, Tensor]]:
        """The loss, and the gradients of the multiplied loss. No parameter gets them."""
        self._static_batch.copy_(batch)
        self._static_grad_loss.fill_(batch.expected_grad_output)
        self._replay_forward()
        grads: dict[nn.Parameter, Tensor] = {}
        for graph in self._backward_graphs:
            graph.replay()
            grads |= graph.grads
        return self._static_loss.loss_sum, grads


class _ReplayInBackward(torch.autograd.Function):
    """The identity on the loss. Its backward replays one graph, and returns its gradients."""

    @staticmethod
    def forward(
        ctx: Any,
        loss: Tensor,
        graph: _BackwardGraph,
        static_grad_loss: Tensor | None,
        lends_grads: bool,
        *_: Tensor,
    ) -> Tensor:
        ctx.graph, ctx.static_grad_loss, ctx.lends_grads = graph, static_grad_loss, lends_grads
        return loss.detach()

    @staticmethod
    def backward(ctx: Any, grad_loss: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.static_grad_loss is not None:
            ctx.static_grad_loss.copy_(grad_loss)
        ctx.graph.replay()
        # Autograd copies a buffer into `.grad`, since we hold it too. It adopts a detached alias.
        grads = [grad.detach() if ctx.lends_grads else grad for grad in ctx.graph.grads.values()]
        return grad_loss, None, None, None, *grads


@contextmanager
def without_hooks(
    module: nn.Module, on_grad: Callable[[nn.Parameter, Tensor], None] = lambda *_: None
) -> Iterator[None]:
    """Backward hands each gradient to `on_grad`, and the hooks of DDP and DeepSpeed do not fire.

    For this, each parameter is swapped for an alias, which has its memory but not its hooks.
    """
    registered: Sequence[tuple[Any, str, nn.Parameter]] = [
        (layer._parameters, name, parameter)
        for layer in module.modules()
        for name, parameter in layer._parameters.items()
        if parameter is not None and parameter.requires_grad
    ]

    def alias_of(parameter: nn.Parameter) -> nn.Parameter:
        def hook(alias: Any) -> None:
            grad, alias.grad = alias.grad, None
            on_grad(parameter, grad)

        alias = nn.Parameter(parameter.detach())
        alias.register_post_accumulate_grad_hook(hook)
        return alias

    aliases = {parameter: alias_of(parameter) for _, _, parameter in registered}
    try:
        for registry, name, parameter in registered:
            registry[name] = aliases[parameter]
        yield
    finally:
        for registry, name, parameter in registered:
            registry[name] = parameter


def release_memory() -> None:
    """Collect garbage and empty torch's cache, which the graphs' own pool cannot draw on."""
    # A backward that failed on this thread leaves its tasks queued, with their tensors. Any later
    # backward drains that queue.
    with torch.enable_grad():
        torch.zeros((), requires_grad=True).clone().backward()
    gc.collect()
    torch.cuda.empty_cache()
