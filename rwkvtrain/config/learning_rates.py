"""Learning rates that suit a loaded model."""

from dataclasses import dataclass

from rwkvtrain.config.settings import Settings


@dataclass(frozen=True)
class FinetuningLr:
    default: float
    highest_sound: float


def finetuning_lr(settings: Settings) -> FinetuningLr:
    if settings.lora_rank:
        return FinetuningLr(default=2e-4, highest_sound=2e-3)
    if settings.tune_state:
        return FinetuningLr(default=1e-2, highest_sound=1.0)
    return FinetuningLr(default=3e-5, highest_sound=1e-4)


def default_lr_final(lr_init: float) -> float:
    """Rounded, so that config.yaml shows 6e-05 and not 5.9999999999999995e-05."""
    return float(f"{lr_init / 10:.12g}")
