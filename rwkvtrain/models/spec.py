"""What a model is, apart from its weights."""

import dataclasses
from dataclasses import dataclass

from rwkvtrain.config import Settings
from rwkvtrain.errors import UserError

RWKV4, SPIKEGPT = "RWKV-4", "SpikeGPT"


@dataclass(frozen=True)
class ModelSpec:
    family: str
    n_layer: int
    n_embd: int
    vocab_size: int
    n_att: int
    n_ffn: int
    ffn_pre: bool = False
    binary_embedding: bool = False

    @property
    def spiking(self) -> bool:
        return self.family == SPIKEGPT

    @property
    def model_type(self) -> str:
        return f"{self.family.removesuffix('-4')}-ffnPre" if self.ffn_pre else self.family

    @property
    def spike_embedding(self) -> str | None:
        return ("binary" if self.binary_embedding else "real") if self.spiking else None

    @property
    def reading(self) -> str:
        """The part of the spec that a file's keys cannot tell."""
        return self.model_type + (f" ({self.spike_embedding} embedding)" if self.spiking else "")

    def readings(self) -> list["ModelSpec"]:
        """All the models with these very weight names and shapes."""
        return [
            dataclasses.replace(self, family=family, binary_embedding=binary)
            for family, binary in ((RWKV4, False), (SPIKEGPT, True), (SPIKEGPT, False))
        ]

    def agrees_with(self, settings: Settings) -> bool:
        """Whether the flags allow this reading. Plain RWKV allows any."""
        named = settings.model_type not in (None, "RWKV")
        if named and self.spiking != _names_spikegpt(settings):
            return False
        return settings.spike_embedding in (None, self.spike_embedding)


def new_spec(settings: Settings, tokenizer_size: int) -> ModelSpec:
    spiking = _names_spikegpt(settings)
    if settings.spike_embedding and not spiking:
        raise UserError("--spike_embedding is for SpikeGPT. Add --model_type SpikeGPT, or drop it.")
    if (settings.vocab_size or tokenizer_size) < tokenizer_size:
        raise UserError(
            f"--vocab_size {settings.vocab_size} is below the tokenizer's {tokenizer_size:,}. "
            "Leave it out, or use --tokenizer bpe to learn a tokenizer of that size."
        )
    return ModelSpec(
        family=SPIKEGPT if spiking else RWKV4,
        n_layer=settings.n_layer,
        n_embd=settings.n_embd,
        vocab_size=settings.vocab_size or tokenizer_size,
        n_att=settings.n_embd,
        n_ffn=4 * settings.n_embd,
        ffn_pre=(settings.model_type or "").endswith("ffnPre"),
        binary_embedding=spiking and settings.spike_embedding != "real",
    )


def _names_spikegpt(settings: Settings) -> bool:
    return (settings.model_type or "").startswith(SPIKEGPT)
