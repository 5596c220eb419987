"""What the trainer and the commands need of a model of any family."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from rwkvtrain.base import hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.sections import RuntimeConfig
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.models.adapters.lora import SeededDropout
from rwkvtrain.models.adapters.nf4 import Nf4Linear
from rwkvtrain.models.layers import Constants, ForwardContext
from rwkvtrain.models.linear import is_linear
from rwkvtrain.models.shared_prefixes import SharingBackend
from rwkvtrain.models.spec import AdapterSpec, ModelSpec
from rwkvtrain.ops import choice
from rwkvtrain.ops.backend import Backend, Packing, ReferenceBackend
from rwkvtrain.ops.catalogue import OpsInUse

_FAR_LOGIT = 256  # from here on, bf16 holds only even numbers. Pythia-70m's lie near 1,000.
_WIDE = 768  # channels


def move_weight(parameter: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """Always a copy, so that nothing stays mapped from a file or shared with another weight."""
    parameter.data = hardware.copy_to(parameter.data, device, dtype).contiguous()


class Output(NamedTuple):
    logits: Tensor
    state: Any


class Model(nn.Module, ABC):
    """`model(tokens, state=None)` gives `(logits, state)`. Pass the state back to go on."""

    head: nn.Linear
    # Whether the logits are exactly `head(hidden)`, so that the loss may be fused with the head.
    has_linear_lm_head = True
    mean_logit = 0.0  # on a short text, if that has been tried
    attention_score = 0.0  # the size that a quarter of its layers reach on that text
    attention_heads, has_fused_attention = 0, True
    cached_numel = 0  # keys and values, for each token
    end_tokens: frozenset[int] = frozenset()  # those at which its authors stop generating
    ops_in_use = OpsInUse()
    # Our own kernels' self-check covers packing. Other code has to be tried; see engine/packing.py.
    needs_packing_check = False
    is_compiled = False
    # A longer text is read with other rotary frequencies from its first token on; 0 is never.
    rope_switch = 0
    has_fp32_stream = False  # whether the residual stream is in fp32 under every engine

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.kernel, self.t_max = "auto", 1024  # `kernel` names a backend, as --kernel does
        self.dropout, self.grad_cp, self.segment_len = 0.0, False, 0
        self._lora_dropouts: list[SeededDropout] = []
        self.adapter: AdapterSpec | None = None
        self.backend: Backend | None = None  # if set, it overrules `kernel`
        self.find_tokenizer: Callable[[], Tokenizer] | None = None
        self.in_fp16 = False  # by its weights' type, or under an engine's autocast
        self.widened: tuple[str, ...] = ()  # see `widening.py`
        self.frozen_constants: Constants | None = None  # while an engine trains an adapter

    def configure(self, runtime: RuntimeConfig) -> None:
        self.kernel, self.t_max = runtime.kernel, runtime.t_max
        self.dropout, self.grad_cp = runtime.dropout, runtime.grad_cp
        self.segment_len = runtime.segment_len or 0
        p, self._lora_dropouts = runtime.lora_dropout, []
        for name, layer in list(self.network.named_modules()):
            if name.endswith(".lora_dropout"):
                layer.add_module("default", dropout := SeededDropout(p) if p else nn.Identity())
                if isinstance(dropout, SeededDropout):
                    self._lora_dropouts.append(dropout)

    def fuse(self, backend: Backend, device: torch.device, dtype: torch.dtype) -> list[str]:
        """Replace a library's code by fused ops that give the same. Returns their names."""
        return []

    def why_packing_unsupported(self) -> str | None:
        """As far as its layers tell, which may be on the meta device."""
        return None

    def packing_check_lengths(self, longest: int) -> list[int]:
        """Of the test sequences in `engine/packing.py`'s check, each at most `longest`."""
        return [min(length, longest) for length in (7, 13, 5)]

    def library_patches(self) -> AbstractContextManager[None]:
        """Patches to transformers. Forward applies them; enter this if backward recomputes one."""
        return nullcontext()

    def compile_blocks(self) -> None:
        raise NotImplementedError

    def set_spec(self, spec: ModelSpec) -> None:
        """After a change to the model itself."""
        self.spec = spec

    def write_configs(self, folder: Path, dtype: torch.dtype, tokenizer: Tokenizer | None) -> None:
        """Whatever else a folder of its weights needs, to be opened again."""

    def fixed_tensors(self) -> dict[str, Tensor]:
        """What a whole model's files hold besides the trained weights, such as buffers."""
        return {}

    def left_out(self) -> list[str]:
        """The parts of its files that were not loaded, for a message."""
        return []

    def not_trained(self) -> list[str]:
        """What a user would expect a run to train, and it will not."""
        return []

    def why_no_lora(self, name: str) -> str | None:
        """For one of `linear_layers`."""
        return None

    def write_index(self, folder: Path, shards: dict[str, Any]) -> None:
        """Write the shards' index, if the weights are in several files."""

    @property
    def architecture(self) -> str:
        """As messages name it."""
        return self.spec.variant

    @property
    @abstractmethod
    def embedding(self) -> nn.Embedding: ...

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Found on first use, since for a bare file of weights that may take a download."""
        if not self.find_tokenizer:
            raise UserError("This model was not loaded from a file, so it has no tokenizer.")
        return self.find_tokenizer()

    def draw_dropout_seeds(self) -> Tensor | None:
        """One for each block and each LoRA, from torch's generator on the host."""
        if not (self.training and (self.dropout or self._lora_dropouts)):
            return None
        count = self.spec.n_layer + len(self._lora_dropouts)
        return torch.randint(2**31, (count,), device="cpu").int()

    def _start_dropout(
        self, seeds: Tensor | None, backend: Backend, device: torch.device
    ) -> Tensor | None:
        """Give the LoRAs their seeds for this forward, and return all."""
        seeds = self.draw_dropout_seeds() if seeds is None else seeds
        if seeds is None or not self.training:
            return None
        seeds = seeds.to(device, non_blocking=True)
        for index, dropout in enumerate(self._lora_dropouts, self.spec.n_layer):
            # torch.compile cannot trace a kernel's launch. The reference draws the same mask.
            dropout.reseed(ReferenceBackend() if self.is_compiled else backend, seeds[index])
        return seeds

    @property
    def has_offset_logits(self) -> bool:
        """Whether all its logits lie near one large number, whose digits would use up 16 bits."""
        return self.has_linear_lm_head and abs(self.mean_logit) > _FAR_LOGIT

    @torch.no_grad()
    def prepare_for(self, dtype: torch.dtype) -> None:
        """Before its weights are rounded. A head less its mean row gives the same probabilities.

        One that is tied, or has an adapter's rows, has to stay as it is. The loss centres that.
        """
        if not self.has_offset_logits or dtype.itemsize >= 4:
            return
        weight = self.head.weight
        if isinstance(weight, nn.Parameter) and weight is not self.embedding.weight:
            weight.data = weight.float() - weight.float().mean(0)
            self.mean_logit = 0.0

    def cast(self, device: torch.device, dtype: torch.dtype) -> Self:
        """Unlike `to`, it leaves buffers, such as rotary frequencies, in their own dtype."""
        self.prepare_for(dtype)
        self.in_fp16 = dtype == torch.float16
        for parameter in self.parameters():
            move_weight(parameter, device, dtype)
        for layer in self.modules():
            if isinstance(layer, Nf4Linear):
                layer.dtype = dtype
        return self.to(device)

    def forward(self, tokens: Tensor, state: Any = None, last_only: bool = False) -> Output:
        if tokens.ndim != 2 or not tokens.numel():
            raise ValueError(f"tokens must be shaped (batch, time), not {tuple(tokens.shape)}")
        return self._predict(tokens, state, last_only)

    @abstractmethod
    def rows_in(self, state: Any) -> list[int]:
        """How many tokens each row of a state has read, or 1 if unknown. No rows if it is none."""

    @abstractmethod
    def hidden(
        self,
        tokens: Tensor,
        state: Any = None,
        dropout_seeds: Tensor | None = None,
        packing: Packing | None = None,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, Any]:
        """The last hidden states, which the head takes, and the recurrent state after them.

        The last three arguments are those of `Batch`.
        """

    def _predict(self, tokens: Tensor, state: Any, last_only: bool) -> Output:
        hidden, state = self.hidden(tokens, state)
        return Output(self.head(hidden[:, -1:] if last_only else hidden), state)

    def logits(
        self,
        tokens: Tensor,
        dropout_seeds: Tensor | None = None,
        packing: Packing | None = None,
        lengths: Tensor | None = None,
    ) -> Tensor:
        """Without a state or a cache. The loss takes these where the head is not linear."""
        return self.head(self.hidden(tokens, None, dropout_seeds, packing, lengths)[0])

    def outputs(
        self, tokens: Tensor, packing: Packing | None = None, lengths: Tensor | None = None
    ) -> Tensor:
        """The last hidden states, or the far larger logits if the head is not linear."""
        if self.has_linear_lm_head:
            return self.hidden(tokens, packing=packing, lengths=lengths)[0]
        return self.logits(tokens, packing=packing, lengths=lengths)

    @property
    def network(self) -> nn.Module:
        """The module whose parameters have upstream's names."""
        return self

    @property
    def head_name(self) -> str:
        return next(name for name, layer in self.network.named_modules() if layer is self.head)

    @abstractmethod
    def outermost_layers(self) -> list[nn.Module]:
        """Those that are called from outside, and that hold all blocks between them."""

    @abstractmethod
    def widenable_layers(self) -> dict[str, nn.Module]:
        """Those that can work in fp32 while the rest does not, by upstream's names."""

    def _as_the_head_takes(self, hidden: Tensor, dtype: torch.dtype) -> Tensor:
        """`dtype` is that of the other products, as far as nothing is widened."""
        if not self.widened:
            return hidden.to(dtype)
        return hidden.float() if self.head_name in self.widened else hidden.half()

    def trainable_parameters(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def linear_layers(self) -> dict[str, Any]:
        """All but the head and an adapter's own, by upstream's names."""
        return {
            name.removesuffix(".base_layer"): layer
            for name, layer in self.network.named_modules()
            if is_linear(layer) and layer is not self.head and ".lora_" not in name
        }

    def trained_block_matrices(self) -> dict[str, nn.Parameter]:
        """The weights of the blocks' linear layers, and of their LoRA pairs."""
        return {
            name: weight
            for name, weight in self.trainable_parameters().items()
            if any(map(str.isdecimal, name.split("."))) and self.is_matmul_weight(name)
        }

    def compute_dtypes(self, autocast_dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
        """What forward casts each weight to. An engine casts them once for a whole step."""
        return {
            weight: autocast_dtype
            for name, weight in self.network.named_parameters()
            if self.is_low_rank_weight(name) or self.is_matmul_weight(name)
        }

    def is_matmul_weight(self, name: str) -> bool:
        """Whether its only use is in a linear layer's product, in autocast's dtype."""
        path, _, attribute = name.rpartition(".")
        return attribute == "weight" and is_linear(self.network.get_submodule(path))

    def is_low_rank_weight(self, name: str) -> bool:
        """Whether it is half of a low-rank pair that lies in no linear layer, unlike a LoRA's."""
        return False

    def in_kernel_order(self, names: list[str]) -> list[str]:
        """The order in a flat parameter that lets `layers.stack_params` skip its copy."""
        return names

    @property
    def saves_lerp_pairs(self) -> bool:
        """Whether, in 16 bits, a channel mix saves its two lerps instead of recomputing them.

        That gains 1% of a step, for an eighth more activations. So it is for wide models that
        train in full, where the weights and the optimizer take much of the memory.
        """
        return self.spec.n_embd >= _WIDE and not self.adapter

    def forward_context(self, like: Tensor, packing: Packing | None = None) -> ForwardContext:
        """For a forward on the device of `like`, and in its dtype unless autocast is on."""
        dtype = hardware.autocast_dtype(like)
        backend = self.backend or (
            choice.choose(self.kernel, self.t_max, like.device, dtype, self.ops_in_use).backend
        )
        recomputed_anyway = self.grad_cp or self.segment_len
        recompute_lerps = torch.is_grad_enabled() and not recomputed_anyway
        backend = backend.with_packing(packing)
        if packing and packing.shared:
            backend = SharingBackend(backend, packing.shared)
        saves_pairs = self.saves_lerp_pairs and dtype.itemsize == 2
        # One that was made in inference mode could not be saved for backward.
        constants = self.frozen_constants if torch.is_grad_enabled() else None
        return ForwardContext(backend, dtype, recompute_lerps, saves_pairs, constants)
