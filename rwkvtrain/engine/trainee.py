"""The module that DDP or DeepSpeed wraps: the objective, its flat parameters and its graphs."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rwkvtrain.engine.flat import Flat
from rwkvtrain.engine.graphs import Batch, CapturedBatch
from rwkvtrain.models.loss import Objective
from rwkvtrain.ops.reference import Scale


class Trainee(nn.Module):
    def __init__(
        self, objective: Objective, flats: Sequence[Flat], autocast: torch.dtype = torch.float32
    ) -> None:
        super().__init__()
        self.objective, self.flats = objective, nn.ModuleList(flats)
        self._flats, self._autocast = flats, autocast
        self.slots = {name: slot for flat in flats for name, slot in flat.slots.items()}
        self.captured: CapturedBatch | None = None

    def forward(self, tokens: Tensor, targets: Tensor, scale: Scale = 1.0) -> tuple[Tensor, Tensor]:
        if self.captured and self.training:
            return self.captured.replay(Batch(tokens, targets, scale, self.draw_seeds()))
        for flat in self._flats:
            flat.lend()
        # Its cache would only hold what the flats keep converted, and cannot be captured.
        narrow = self._autocast != torch.float32
        with torch.autocast(tokens.device.type, self._autocast, narrow, cache_enabled=False):
            return self.objective(tokens, targets, scale)

    def run(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """A forward that takes all that changes from batch to batch from the device."""
        self.objective.model.dropout_seeds = batch.seeds
        try:
            return self(batch.tokens, batch.targets, batch.scale)
        finally:
            self.objective.model.dropout_seeds = None

    def draw_seeds(self) -> Tensor | None:
        model = self.objective.model
        return model.draw_dropout_seeds() if model.dropout else None

    def weights_as_read(self) -> list[Tensor]:
        """The trained weights, in the very memory that forward reads."""
        alone = [weight.detach() for weight in self.objective.parameters() if weight.requires_grad]
        return alone + [view for flat in self._flats for view in flat.views]

    def refresh(self) -> None:
        """Convert the weights for the next forwards. Call it after each update."""
        for flat in self._flats:
            flat.refresh()

    @torch.no_grad()
    def forget_last_forward(self) -> None:
        """The weights that were lent to it keep its hooks alive, and all that those hold."""
        for flat in self._flats:
            flat.lend()

    def dissolve(self) -> None:
        """Leave an ordinary model."""
        self.captured = None
        for flat in self._flats:
            flat.give_back()
