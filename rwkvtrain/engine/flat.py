"""Many weights held as a few flat parameters, since an engine's work grows with their number."""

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

ALIGNMENT = 64  # of each weight, for the matrix products and the kernels' wide loads
_IN_A_BLOCK = re.compile(r"(.*?)\.\d+\.")  # the group is the name of the stack of blocks
_BEFORE_ALL_OTHERS = 1 << 62  # of the nodes that are ready, autograd runs the highest number first


@dataclass(frozen=True)
class Slot:
    """Where a weight lies in the parameter that the engine knows."""

    parameter: nn.Parameter
    start: int
    shape: torch.Size

    @property
    def stop(self) -> int:
        return self.start + self.shape.numel()

    def within(self, whole: Tensor) -> Tensor:
        """The weight's part of a tensor that is shaped like the parameter."""
        return whole.detach().view(-1)[self.start : self.stop].view(self.shape)


@dataclass(frozen=True)
class Storage:
    device: torch.device
    dtype: torch.dtype
    most_elements: int  # in one flat parameter


class Flat(nn.Module):
    """Takes weights out of their layers, and lends them back as views for each forward."""

    def __init__(
        self, network: nn.Module, names: Sequence[str], storage: Storage, used_as: torch.dtype
    ) -> None:
        super().__init__()
        weights = [network.get_parameter(name) for name in names]
        sizes = [_aligned(weight.numel()) for weight in weights]
        self.whole = nn.Parameter(
            torch.zeros(sum(sizes), device=storage.device, dtype=storage.dtype)
        )
        self.slots: dict[str, Slot] = {}
        self._homes: list[tuple[nn.Module, str]] = []
        self._used_as, start = used_as, 0
        for name, weight, size in zip(names, weights, sizes, strict=True):
            self.slots[name] = Slot(self.whole, start, weight.shape)
            self.slots[name].within(self.whole).copy_(weight.detach())
            path, _, attribute = name.rpartition(".")
            self._homes.append((layer := network.get_submodule(path), attribute))
            layer._parameters[attribute] = None  # which keeps its place in the order
            start += size
        self._working: Tensor | None = None
        self.views: list[Tensor] = []
        self._padding = torch.zeros(ALIGNMENT, device=storage.device, dtype=used_as)

    def refresh(self) -> None:
        """After each change of the parameter, and not before the engine has given it its place."""
        if self._working is None:
            self._working = self.whole.detach().to(self._used_as)
            self.views = [slot.within(self._working) for slot in self.slots.values()]
        elif self._used_as != self.whole.dtype:
            self._working.copy_(self.whole.detach())

    def lend(self) -> None:
        weights = _Split.apply(self.whole, self)
        if node := weights[0].grad_fn:
            # Made first, it would run last, and the exchange could not overlap backward.
            node._set_sequence_nr(_BEFORE_ALL_OTHERS)
        for (layer, attribute), weight in zip(self._homes, weights, strict=True):
            vars(layer)[attribute] = weight

    def joined(self, gradients: Sequence[Tensor]) -> Tensor:
        parts = []
        for gradient in gradients:
            parts.append(gradient.reshape(-1))
            if gap := -gradient.numel() % ALIGNMENT:
                parts.append(self._padding[:gap])
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def give_back(self) -> None:
        for (layer, attribute), slot in zip(self._homes, self.slots.values(), strict=True):
            vars(layer).pop(attribute, None)
            layer._parameters[attribute] = nn.Parameter(slot.within(self.whole))


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, whole: Tensor, flat: Flat) -> tuple[Tensor, ...]:
        # The layers hold this node, and the collector cannot see a cycle that passes through one.
        ctx.flat = weakref.proxy(flat)
        ctx.set_materialize_grads(False)
        return tuple(view.detach() for view in flat.views)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor, None]:
        pairs = zip(gradients, ctx.flat.views, strict=True)
        return ctx.flat.joined([torch.zeros_like(v) if g is None else g for g, v in pairs]), None


def flatten(
    model: Model, groups: Groups, storage: Storage, compute_dtype: torch.dtype
) -> tuple[list[Flat], Groups]:
    """The flat parameters, and the optimizer's groups with those in their weights' place.

    A flat holds neighbours from one group and one stack of blocks. The embedding, the head and tied
    weights stay as they are.
    """
    used_as = model.weight_types(compute_dtype)
    names = _names_of_untied(model)
    flats, new_groups = [], []
    for group in groups:
        alike: dict[tuple[str, torch.dtype], dict[str, Tensor]] = {}
        for weight in group["params"]:
            if stack := _IN_A_BLOCK.match(name := names.get(weight, "")):
                kind = stack[1], used_as.get(weight, storage.dtype)
                alike.setdefault(kind, {})[name] = weight
        taken: set[Tensor] = set()
        made = []
        for (_, dtype), weights in alike.items():
            for stage in _stages(weights, storage.most_elements):
                if len(stage) > 1 or dtype != storage.dtype:
                    made.append(Flat(model.network, model.in_reading_order(stage), storage, dtype))
                    taken.update(weights[name] for name in stage)
        # Flats come first: ZeRO packs a group end to end, and only their sizes are aligned.
        alone = [weight for weight in group["params"] if weight not in taken]
        new_groups.append(group | {"params": [flat.whole for flat in made] + alone})
        flats += made
    return flats, new_groups


def _names_of_untied(model: Model) -> dict[Tensor, str]:
    named = list(model.network.named_parameters(remove_duplicate=False))
    uses = Counter(weight for _, weight in named)
    return {weight: name for name, weight in named if uses[weight] == 1}


def _stages(weights: Mapping[str, Tensor], most_elements: int) -> Iterator[list[str]]:
    stage: list[str] = []
    size = 0
    for name, weight in weights.items():
        if stage and size + _aligned(weight.numel()) > most_elements:
            yield stage
            stage, size = [], 0
        stage.append(name)
        size += _aligned(weight.numel())
    yield stage


def _aligned(size: int) -> int:
    return size + -size % ALIGNMENT
