"""Adapters that were trained one over another, as a single one over the innermost base."""

import dataclasses

import torch
from torch import Tensor

from rwkvtrain.models.io.stored import StoredModel
from rwkvtrain.models.spec import AdapterSpec

_A, _B = ".lora_A.default.weight", ".lora_B.default.weight"


def stages(stored: StoredModel) -> list[tuple[AdapterSpec, dict[str, Tensor]]]:
    """Each adapter with its weights, in the order of their training."""
    if not (stored.adapter and stored.base):
        return []
    return [*stages(stored.base), (stored.adapter, stored.weights)]


def flattened(stored: StoredModel) -> StoredModel:
    """s₁B₁A₁ + s₂B₂A₂ = [s₁B₁ s₂B₂] [A₁; A₂]: one LoRA of the summed rank, with a scale of 1."""
    if len(found := stages(stored)) < 2:
        return stored
    loras = [(adapter, weights) for adapter, weights in found if adapter.rank]
    every = {key: value for _, weights in found for key, value in weights.items()}
    layers = [key.removesuffix(_A) for key in every if key.endswith(_A)]
    # A tuned state starts from the one below and replaces it, so the last one counts.
    joined = {key: value for key, value in every.items() if not key.endswith((_A, _B))}
    for layer in layers:
        inputs, outputs = every[layer + _A].shape[1], every[layer + _B].shape[0]
        downs, ups = [], []
        for adapter, weights in loras:  # one that leaves this layer alone adds zeros
            downs.append(weights.get(layer + _A, torch.zeros(adapter.rank, inputs)).float())
            up = weights.get(layer + _B, torch.zeros(outputs, adapter.rank)).float()
            ups.append(up * (adapter.alpha / adapter.rank))
        joined |= {layer + _A: torch.cat(downs), layer + _B: torch.cat(ups, dim=1)}
    rank = sum(adapter.rank for adapter, _ in loras)
    whole = dataclasses.replace(
        found[0][0],
        rank=rank,
        alpha=float(rank),
        targets=layers,
        tunes_state=any(adapter.tunes_state for adapter, _ in found),
    )
    return dataclasses.replace(stored, adapter=whole, weights=joined, base=stored.innermost)
