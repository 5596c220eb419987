"""The block stack that all RWKV versions and SpikeGPT share.

    x = ln0(emb(tokens))
    for each block:  x = x + att(ln1(x));  x = dropout(x + ffn(ln2(x)))
    logits = head(ln_out(x))

**A mixer that ends in a plain addition leaves it undone.** It returns both terms as a `Residual`,
and the next layer norm's kernel does the addition and the dropout, in a pass that it makes anyway.
Only the non-spiking channel mixes of RWKV-4, 5 and 6 add in their own last kernel.
"""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rwkvtrain.models.families import family_of
from rwkvtrain.models.interface import Model
from rwkvtrain.models.layers import (
    ForwardContext,
    LayerState,
    Norm,
    TokenShiftNorm,
    init_orthogonal,
)
from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.ops import reference
from rwkvtrain.ops.backend import Packing, Residual

ModelState = list[list[LayerState]]  # per block, then for its time mix and its channel mix


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.ln0 = Norm(spec.n_embd) if layer == 0 else None
        self.ln1, self.ln2 = TokenShiftNorm(spec.n_embd), TokenShiftNorm(spec.n_embd)
        time_mix, channel_mix = family_of(spec).time_mix, family_of(spec).channel_mix
        assert time_mix and channel_mix
        if spec.ffn_pre and layer == 0:
            self.ffnPre = channel_mix(spec)
        else:
            self.att = time_mix(spec, layer)
        self.ffn = channel_mix(spec)

    @property
    def mixers(self) -> tuple[Any, Any]:
        return self.ffnPre if hasattr(self, "ffnPre") else self.att, self.ffn

    def forward(
        self,
        x: Tensor,
        states: list[LayerState],
        context: ForwardContext,
        delta: Tensor | None = None,
        dropout: float = 0.0,
        seed: Tensor | None = None,
    ) -> tuple[Tensor, list[LayerState], Tensor | None]:
        """(x, the new states, the channel mix's output that is still to be added to x).

        The `Residual` comes in its fields, since ZeRO-3's hooks look for plain tensors.
        """
        residual = Residual(x, delta, dropout, seed)
        if self.ln0:
            residual = Residual(self.ln0(context.backend.add_residual(residual)))
        new_states = []
        for norm, mixer, state in zip((self.ln1, self.ln2), self.mixers, states, strict=True):
            residual, new_state = mixer(residual, norm, state, context)
            new_states.append(new_state)
        return residual.x, new_states, residual.delta


