"""What the trainer and the commands need of a model of any family."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, Protocol, TypeVar

import torch
from torch import Tensor, nn

from rwkvtrain.base import hardware
from rwkvtrain.base.errors import UserError
from rwkvtrain.base.mapped import MappedFiles
from rwkvtrain.config.sections import RuntimeConfig
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.models.layers import Compute
from rwkvtrain.models.nf4 import Nf4Linear
from rwkvtrain.models.spec import Adapter, ModelSpec
from rwkvtrain.ops import choice
from rwkvtrain.ops.backend import Backend
from rwkvtrain.ops.catalogue import OpsInUse

Same = TypeVar("Same", bound="Model")
Messages = Sequence[Mapping[str, Any]]


def place(parameter: Tensor, device: torch.device, dtype: torch.dtype) -> None:
    """Always a copy, so that nothing stays mapped from a file or shared with another weight."""
    parameter.data = hardware.copy_to(parameter.data, device, dtype).contiguous()


def is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layer


def is_low_rank(name: str) -> bool:
    """The bare pairs of matrices in RWKV-6 and 7."""
    return ".att." in name and name.endswith(("1", "2"))


def _is_linear(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear | Nf4Linear) or is_transposed(layer)


def matrix_of(layer: Any) -> Tensor:
    """A linear layer's weight as (outputs, inputs); of one in four bits, only the shape."""
    if isinstance(layer, Nf4Linear):
        return torch.empty(layer.shape, device="meta")
    return layer.weight.T if is_transposed(layer) else layer.weight


class Output(NamedTuple):
    logits: Tensor
    state: Any


class Speaker(Protocol):
    """Makes text with a model. Loading supplies one, since sampling lies above this package."""

    def generate(self, model: "Model", prompt: str, **flags: object) -> str: ...

    def chat(self, model: "Model", messages: Messages, **flags: object) -> str: ...


