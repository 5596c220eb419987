"""`--batch_size auto`: the largest batch that fits."""

import dataclasses
from collections.abc import Callable

import torch
from torch.func import functional_call

from rwkvtrain import console, hardware, stopping
from rwkvtrain.config import Settings
from rwkvtrain.errors import UserError
from rwkvtrain.models.interface import Model
from rwkvtrain.models.loss import Objective
from rwkvtrain.planning import cards
from rwkvtrain.planning.advice import MOST_WINDOWS
from rwkvtrain.planning.costs import Costs, Setup
from rwkvtrain.planning.workload import Workload
from rwkvtrain.schedule import largest_divisor


def most_useful(settings: Settings, processes: int, windows: int) -> int:
    """A larger batch would exceed the global one, or leave a pass with hardly any steps."""
    if not settings.global_batch:
        return max(1, min(MOST_WINDOWS, windows // (10 * processes * settings.grad_accum)))
    if settings.global_batch % processes:
        raise UserError(
            f"A global batch of {settings.global_batch} cannot be shared by {processes} processes. "
            f"Pass a --global_batch that divides by {processes}."
        )
    return min(MOST_WINDOWS, settings.global_batch // processes)


def with_batch(settings: Settings, largest: int, processes: int) -> Settings:
    """If nothing seems to fit, one window is still worth a try."""
    size, turns = max(1, largest), settings.grad_accum
    if settings.global_batch:
        size = largest_divisor(share := settings.global_batch // processes, size)
        turns = share // size
    console.say(f"Batch: --batch_size {size} --grad_accum {turns}, chosen to fit the memory")
    return settings.with_choices(batch_size=size, grad_accum=turns)


def largest_here(model: Model, costs: Costs, device: torch.device, limit: int) -> int:
    # A CPU process that takes too much is killed, and ZeRO-3's weights may not fit a card whole.
    if device.type == "cpu" or costs.setup.stage == 3:
        return costs.largest_batch(limit)
    return largest_by_trial(model, costs, device, limit)


def largest_for_scoring(model: Model, settings: Settings, device: torch.device) -> int:
    """Scoring holds less than training a frozen model with --grad_cp would."""
    frozen = dataclasses.replace(Workload.of(model), trained=0)
    costs = Costs(settings, frozen, Setup(cards.at_hand(device), 1, 0, False))
    return max(1, costs.changed(grad_cp=True).largest_batch(MOST_WINDOWS))


def largest_by_trial(model: Model, costs: Costs, device: torch.device, limit: int) -> int:
    """Run real batches on a copy of the weights, beside a ballast for all that is still to come."""
    settings, objective = costs.settings, Objective(model)
    dtype, parts = hardware.DTYPES[settings.precision], costs.changed(batch_size=1).memory()
    later = parts["weights"] - dtype.itemsize * costs.work.parameters
    later += parts["gradients"] + parts["optimizer"] + parts["runtime"] * (device.type == "cuda")
    later += round(costs.setup.card.memory * 0.05 * (device.type == "cuda"))  # fragmentation

    def step(size: int) -> None:
        ballast = torch.empty(later, dtype=torch.uint8, device=device)
        tensors = {name: buffer.to(device) for name, buffer in objective.named_buffers()}
        for name, parameter in objective.named_parameters():
            copy = tensors[name] = parameter.detach().to(device, dtype)
            if parameter.requires_grad:  # gradients are in the ballast already
                copy.requires_grad_().register_post_accumulate_grad_hook(_forget_gradient)
        tokens = torch.zeros(size, settings.ctx_len, dtype=torch.int64, device=device)
        functional_call(_WholeStep(objective), _prefixed(tensors), (tokens,))
        del ballast

    found = _largest(lambda size: _succeeds(lambda: step(size)), limit)
    torch.cuda.empty_cache()
    return found


class _WholeStep(torch.nn.Module):
    """Backward inside the call, so that what it recomputes sees the same copies."""

    def __init__(self, objective: Objective) -> None:
        super().__init__()
        self.objective = objective

    def forward(self, tokens: torch.Tensor) -> None:
        self.objective(tokens, tokens)[0].backward()


def _prefixed(tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    return {f"objective.{name}": tensor for name, tensor in tensors.items()}


def _forget_gradient(tensor: torch.Tensor) -> None:
    tensor.grad = None


def _succeeds(work: Callable[[], None]) -> bool:
    try:
        work()
    except (RuntimeError, MemoryError) as error:
        if not stopping.is_out_of_memory(error):
            raise
        return False
    return True


def _largest(fits: Callable[[int], bool], limit: int) -> int:
    good, bad = 0, limit + 1
    while bad - good > 1:
        size = (good + bad) // 2
        good, bad = (size, bad) if fits(size) else (good, size)
    return good
