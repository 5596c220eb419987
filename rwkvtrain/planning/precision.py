"""What `--precision auto` means for training, where that depends on the run."""

from rwkvtrain.base import hardware
from rwkvtrain.config.objectives import PAIRS
from rwkvtrain.config.sections import PlanConfig
from rwkvtrain.planning.model_stats import ModelStats

# In a narrower model the products are a small part of a step, and small runs keep their bits.
_LEAST_WIDTH = 512
_LARGE_LOGIT = 32  # from here on, bf16 rounds to a quarter. GPT-2's lie near -100.
_LARGE_SCORE = 1024  # most models' are under 100. Pythia-410m's reach 10,000.


def on_a_cpu(settings: PlanConfig, model: ModelStats, saved_precision: str | None) -> str:
    """`saved_precision` is that of the run that is resumed, if any."""
    if not hardware.cpu_has_bf16():
        return "fp32"
    if saved_precision:
        return "bf16" if saved_precision == "bf16" else "fp32"
    # These go by small differences between log-probabilities, which rounding would swamp.
    compares_logps = settings.declaration.examples is PAIRS or settings.rewards.kl_weight
    is_delicate = _needs_more_digits(model) or compares_logps
    return "bf16" if model.spec.n_embd >= _LEAST_WIDTH and not is_delicate else "fp32"


def on_a_card_with_bf16(model: ModelStats, saved_precision: str | None) -> str:
    """fp16 rounds eight times as finely, and what overflows it is widened."""
    if saved_precision in ("fp16", "bf16"):
        return saved_precision
    return "fp16" if _needs_more_digits(model) else "bf16"


def _needs_more_digits(model: ModelStats) -> bool:
    """Whether a softmax in it or its teacher goes by small differences between large numbers."""
    return any(
        abs(own.mean_logit) > _LARGE_LOGIT or own.attention_score > _LARGE_SCORE
        for own in filter(None, [model, model.teacher])
    )
