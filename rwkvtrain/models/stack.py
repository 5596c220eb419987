"""The block stack that all RWKV versions and SpikeGPT share."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rwkvtrain.models import default_init, rwkv7
from rwkvtrain.models.families import family_of
from rwkvtrain.models.interface import Model
from rwkvtrain.models.layers import Compute, MixingNorm, Norm, State, init_orthogonal
from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.ops import reference
from rwkvtrain.ops.backend import Stream

ModelState = list[list[State]]  # per block, per mixer


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.ln0 = Norm(spec.n_embd) if layer == 0 else None
        self.ln1, self.ln2 = MixingNorm(spec.n_embd), MixingNorm(spec.n_embd)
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
        states: list[State],
        compute: Compute,
        update: Tensor | None = None,
        dropout: float = 0.0,
        seed: Tensor | None = None,
    ) -> tuple[Tensor, list[State], Tensor | None]:
        """(the stream, the new states, an update that is still to be added to the stream).

        `update`, `dropout` and `seed` are what the block before left for this one's first norm.
        """
        stream = Stream(x, update, dropout, seed)
        if self.ln0:
            stream = Stream(self.ln0(compute.backend.settled(stream)))
        new_states = []
        for norm, mixer, state in zip((self.ln1, self.ln2), self.mixers, states, strict=True):
            stream, new_state = mixer(stream, norm, state, compute)
            new_states.append(new_state)
        return stream.base, new_states, stream.update


class LanguageModel(Model):
    def __init__(self, spec: ModelSpec) -> None:
        super().__init__(spec)
        self.ops_in_use = family_of(spec).ops_in_use(spec)
        self.emb = nn.Embedding(spec.vocab_size, spec.n_embd)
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
        torch.manual_seed(seed)
        with default_init.skipped():
            model = cls(spec)
        model.emb.weight.uniform_(-1e-4, 1e-4)
        init_orthogonal(model.head.weight, 0.5)
        for layer, block in enumerate(model.blocks):
            assert isinstance(block, Block)
            for mixer in block.mixers:
                mixer.initialise(layer, spec)
        return model

    def weight_types(self, compute_dtype: torch.dtype) -> dict[Tensor, torch.dtype]:
        vectors: dict[Tensor, torch.dtype] = dict.fromkeys(self.blocks.parameters(), torch.float32)
        return vectors | super().weight_types(compute_dtype)

    def in_reading_order(self, names: list[str]) -> list[str]:
        def place(name: str) -> tuple[int, ...]:
            _, block, layer, weight = name.split(".", 3)
            is_norm, is_share = layer in ("ln1", "ln2"), weight.startswith("time_mix")
            # By block and mixer; there the norm, then its shares, then the rest.
            return int(block), layer in ("ln2", "ffn"), not is_norm, not is_share

        return sorted(names, key=place)

    def hidden(self, tokens: Tensor, state: ModelState | None = None) -> tuple[Tensor, ModelState]:
        x = self.emb(tokens)
        compute = self.compute(x)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.spec.binary_embedding:
            x = reference.step(x)
        seeds = self.dropout_seeds if self.training and self.dropout else None
        if self.training and self.dropout and seeds is None:
            seeds = self.draw_dropout_seeds().to(x.device, non_blocking=True)
        new_state: ModelState = []
        shared: State = {}
        update, seed = None, None
        for layer, block in enumerate(self.blocks):
            att, ffn = state[layer] if state else ({}, {})
            states = [att | shared, ffn]
            if self.grad_cp and torch.is_grad_enabled():
                # Added first, or the checkpoint would keep both.
                x = compute.backend.settled(Stream(x, update))
                arguments = x, states, compute, None, self.dropout, seed
                draws = bool(self.lora_dropout)  # from torch's generator, unlike our own dropout
                x, states, update = checkpoint(
                    block, *arguments, use_reentrant=False, preserve_rng_state=draws
                )
            else:
                x, states, update = block(x, states, compute, update, self.dropout, seed)
            if rwkv7.FIRST_VALUE in states[0]:
                shared = {rwkv7.FIRST_VALUE: states[0].pop(rwkv7.FIRST_VALUE)}
            seed = None if seeds is None else seeds[layer]
            new_state.append(states)
        x = compute.backend.settled(Stream(x, update, self.dropout, seed))
        return self.ln_out(x).to(compute.dtype), new_state
