"""What a model is, apart from its weights."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

from rwkvtrain.base.errors import UserError
from rwkvtrain.config.settings import Settings

RWKV4, RWKV5, RWKV6, RWKV7 = "RWKV-4", "RWKV-5", "RWKV-6", "RWKV-7"
SPIKEGPT, GPT = "SpikeGPT", "GPT"
WITH_HEADS = (RWKV5, RWKV6, RWKV7)
HEAD_SIZES = range(8, 129)


@dataclass(frozen=True)
class ModelSpec:
    family: str
    n_layer: int
    n_embd: int
    vocab_size: int
    n_att: int = 0
    n_ffn: int = 0
    ffn_pre: bool = False
    binary_embedding: bool = False
    head_size: int = 0  # of RWKV-5 and later
    ranks: tuple[int, ...] = ()  # RWKV-6: of mix and decay. RWKV-7: of w, a, v and g.
    tuned_state: bool = False
    positions: int = 0  # the longest window that a GPT-style model takes; 0 is any

    def __post_init__(self) -> None:
        object.__setattr__(self, "ranks", tuple(self.ranks))  # JSON gives a list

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
        if self.family not in (RWKV4, SPIKEGPT):
            return [self]
        return [
            dataclasses.replace(self, family=family, binary_embedding=binary)
            for family, binary in ((RWKV4, False), (SPIKEGPT, True), (SPIKEGPT, False))
        ]

    def agrees_with(self, settings: Settings) -> bool:
        """Whether the flags allow this reading. Plain RWKV allows any."""
        if settings.model_type not in (None, "RWKV") and self.family != _family(settings):
            return False
        return settings.spike_embedding in (None, self.spike_embedding)


@dataclass(frozen=True)
class Adapter:
    """Weights that were trained beside those of a base model, and are stored without them."""

    base: str  # as --load_model takes it
    base_hash: str
    rank: int  # of LoRA; 0 is none
    alpha: float
    targets: Sequence[str]  # none means every linear layer but the head
    state: bool


def new_spec(settings: Settings, tokenizer_size: int) -> ModelSpec:
    family, width = _family(settings), settings.n_embd
    if settings.spike_embedding and family != SPIKEGPT:
        raise UserError("--spike_embedding is for SpikeGPT. Add --model_type SpikeGPT, or drop it.")
    if (settings.vocab_size or tokenizer_size) < tokenizer_size:
        raise UserError(
            f"--vocab_size {settings.vocab_size} is below the tokenizer's {tokenizer_size:,}. "
            "Leave it out, or use --tokenizer bpe to learn a tokenizer of that size."
        )
    factors = (2.5, 2.5, 1.7, 5)
    ranks = {
        RWKV6: (32, 64),
        RWKV7: tuple(32 * max(1, round(f * width**0.5 / 32)) for f in factors),
    }
    return ModelSpec(
        family=family,
        n_layer=settings.n_layer,
        n_embd=width,
        vocab_size=settings.vocab_size or tokenizer_size,
        n_att=width,
        n_ffn=max(32, int(3.5 * width) // 32 * 32) if family in (RWKV5, RWKV6) else 4 * width,
        ffn_pre=(settings.model_type or "").endswith("ffnPre"),
        binary_embedding=family == SPIKEGPT and settings.spike_embedding != "real",
        head_size=new_head_size(settings) if family in WITH_HEADS else 0,
        ranks=ranks.get(family, ()),
        positions=settings.ctx_len if family == GPT else 0,
    )


def new_head_size(settings: Settings) -> int:
    size = settings.head_size or min(64, settings.n_embd)
    if settings.n_embd % size or size not in HEAD_SIZES:
        raise UserError(
            f"--n_embd {settings.n_embd} cannot be split into heads of {size}. Pass a --head_size "
            "from 8 to 128 that divides it."
        )
    return size


def _family(settings: Settings) -> str:
    name = (settings.model_type or "RWKV").removesuffix("-ffnPre")
    return RWKV4 if name == "RWKV" else name
