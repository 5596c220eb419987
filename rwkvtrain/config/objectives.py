"""The defaults that suit each preference objective, and the flags that go with it."""

from dataclasses import dataclass

from rwkvtrain.base.errors import UserError
from rwkvtrain.config.settings import Settings


@dataclass(frozen=True)
class PreferenceDefaults:
    lr_init: float  # in full
    preference_beta: float
    nll_weight: float = 0.0
    simpo_margin: float | None = None


# DPO's are TRL's, and the others those of their papers.
PREFERENCE_DEFAULTS = {
    "dpo": PreferenceDefaults(1e-6, preference_beta=0.1),
    "simpo": PreferenceDefaults(1e-6, preference_beta=2.0, simpo_margin=0.5),
    "orpo": PreferenceDefaults(8e-6, preference_beta=0.1, nll_weight=1.0),
}


def with_objective_defaults(settings: Settings) -> Settings:
    if not (usual := PREFERENCE_DEFAULTS.get(settings.objective)):
        return settings
    return settings.with_defaults(
        preference_beta=usual.preference_beta,
        nll_weight=usual.nll_weight,
        simpo_margin=usual.simpo_margin,
        dropout=0.0,  # its noise would pass for a reward
        logit_penalty=0.0,
    )


def check_objective(settings: Settings) -> None:
    takers = {"preference_beta": [*PREFERENCE_DEFAULTS], "nll_weight": [*PREFERENCE_DEFAULTS]}
    takers |= {"simpo_margin": ["simpo"], "reference_model": ["dpo"]}
    for name, objectives in takers.items():
        if getattr(settings, name) is not None and settings.objective not in objectives:
            raise UserError(f"--{name} is for --objective {' or '.join(objectives)}. Drop it.")
    for name in ("logit_penalty", "text_key", "stride", "carry_state", "isolate_documents"):
        if settings.reads_pairs and name in settings.explicit and getattr(settings, name):
            raise UserError(
                f"--{name} does not apply to --objective {settings.objective}. Drop it."
            )
