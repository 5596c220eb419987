"""`--batch_size auto`: the largest batch that fits."""

import bisect
import copy
import dataclasses
from collections.abc import Callable

import torch

from rwkvtrain.base import console, hardware
from rwkvtrain.config.flag_table import AUTO_BATCH
from rwkvtrain.config.schedule import largest_divisor
from rwkvtrain.config.sections import PlanConfig
from rwkvtrain.data.examples import Examples, longest_chat
from rwkvtrain.data.packing import NEVER_LONG, usual_length
from rwkvtrain.engine import graphs, placement
from rwkvtrain.engine.rendezvous import Rendezvous
from rwkvtrain.engine.train_module import TrainModule
from rwkvtrain.models import overflow
from rwkvtrain.models.adapters.nf4 import Nf4Linear
from rwkvtrain.models.interface import Model
from rwkvtrain.objectives.batch import Batch
from rwkvtrain.objectives.objective import Objective
from rwkvtrain.planning import cards, long_chats
from rwkvtrain.planning.advice import MAX_AUTO_BATCH
from rwkvtrain.planning.cluster import Cluster
from rwkvtrain.planning.costs import Costs
from rwkvtrain.planning.model_stats import ModelStats

_NCCL_BYTES = 256 << 20
_FRAGMENTATION = 0.05  # the fraction of a card that the allocator holds but cannot hand out


