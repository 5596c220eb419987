"""Weights under the names that a family has on the Hub, and back. Also those of a LoRA."""

from rwkvtrain.models.families import family_of
from rwkvtrain.models.io import fla, keys, official_rwkv7
from rwkvtrain.models.spec import RWKV7, ModelSpec


def to_hub(weights: keys.Weights, spec: ModelSpec) -> keys.Weights:
    if not family_of(spec).is_native:
        return weights
    if spec.official:
        return official_rwkv7.to_official(weights)
    if spec.family == RWKV7:
        return fla.to_fla(weights, spec.head_size)
    return {keys.to_transformers(key): value for key, value in weights.items()}


def from_hub(weights: keys.Weights, spec: ModelSpec) -> keys.Weights:
    """Weights that have our names already pass through."""
    if not family_of(spec).is_native:
        return weights
    if spec.family == RWKV7 and any(key.startswith("model.layers.") for key in weights):
        return fla.from_fla(weights, spec.head_size)
    return keys.unwrapped({keys.from_transformers(key): value for key, value in weights.items()})