class Model(nn.Module, ABC):
    """`model(tokens, state=None)` gives `(logits, state)`. Pass the state back to go on."""

    head: nn.Linear
    # Whether the logits are exactly `head(hidden)`, so that the loss may take them in slices.
    plain_head = True
    end_tokens: frozenset[int] = frozenset()  # those at which its authors stop generating
    ops_in_use = OpsInUse()

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.kernel, self.t_max = "auto", 1024
        self.dropout, self.grad_cp, self.segment_len = 0.0, False, 0
        self.lora_dropout = 0.0
        self.adapter: Adapter | None = None
        self.backend: Backend | None = None  # if set, it overrules `kernel`
        # If set, each forward reads its blocks' seeds from here instead of drawing them.
        self.dropout_seeds: Tensor | None = None
        self.find_tokenizer: Callable[[], Tokenizer] | None = None
        self.speaker: Speaker | None = None

    def configure(self, runtime: RuntimeConfig) -> None:
        self.kernel, self.t_max = runtime.kernel, runtime.t_max
        self.dropout, self.grad_cp = runtime.dropout, runtime.grad_cp
        self.segment_len = runtime.segment_len or 0
        self.lora_dropout = rate = runtime.lora_dropout
        for name, layer in list(self.network.named_modules()):
            if name.endswith(".lora_dropout"):
                layer.add_module("default", nn.Dropout(rate) if rate else nn.Identity())

    def kernels_chosen(self) -> AbstractContextManager[None]:
        """A forward does this by itself. Enter it around a backward, or to save time on many."""
        return nullcontext()

    def set_spec(self, spec: ModelSpec) -> None:
        """After a change to the model itself."""
        self.spec = spec

    @property
    @abstractmethod
    def embedding(self) -> nn.Embedding: ...

    @property
    def size(self) -> int:
        """In weights, of which those in four bits are no parameters."""
        return sum(parameter.numel() for parameter in self.parameters()) + self.quantized_size

    @property
    def quantized_size(self) -> int:
        return sum(layer.shape.numel() for layer in self.modules() if isinstance(layer, Nf4Linear))

    def quantize(self, device: torch.device) -> None:
        """Put the frozen linear layers into four bits, one at a time. `device` does the work."""
        mapped = MappedFiles()
        for name in [name for name, layer in self.network.named_modules() if _is_linear(layer)]:
            layer: Any = self.network.get_submodule(name)
            is_its_own = layer is not self.head and ".lora_" not in name
            if is_its_own and self._is_only_multiplied(f"{name}.weight"):
                self.network.set_submodule(name, Nf4Linear(matrix_of(layer), layer.bias, device))
                mapped.release(layer.weight)

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """Found on first use, since for a bare file of weights that may take a download."""
        if not self.find_tokenizer:
            raise UserError("This model was not loaded from a file, so it has no tokenizer.")
        return self.find_tokenizer()

    def generate(self, prompt: str, **flags: object) -> str:
        """The text that follows the prompt. Keywords are the sampling flags of `generate`."""
        return self._speaker().generate(self, prompt, **flags)

    def chat(self, messages: Messages, **flags: object) -> str:
        """The assistant's next turn after messages with a `role` and a `content`."""
        return self._speaker().chat(self, messages, **flags)

    def _speaker(self) -> Speaker:
        if not self.speaker:
            raise UserError("Only a model from rwkvtrain.load_model can make text.")
        return self.speaker

    def draw_dropout_seeds(self) -> Tensor:
        """One for each block, from torch's generator on the host."""
        return torch.randint(2**31, (self.spec.n_layer,), device="cpu").int()

    def cast(self: Same, device: torch.device, dtype: torch.dtype) -> Same:
        """Buffers, such as rotary frequencies, keep their type."""
        for parameter in self.parameters():
            place(parameter, device, dtype)
        for layer in self.modules():
            if isinstance(layer, Nf4Linear):
                layer.dtype = dtype
        return self.to(device)

    def forward(self, tokens: Tensor, state: Any = None, last_only: bool = False) -> Output:
        if tokens.ndim != 2 or not tokens.numel():
            raise ValueError(f"tokens must be shaped (batch, time), not {tuple(tokens.shape)}")
        return self._predict(tokens, state, last_only)

    @abstractmethod
    def hidden(self, tokens: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """What the head takes, for tokens shaped (batch, time)."""

    def _predict(self, tokens: Tensor, state: Any, last_only: bool) -> Output:
        hidden, state = self.hidden(tokens, state)
        return Output(self.head(hidden[:, -1:] if last_only else hidden), state)

    def logits(self, tokens: Tensor) -> Tensor:
        """Without a state, for models whose head is not plain."""
        return self(tokens).logits

    @property
    def network(self) -> nn.Module:
        """The module whose parameters have upstream's names."""
        return self

    def trained(self) -> dict[str, nn.Parameter]:
        return {name: p for name, p in self.network.named_parameters() if p.requires_grad}

    def linear_layers(self) -> dict[str, Any]:
        """All but the head and an adapter's own, by upstream's names."""
        return {
            name.removesuffix(".base_layer"): layer
            for name, layer in self.network.named_modules()
            if _is_linear(layer) and layer is not self.head and ".lora_" not in name
        }

    def trained_block_matrices(self) -> dict[str, nn.Parameter]:
        """The weights of the blocks' linear layers, and of their LoRA pairs."""
        return {
            name: weight
            for name, weight in self.trained().items()
            if any(map(str.isdecimal, name.split("."))) and self._is_only_multiplied(name)
        }

    def matrices(self) -> list[Tensor]:
        """Every matrix that the tokens are multiplied with, as (outputs, inputs)."""
        layers: list[Any] = [layer for layer in self.modules() if _is_linear(layer)]
        found = [matrix_of(layer) for layer in layers]
        for name, parameter in self.named_parameters():
            if is_low_rank(name):
                found += parameter.view(-1, *parameter.shape[-2:]).mT.unbind()
        return found

    def weight_types(self, compute_dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
        """What forward converts weights to at every use, so that an engine can do it ahead."""
        return {
            weight: compute_dtype
            for name, weight in self.network.named_parameters()
            if is_low_rank(name) or self._is_only_multiplied(name)
        }

    def _is_only_multiplied(self, name: str) -> bool:
        path, _, attribute = name.rpartition(".")
        return attribute == "weight" and _is_linear(self.network.get_submodule(path))

    def in_reading_order(self, names: list[str]) -> list[str]:
        """So that weights which an op takes as one table can be neighbours in memory."""
        return names

    def compute(self, like: Tensor) -> Compute:
        kind = like.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype
        backend = self.backend or (
            choice.choose(self.kernel, self.t_max, like.device, dtype, self.ops_in_use).backend
        )
        recomputed_anyway = self.grad_cp or self.segment_len
        return Compute(
            backend, dtype, remake_mixes=torch.is_grad_enabled() and not recomputed_anyway
        )