def max_useful_batch(settings: PlanConfig, processes: int, num_examples: int) -> int:
    """A larger batch would exceed the global one, or leave a pass with hardly any steps."""
    if not settings.global_batch:
        return max(1, min(MAX_AUTO_BATCH, num_examples // (10 * processes * settings.grad_accum)))
    return min(MAX_AUTO_BATCH, settings.global_batch // processes)


def split_of_batch(settings: PlanConfig, largest: int, processes: int) -> tuple[int, int]:
    """(--batch_size, --grad_accum). If nothing seems to fit, one example is still worth a try."""
    size, grad_accum = max(1, largest), settings.grad_accum
    if settings.global_batch:
        size = largest_divisor(per_rank_batch := settings.global_batch // processes, size)
        grad_accum = per_rank_batch // size
    console.say(f"Batch: --batch_size {size} --grad_accum {grad_accum}, chosen to fit the memory")
    return size, grad_accum


def largest_local_batch(
    objective: Objective, costs: Costs, device: torch.device, limit: int
) -> int:
    if not _may_try(costs, device):
        return costs.largest_batch(limit)
    return largest_by_trial(objective, costs, device, limit)


def overflowing_layers(
    objective: Objective, costs: Costs, device: torch.device, batch: Batch
) -> list[str]:
    """Those that overflow fp16 on this batch, in a copy of the model as the engine will hold it.

    They are named as in `Objective.widened`, with the teacher's among them.
    """
    found: list[str] = []

    def search() -> None:
        train_module = _placed_copy(objective, costs, device)
        placed, on_device = train_module.objective, batch.to(device)
        if placed.teacher:  # first, or its overflow would be sought in the student
            placed.teacher.widen_for([on_device])
        overflow.widen(placed.model, lambda: train_module(on_device).metric_sums)
        found.extend(placed.widened)

    if costs.settings.precision == "fp16" and _may_try(costs, device):
        _succeeds(search)
    return found


def _may_try(costs: Costs, device: torch.device) -> bool:
    """A CPU process that takes too much is killed. ZeRO-3's weights may not fit a card whole."""
    return device.type != "cpu" and costs.cluster.zero_stage != 3


def agreed_for_scoring(
    model: Model,
    settings: PlanConfig,
    examples: Examples | None,
    device: torch.device,
    rendezvous: Rendezvous,
    topic: str,
) -> int:
    """The batch size. It refuses a chat that is too long to be scored even alone."""
    longest = longest_chat(examples)
    if longest > NEVER_LONG:
        long_chats.check_scoring(scoring_costs(model, settings, device), longest)
    is_auto = settings.batch_size == AUTO_BATCH
    may_shrink = longest > NEVER_LONG and "batch_size" not in settings.settled
    if not (is_auto or may_shrink):
        return settings.batch_size
    if examples and longest > settings.ctx_len:
        settings = dataclasses.replace(
            settings, ctx_len=max(settings.ctx_len, usual_length(examples))
        )
    largest = min(rendezvous.all_gather(topic, largest_for_scoring(model, settings, device)))
    return largest if is_auto else min(largest, settings.batch_size)


def largest_for_scoring(model: Model, settings: PlanConfig, device: torch.device) -> int:
    return max(1, scoring_costs(model, settings, device).largest_batch(MAX_AUTO_BATCH))


def scoring_costs(model: Model, settings: PlanConfig, device: torch.device) -> Costs:
    """Scoring holds less than training a frozen model with --grad_cp would."""
    frozen = dataclasses.replace(ModelStats.of(model), trainable_numel=0)
    costs = Costs(settings, frozen, Cluster(cards.detect(device), 1, 0, False))
    return costs.with_settings(grad_cp=True, cuda_graphs="off")


def largest_by_trial(objective: Objective, costs: Costs, device: torch.device, limit: int) -> int:
    def fails(size: int) -> bool:
        graphs.release_memory()  # an earlier trial's flat parameters and layers refer to each other
        return not _succeeds(
            lambda: try_batch(objective, costs.with_settings(batch_size=size), device)
        )

    per_process = (costs.settings.global_batch or 0) // costs.cluster.processes
    sizes = [size for size in range(1, limit + 1) if per_process % size == 0]
    with (
        hardware.allocator_capped(device, left_free=_headroom(costs)),
        objective.model.library_patches(),
    ):
        fitting = bisect.bisect_left(sizes, True, key=fails)
    graphs.release_memory()
    if not fitting and costs.layout.uses_graphs and costs.settings.cuda_graphs == "auto":
        return largest_by_trial(objective, costs.with_settings(cuda_graphs="off"), device, limit)
    return sizes[fitting - 1] if fitting else 0


def _headroom(costs: Costs) -> int:
    """Memory that a real run needs beyond its trial: NCCL's buffers, and fragmentation."""
    return _NCCL_BYTES + round(_FRAGMENTATION * costs.cluster.card.memory)


def try_batch(objective: Objective, costs: Costs, device: torch.device) -> None:
    """Run a real batch on a copy of the weights, beside a dummy allocation for the rest.

    The rest is the gradients, the optimizer's state and the graphs.
    The copy has the types that the engine will give it. ZeRO casts every weight, while plain
    training uses autocast, under which a transformer keeps more of its activations in fp32.
    """
    settings, parts = costs.settings, costs.usual_memory()
    to_come = parts["gradients"] + parts["optimizer"] + parts.get("graphs", 0)
    to_come += parts.get("rollouts", 0)
    if settings.rewards.kl_weight:
        to_come += costs.itemsize * costs.model_stats.trainable_numel
    to_come += costs.bytes_kept_for_long_chats
    ballast = torch.empty(to_come, dtype=torch.uint8, device=device)
    train_module = _placed_copy(objective, costs, device)
    if packer := costs.layout.packer:
        batch = objective.dummy_packed_batch(packer.shapes[-1]).to(device)
    else:
        batch = objective.dummy_batch(settings.batch_size, costs.layout.max_length).to(device)
    with (
        graphs.without_hooks(train_module),  # which drops the gradients: the ballast has them
        # After a failure, autograd's own thread would free its tensors at a time of its choosing.
        torch.autograd.set_multithreading_enabled(False),
    ):
        train_module(batch).loss_sum.backward()
    del ballast


def _placed_copy(objective: Objective, costs: Costs, device: torch.device) -> TrainModule:
    placed = placement.for_zero if costs.cluster.zero_stage else placement.for_autocast
    train_module, _ = placed(_shallow_copy(objective), costs.settings, device)
    train_module.cast_weights()
    return train_module


def _shallow_copy(objective: Objective) -> Objective:
    """New layers and parameters around the same weights, of which placing makes copies."""
    model = objective.model
    shared: dict[int, object] = {}
    for weight in model.parameters():
        shared[id(weight)] = torch.nn.Parameter(weight.data, weight.requires_grad)
    for layer in model.modules():
        if isinstance(layer, Nf4Linear):
            shared |= {id(layer.codes): layer.codes, id(layer.scales): layer.scales}
    return copy.deepcopy(objective, shared)


def _succeeds(work: Callable[[], None]) -> bool:
    try:
        work()
    except (RuntimeError, MemoryError) as error:
        if not hardware.is_out_of_memory(error):
            raise
        return False
    return True
