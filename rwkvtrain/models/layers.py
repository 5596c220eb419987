"""What the mixers of every family are built from."""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rwkvtrain.ops import catalogue, recompute
from rwkvtrain.ops.backend import Backend

# What a layer carries from one call to the next. An empty one starts a text.
State = dict[str, Tensor]


@dataclass(frozen=True)
class Compute:
    backend: Backend
    dtype: torch.dtype  # of the matrix products; the residual stream is fp32 or better
    remake_mixes: bool = False  # in backward, instead of keeping them


class Norm(nn.LayerNorm):
    """Works in the residual stream's type, even when DeepSpeed has halved the weights."""

    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.weight.to(x.dtype), self.bias.to(x.dtype)
        return F.layer_norm(x, self.normalized_shape, weight, bias, self.eps)


class MixingNorm(nn.Module):
    """A layer norm that also mixes each token with the one before, once for each layer it feeds."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(
        self,
        x: Tensor,
        shares: Sequence[Tensor],
        layers: Sequence[Callable[[Tensor], Tensor]],
        state: State,
        compute: Compute,
    ) -> tuple[Tensor, list[Tensor], Tensor]:
        """(the stream to go on with, each layer's output, the state's next `shift`)."""
        rows = [self.weight, self.bias, *(share.flatten() for share in shares)]
        op, run = catalogue.mix(len(shares), compute.dtype), compute.backend.run
        inputs, before = (torch.stack(rows).to(x.dtype), x), state.get("shift")
        (stream, *mixes), shift = run(op, *inputs, state=before)
        forgetting = recompute.forgetting(mixes, lambda: run(op, *inputs, state=before)[0][1:])
        with forgetting if compute.remake_mixes else nullcontext():
            return stream, [layer(mix) for layer, mix in zip(layers, mixes, strict=True)], shift
