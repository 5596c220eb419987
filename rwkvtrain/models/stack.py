"""The block stack that RWKV-4 and SpikeGPT share."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from rwkvtrain.models.layers import Compute, MixingNorm, Norm, State
from rwkvtrain.models.rwkv4 import ChannelMix, TimeMix, init_orthogonal
from rwkvtrain.models.spec import ModelSpec
from rwkvtrain.ops import choice, reference

ModelState = list[list[State]]  # per block, per mixer


class Output(NamedTuple):
    logits: Tensor
    state: ModelState


class Block(nn.Module):
    def __init__(self, spec: ModelSpec, layer: int) -> None:
        super().__init__()
        self.ln0 = Norm(spec.n_embd) if layer == 0 else None
        self.ln1, self.ln2 = MixingNorm(spec.n_embd), MixingNorm(spec.n_embd)
        if spec.ffn_pre and layer == 0:
            self.ffnPre = ChannelMix(spec)
        else:
            self.att = TimeMix(spec)
        self.ffn = ChannelMix(spec)

    @property
    def mixers(self) -> tuple[TimeMix | ChannelMix, ChannelMix]:
        return self.ffnPre if hasattr(self, "ffnPre") else self.att, self.ffn

    def forward(
        self, x: Tensor, states: list[State], compute: Compute
    ) -> tuple[Tensor, list[State]]:
        if self.ln0:
            x = self.ln0(x)
        new_states = []
        for norm, mixer, state in zip((self.ln1, self.ln2), self.mixers, states, strict=True):
            x, new_state = mixer(x, norm, state, compute)
            new_states.append(new_state)
        return x, new_states


class LanguageModel(nn.Module):
    """`model(tokens, state=None)` gives `(logits, state)`. Pass the state back to go on."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self.spec = spec
        self.kernel, self.t_max = "auto", 1024
        self.dropout, self.grad_cp = 0.0, False
        self.emb = nn.Embedding(spec.vocab_size, spec.n_embd)
        self.blocks = nn.ModuleList(Block(spec, layer) for layer in range(spec.n_layer))
        self.ln_out = Norm(spec.n_embd)
        self.head = nn.Linear(spec.n_embd, spec.vocab_size, bias=False)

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
        model = cls(spec)
        model.emb.weight.uniform_(-1e-4, 1e-4)
        init_orthogonal(model.head.weight, 0.5)
        for layer, block in enumerate(model.blocks):
            assert isinstance(block, Block)
            for mixer in block.mixers:
                mixer.initialise(layer, spec)
        return model

    def forward(self, tokens: Tensor, state: ModelState | None = None) -> Output:
        hidden, state = self.hidden(tokens, state)
        return Output(self.head(hidden), state)

    def hidden(self, tokens: Tensor, state: ModelState | None = None) -> tuple[Tensor, ModelState]:
        """What the head takes, for tokens shaped (batch, time)."""
        if tokens.ndim != 2 or not tokens.numel():
            raise ValueError(f"tokens must be shaped (batch, time), not {tuple(tokens.shape)}")
        x = self.emb(tokens)
        compute = self.compute(x)
        x = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.spec.binary_embedding:
            x = reference.step(x)
        new_state = []
        for layer, block in enumerate(self.blocks):
            states = state[layer] if state else [{}, {}]
            if self.grad_cp and torch.is_grad_enabled():
                x, states = checkpoint(block, x, states, compute, use_reentrant=False)
            else:
                x, states = block(x, states, compute)
            if self.training and self.dropout:
                x = compute.backend.dropout(x, self.dropout, int(torch.randint(2**31, ())))
            new_state.append(states)
        return self.ln_out(x).to(compute.dtype), new_state

    def compute(self, like: Tensor) -> Compute:
        kind = like.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else like.dtype
        backend = choice.choose(self.kernel, self.t_max, like.device, dtype).backend
        return Compute(backend, dtype, remake_mixes=torch.is_grad_enabled() and not self.grad_cp)
