"""Move a model to the device, in the dtypes and the flat parameters that an engine trains."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rwkvtrain.base import hardware
from rwkvtrain.config.sections import EngineConfig
from rwkvtrain.engine.flat import FlatOptions, flatten
from rwkvtrain.engine.optimizers import Groups, parameter_groups
from rwkvtrain.engine.train_module import TrainModule
from rwkvtrain.engine.zero_config import automatic_bucket
from rwkvtrain.models.interface import Model, move_weight
from rwkvtrain.models.layers import Constants
from rwkvtrain.objectives.objective import Objective

_SMALL_FLAT = 1 << 18  # elements: they fit a CPU's cache, and are not worth a launch of their own


class Placed(NamedTuple):
    train_module: TrainModule
    groups: Groups


def for_autocast(objective: Objective, settings: EngineConfig, device: torch.device) -> Placed:
    """Trained weights stay in fp32."""
    model, dtype = objective.model, hardware.DTYPES[settings.precision]
    model.in_fp16 = dtype == torch.float16
    # A CPU has no launches to save, and concatenating large gradients would cost it a memory pass.
    max_numel = _SMALL_FLAT if device.type == "cpu" else _max_flat_numel(model)
    options, frozen = FlatOptions(device, torch.float32, max_numel), _frozen_matrices(model)
    flats, groups = flatten(model, parameter_groups(model, settings), options, dtype)
    for parameter in objective.parameters():
        move_weight(parameter, device, dtype if parameter in frozen else torch.float32)
    _keep_frozen_constants(model)
    return Placed(TrainModule(objective.to(device), flats, autocast_dtype=dtype), groups)


def for_zero(
    objective: Objective, settings: EngineConfig, device: torch.device, bucket: float = math.inf
) -> Placed:
    """For stages 1 and 2. Each flat parameter's gradient is reduced while backward goes on."""
    model, dtype = objective.model, hardware.DTYPES[settings.precision]
    max_numel = int(min(bucket, _max_flat_numel(model)))
    # The first blocks' gradient comes last, with no backward left to hide its reduction. So their
    # flat parameter is kept small.
    options = FlatOptions(device, dtype, max_numel, first_flat_numel=max_numel // 4)
    flats, groups = flatten(model, parameter_groups(model, settings), options, dtype)
    model.cast(device, dtype)
    _keep_frozen_constants(model)
    return Placed(TrainModule(objective, flats), groups)


def _keep_frozen_constants(model: Model) -> None:
    """No adapter trains the vectors that the kernels take, so they are stacked only once."""
    model.frozen_constants = Constants() if model.adapter else None


def _max_flat_numel(model: Model) -> int:
    sizes = [weight.numel() for weight in model.trainable_parameters().values()]
    return max(_SMALL_FLAT, automatic_bucket(sum(sizes), max(sizes)))


def _frozen_matrices(model: Model) -> set[Tensor]:
    """Autocast would cast them to 16 bits at every use, so they may as well be stored so."""
    centred_first = set(model.head.parameters()) if model.has_offset_logits else set()
    return {
        weight
        for name, weight in model.named_parameters()
        if not (weight.requires_grad or weight in centred_first)
        and (
            model.is_low_rank_weight(name)
            or (weight.ndim == 2 and name.endswith((".weight", ".original")))
        )
    }