class LanguageModel(Model):
    has_fp32_stream = True

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.ops_in_use = family_of(spec).ops_in_use(spec)
        # Given a weight, it skips its own initialisation, which on the meta device takes seconds.
        self.emb = nn.Embedding.from_pretrained(torch.empty(spec.vocab_size, spec.n_embd), False)
        self.blocks = nn.ModuleList(Block(spec, layer) for layer in range(spec.n_layer))
        self.ln_out = Norm(spec.n_embd)
        self.head = nn.Linear(spec.n_embd, spec.vocab_size, bias=False)

    @property
    def embedding(self) -> nn.Embedding:
        return self.emb

    @classmethod
    def from_weights(cls, spec: ModelSpec, weights: Mapping[str, Tensor]) -> "LanguageModel":
        """The model shares the given tensors."""
        with torch.device("meta"):
            model = cls(spec)
        model.load_state_dict(weights, assign=True)
        return model

    @classmethod
    @torch.no_grad()
    def from_scratch(cls, spec: ModelSpec, seed: int) -> "LanguageModel":
        """With RWKV-LM's initialisation. Whatever that does not set is zero."""
        with torch.device("meta"):
            shapes = {name: weight.shape for name, weight in cls(spec).state_dict().items()}
        model = cls.from_weights(spec, {name: torch.zeros(shape) for name, shape in shapes.items()})
        torch.manual_seed(seed)
        model.emb.weight.uniform_(-1e-4, 1e-4)
        init_orthogonal(model.head.weight, 0.5)
        for norm in model.modules():
            if isinstance(norm, Norm | TokenShiftNorm):
                norm.weight.fill_(1)
        for layer, block in enumerate(model.blocks):
            assert isinstance(block, Block)
            for mixer in block.mixers:
                mixer.init_weights(layer, spec)
        return model

    def compute_dtypes(self, autocast_dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
        vectors: dict[Tensor, torch.dtype] = dict.fromkeys(self.blocks.parameters(), torch.float32)
        return vectors | super().compute_dtypes(autocast_dtype)

    def is_low_rank_weight(self, name: str) -> bool:
        _, _, key = name.partition(".att.")
        return any(key in pair for pair in family_of(self.spec).low_rank_pairs)

    def outermost_layers(self) -> list[nn.Module]:
        return list(self.blocks)

    def widenable_layers(self) -> dict[str, nn.Module]:
        """The mixers and their linear layers. All else is in fp32, or fused into a mixer."""
        linear_names = list(self.linear_layers())
        mixer_names = [name.rpartition(".")[0] for name in linear_names]
        return {name: self.get_submodule(name) for name in (*linear_names, *mixer_names)}

    def in_kernel_order(self, names: list[str]) -> list[str]:
        def key(name: str) -> tuple[int, ...]:
            _, block, layer, weight = name.split(".", 3)
            is_norm, is_time_mix = layer in ("ln1", "ln2"), weight.startswith("time_mix")
            # By block and mixer. There the norm comes first, then `time_mix_*`, then the rest.
            return int(block), layer in ("ln2", "ffn"), not is_norm, not is_time_mix

        return sorted(names, key=key)

    def rows_in(self, state: Any) -> list[int]:
        try:
            rows, _, width = state[0][0]["shift"].shape
        except (TypeError, LookupError, AttributeError):
            return []
        return [1] * rows if (len(state), width) == (self.spec.n_layer, self.spec.n_embd) else []

    def hidden(
        self,
        tokens: Tensor,
        state: ModelState | None = None,
        dropout_seeds: Tensor | None = None,
        packing: Packing | None = None,
        lengths: Tensor | None = None,
    ) -> tuple[Tensor, ModelState]:
        shared = packing.shared if packing else None
        x = self.emb(shared.once(tokens) if shared else tokens)
        context = self.forward_context(x, packing)
        dropout_seeds = self._start_dropout(dropout_seeds, context.backend, x.device)
        new_state: ModelState = []

        def keep(_: int, states: list[LayerState]) -> None:
            if not packing:  # nothing follows a packed batch, and states may be large
                new_state.append(states)

        states_before = state.__getitem__ if state else None
        hidden = self.through_blocks(x, context, states_before, keep, dropout_seeds)
        return shared.repeated(hidden) if shared else hidden, new_state

    def through_blocks(
        self,
        x: Tensor,
        context: ForwardContext,
        states_before: Callable[[int], list[LayerState]] | None,
        keep: Callable[[int, list[LayerState]], None],
        dropout_seeds: Tensor | None = None,
    ) -> Tensor:
        """From embeddings to what the head takes. States come and go one block at a time."""
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.spec.binary_embedding:
            x = reference.heaviside(x)
        shared: LayerState = {}  # what a block's time mix leaves for the next one
        delta, seed = None, None  # what the block before has left to be added and dropped out
        for layer, block in enumerate(self.blocks):
            att, ffn = states_before(layer) if states_before else ({}, {})
            states = [att | shared, ffn]
            if self.grad_cp and torch.is_grad_enabled():
                # Added here, or the checkpoint would keep both x and delta.
                x = context.backend.add_residual(Residual(x, delta))
                arguments = x, states, context, None, self.dropout, seed
                # Dropout has its seeds, and takes nothing from torch's generator.
                x, states, delta = checkpoint(
                    block, *arguments, use_reentrant=False, preserve_rng_state=False
                )
            else:
                x, states, delta = block(x, states, context, delta, self.dropout, seed)
            shared = {key: states[0].pop(key) for key in family_of(self.spec).shared_keys}
            seed = dropout_seeds[layer] if dropout_seeds is not None and self.dropout else None
            keep(layer, states)
        x = context.backend.add_residual(Residual(x, delta, self.dropout, seed))
        return self._as_the_head_takes(self.ln_out(x), context.dtype)
