"""Fill in the settings that the flags left open. `job.prepare` applies these in this order."""

import dataclasses
from pathlib import Path
from typing import Any

from rwkvtrain.base import console, hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.rates import default_lr_final, tuning_rates
from rwkvtrain.config.settings import Settings
from rwkvtrain.data import loading
from rwkvtrain.data.readers import hub_sets, named
from rwkvtrain.data.tokenization import vocabulary
from rwkvtrain.engine.zero_config import EngineConfig
from rwkvtrain.models.families import family_of
from rwkvtrain.models.io.stored import StoredModel, address
from rwkvtrain.models.spec import Adapter, ModelSpec


def with_precision(
    settings: Settings, config: EngineConfig, card: hardware.Capability | None
) -> Settings:
    precision = hardware.choose_precision(settings.precision, card)
    if settings.precision == "auto":
        precision = config.allowed_precision(precision)
    if config.json and not config.stage:
        console.say(f"{config.label} has no ZeRO stage, so its settings run without DeepSpeed")
    return settings.with_choices(precision=precision)


def continued_adapter(settings: Settings, stored: StoredModel | None) -> Adapter | None:
    """A LoRA that came without its run is trained on as it is; a lone state, by --tune_state."""
    if not (stored and stored.loose_adapter and stored.adapter):
        return None
    tunes_only_a_state = settings.tune_state and not settings.lora_rank
    return stored.adapter if stored.adapter.rank or tunes_only_a_state else None


def with_adapter(settings: Settings, adapter: Adapter) -> Settings:
    """With the shape of the adapter that the run goes on training."""
    own: dict[str, Any] = {"lora_rank": adapter.rank, "tune_state": adapter.state}
    own |= {"lora_alpha": adapter.alpha or None, "lora_targets": tuple(adapter.targets)}
    for name, value in (own | {"add_tokens": None}).items():
        if getattr(settings, name) and getattr(settings, name) != value:
            raise UserError(
                f"{settings.load_model} is an adapter, which is trained on as it is, and --{name} "
                "asks for another. Leave the flag out; or `rwkvtrain export` it merged, and start "
                "from that."
            )
    return settings.with_choices(**own)


def with_model_defaults(settings: Settings, spec: ModelSpec) -> Settings:
    defaults: dict[str, float] = dict(family_of(spec).defaults)
    if settings.load_model:
        defaults["lr_init"] = tuning_rates(settings).default
    if settings.save_every:
        defaults["epoch_save_frequency"] = 0
    settings = settings.with_defaults(**defaults)
    return dataclasses.replace(
        settings.with_defaults(lr_final=default_lr_final(settings.lr_init)),
        model_type=spec.model_type,
        spike_embedding=spec.spike_embedding,
        n_layer=spec.n_layer,
        n_embd=spec.n_embd,
    )


def with_absolute_paths(settings: Settings, config: EngineConfig) -> Settings:
    """So that config.yaml works from any folder."""
    names = ["load_model", "base_model", "cache_dir", "add_tokens"]
    if (settings.tokenizer or "").lower() not in vocabulary.NAMES:
        names.append("tokenizer")
    paths: dict[str, Any] = {"deepspeed": address(config.name) if config.name else None}
    paths |= {name: address(value) for name in names if (value := getattr(settings, name))}
    paths |= {
        flag: tuple(map(_absolute_source, getattr(settings, flag))) for flag in loading.SPLITS
    }
    return dataclasses.replace(settings, **paths)


def _absolute_source(word: str) -> str:
    path = Path(word).expanduser()
    is_named = not path.is_file() and named.parse(word, "train")
    is_on_the_hub = not path.exists() and word.startswith(hub_sets.PREFIX)
    return word if is_named or is_on_the_hub else str(path.absolute())
