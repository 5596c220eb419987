"""The devices of a run, and how ZeRO shards the model over them."""

from dataclasses import dataclass

from rwkvtrain.engine.zero_config import DeepSpeedConfig
from rwkvtrain.planning.cards import Card


@dataclass(frozen=True)
class Cluster:
    card: Card
    processes: int
    zero_stage: int
    offload: bool
    grad_accum_dtype: str | None = None  # if the DeepSpeed JSON names one

    @classmethod
    def of(cls, card: Card, processes: int, config: DeepSpeedConfig) -> "Cluster":
        return cls(
            card,
            processes,
            zero_stage=config.zero_stage,
            offload=config.offload,
            grad_accum_dtype=config.grad_accum_dtype,
        )

    @property
    def has_gpus(self) -> bool:
        return self.card.capability is not None

    @property
    def usable_memory(self) -> float:
        """With a margin for the estimate's error, and on a CPU for other programs."""
        return self.card.memory * (0.92 if self.has_gpus else 0.8)

    @property
    def reachable_memory(self) -> float:
        """A driver keeps a little of each card for itself."""
        return self.card.memory * 0.98 if self.has_gpus else self.usable_memory
