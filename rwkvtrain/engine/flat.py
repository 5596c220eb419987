"""Flat parameters, as in FSDP: DeepSpeed and DDP spend several launches on each parameter.

During a run the layers own only their frozen weights. For the trainable ones, an eager forward
binds views to them as plain attributes, and backward concatenates the views' gradients. Under
autocast, the matrices' views are of a 16-bit copy of the flat parameter.
"""

import re
import weakref
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rwkvtrain.engine.optimizers import Groups
from rwkvtrain.models.interface import Model

ALIGNMENT = 64  # of each weight, for the matrix products and the kernels' vector loads
_IN_A_BLOCK = re.compile(r"(.*?)\.\d+\.")  # captures the ModuleList's name, such as `blocks`
_TOP_PRIORITY = 1 << 62  # of the nodes that are ready, autograd runs the highest number first


@dataclass(frozen=True)
class ParameterView:
    """Where a weight lies in the parameter that the optimizer steps."""

    parameter: nn.Parameter
    start: int
    shape: torch.Size

    @property
    def stop(self) -> int:
        return self.start + self.shape.numel()

    def of(self, flat: Tensor) -> Tensor:
        """The weight's part of any tensor that is shaped like the parameter."""
        return flat.detach().view(-1)[self.start : self.stop].view(self.shape)


@dataclass(frozen=True)
class FlatOptions:
    device: torch.device
    dtype: torch.dtype
    max_numel: int
    # If set, a smaller cap for the first flat parameter, whose gradient is ready last.
    first_flat_numel: int = 0


class FlatParameter(nn.Module):
    def __init__(
        self,
        network: nn.Module,
        names: Sequence[str],
        options: FlatOptions,
        compute_dtype: torch.dtype,
    ) -> None:
        """It takes the named weights out of their layers. Forward reads them in `compute_dtype`."""
        super().__init__()
        weights = [network.get_parameter(name) for name in names]
        sizes = [_aligned(weight.numel()) for weight in weights]
        self.flat_param = nn.Parameter(
            torch.zeros(sum(sizes), device=options.device, dtype=options.dtype)
        )
        self.parameter_views: dict[str, ParameterView] = {}
        self._owners: list[tuple[nn.Module, str]] = []  # each weight's layer and attribute
        self._compute_dtype, start = compute_dtype, 0
        for name, weight, size in zip(names, weights, sizes, strict=True):
            self.parameter_views[name] = ParameterView(self.flat_param, start, weight.shape)
            self.parameter_views[name].of(self.flat_param).copy_(weight.detach())
            path, _, attribute = name.rpartition(".")
            self._owners.append((layer := network.get_submodule(path), attribute))
            layer._parameters[attribute] = None  # unlike `del`, this keeps the parameters' order
            start += size
        self._compute_copy: Tensor | None = None
        self.compute_views: list[Tensor] = []
        self._padding = torch.zeros(ALIGNMENT, device=options.device, dtype=compute_dtype)

    def cast_weights(self) -> None:
        """The first call must follow the engine's start, since ZeRO moves a parameter's data."""
        if self._compute_copy is None:
            self._compute_copy = self.flat_param.detach().to(self._compute_dtype)
            self.compute_views = [
                view.of(self._compute_copy) for view in self.parameter_views.values()
            ]
        elif self._compute_dtype != self.flat_param.dtype:  # otherwise it is the same memory
            self._compute_copy.copy_(self.flat_param.detach())

    def bind_views(self) -> None:
        weights = _Split.apply(self.flat_param, self)
        if node := weights[0].grad_fn:
            # Autograd runs the oldest node last. Raise its priority, so that the all-reduce of
            # this gradient overlaps the rest of backward.
            node._set_sequence_nr(_TOP_PRIORITY)
        for (layer, attribute), weight in zip(self._owners, weights, strict=True):
            vars(layer)[attribute] = weight

    def concat_grads(self, grads: Sequence[Tensor]) -> Tensor:
        parts = []
        for grad in grads:
            parts.append(grad.reshape(-1))
            if gap := -grad.numel() % ALIGNMENT:
                parts.append(self._padding[:gap])
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def unflatten(self) -> None:
        for (layer, attribute), view in zip(
            self._owners, self.parameter_views.values(), strict=True
        ):
            vars(layer).pop(attribute, None)
            layer._parameters[attribute] = nn.Parameter(view.of(self.flat_param))


class _Split(torch.autograd.Function):
    """Forward copies nothing: it hands out the views that `cast_weights` has prepared."""

    @staticmethod
    def forward(ctx: Any, flat_param: Tensor, flat: FlatParameter) -> tuple[Tensor, ...]:
        # The layers hold this node. A strong reference back would be a cycle through C++, which
        # Python's collector cannot free.
        ctx.flat = weakref.proxy(flat)
        ctx.set_materialize_grads(False)
        return tuple(view.detach() for view in flat.compute_views)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor, None]:
        pairs = zip(grads, ctx.flat.compute_views, strict=True)
        filled = [torch.zeros_like(view) if grad is None else grad for grad, view in pairs]
        return ctx.flat.concat_grads(filled), None


def flatten(
    model: Model, groups: Groups, options: FlatOptions, compute_dtype: torch.dtype
) -> tuple[list[FlatParameter], Groups]:
    """The flat parameters, and the optimizer's groups with those in their weights' place.

    Each holds neighbouring weights of one group, one stack of blocks and one compute dtype. The
    embedding, the head and tied weights stay as they are.
    """
    compute_dtypes = model.compute_dtypes(compute_dtype)
    names = _names_of_untied(model)
    flats, new_groups = [], []
    for group in groups:
        alike: dict[tuple[str, torch.dtype], dict[str, Tensor]] = {}
        for weight in group["params"]:
            if stack := _IN_A_BLOCK.match(name := names.get(weight, "")):
                key = stack[1], compute_dtypes.get(weight, options.dtype)
                alike.setdefault(key, {})[name] = weight
        flattened: set[Tensor] = set()
        own_flats = []
        for (_, dtype), weights in alike.items():
            for members in _split_by_size(weights, options):
                if len(members) > 1 or dtype != options.dtype:
                    ordered = model.in_kernel_order(members)
                    own_flats.append(FlatParameter(model.network, ordered, options, dtype))
                    flattened.update(weights[name] for name in members)
        # ZeRO concatenates a group's parameters. The flat ones go first, because only their sizes
        # are aligned.
        alone = [weight for weight in group["params"] if weight not in flattened]
        new_groups.append(group | {"params": [flat.flat_param for flat in own_flats] + alone})
        flats += own_flats
    return flats, new_groups


def _names_of_untied(model: Model) -> dict[Tensor, str]:
    named = list(model.network.named_parameters(remove_duplicate=False))
    uses = Counter(weight for _, weight in named)
    return {weight: name for name, weight in named if uses[weight] == 1}


def _split_by_size(weights: Mapping[str, Tensor], options: FlatOptions) -> Iterator[list[str]]:
    members: list[str] = []
    size, max_numel = 0, options.first_flat_numel or options.max_numel
    for name, weight in weights.items():
        if members and size + _aligned(weight.numel()) > max_numel:
            yield members
            members, size, max_numel = [], 0, options.max_numel
        members.append(name)
        size += _aligned(weight.numel())
    yield members


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
