"""Put a model's weights on the device, in the types and the flats that an engine trains."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from rwkvtrain.base import hardware
from rwkvtrain.config.settings import Settings
from rwkvtrain.engine.flat import Storage, flatten
from rwkvtrain.engine.optimizers import Groups, parameter_groups
from rwkvtrain.engine.trainee import Trainee
from rwkvtrain.engine.zero_config import automatic_bucket
from rwkvtrain.models.interface import Model, is_low_rank, place
from rwkvtrain.models.loss import Objective

_SMALL_FLAT = 1 << 18  # elements: they fit a CPU's cache, and are not worth a launch of their own


class Placed(NamedTuple):
    trainee: Trainee
    groups: Groups


def under_autocast(objective: Objective, settings: Settings, device: torch.device) -> Placed:
    model, dtype = objective.model, hardware.DTYPES[settings.precision]
    # A CPU has no launches to save, and joining large gradients would cost it a pass over memory.
    most = _SMALL_FLAT if device.type == "cpu" else _stage_size(model)
    storage, narrow = Storage(device, torch.float32, most), _frozen_matrices(model)
    flats, groups = flatten(model, parameter_groups(model, settings), storage, dtype)
    for parameter in objective.parameters():
        place(parameter, device, dtype if parameter in narrow else torch.float32)
    return Placed(Trainee(objective.to(device), flats, autocast=dtype), groups)


def under_zero(
    objective: Objective, settings: Settings, device: torch.device, bucket: float = math.inf
) -> Placed:
    """For stages 1 and 2. A flat that fits a bucket travels while backward goes on."""
    model, dtype = objective.model, hardware.DTYPES[settings.precision]
    storage = Storage(device, dtype, int(min(bucket, _stage_size(model))))
    flats, groups = flatten(model, parameter_groups(model, settings), storage, dtype)
    model.cast(device, dtype)
    return Placed(Trainee(objective, flats), groups)


def _stage_size(model: Model) -> int:
    sizes = [weight.numel() for weight in model.trained().values()]
    return max(_SMALL_FLAT, automatic_bucket(sum(sizes), max(sizes)))


def _frozen_matrices(model: Model) -> set[Tensor]:
    """Autocast would round them at every use, so they may as well be stored so."""
    return {
        weight
        for name, weight in model.named_parameters()
        if not weight.requires_grad
        and (is_low_rank(name) or (weight.ndim == 2 and name.endswith((".weight", ".original"))))
    }
