"""The module that DDP or DeepSpeed wraps: the objective, its flat parameters and its graphs."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from rwkvtrain.data.packing import PackedShape
from rwkvtrain.engine.flat import FlatParameter
from rwkvtrain.engine.graphs import CapturedGraphs
from rwkvtrain.objectives.batch import Batch
from rwkvtrain.objectives.objective import Objective


class TrainModule(nn.Module):
    def __init__(
        self,
        objective: Objective,
        flats: Sequence[FlatParameter],
        autocast_dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__()
        self.objective, self.flats = objective, nn.ModuleList(flats)
        self._flats, self._autocast_dtype = flats, autocast_dtype
        self.parameter_views = {
            name: view for flat in flats for name, view in flat.parameter_views.items()
        }
        # CUDA graphs by packed shape. The key None is for padded batches.
        self.captured: dict[PackedShape | None, CapturedGraphs] = {}
        self.lends_grads = False  # set by an engine that is done with each `.grad` after backward

    def forward(self, batch: Batch | Callable[[], Any]) -> Any:
        """A batch's `Loss`; or the result of a function that runs the model by itself."""
        is_training_step = self.training and torch.is_grad_enabled()
        if isinstance(batch, Batch) and is_training_step:
            graphs = self.captured.get(batch.packed_shape)
            if graphs and graphs.holds(batch):  # a long chat fits none, and runs eagerly
                return graphs.replay(self.with_dropout_seeds(batch), self.lends_grads)
        for flat in self._flats:
            flat.bind_views()
        device_type, dtype = next(self.parameters()).device.type, self._autocast_dtype
        # Autocast's weight cache is redundant beside the flat parameters' 16-bit copies, and it
        # breaks graph capture.
        with torch.autocast(device_type, dtype, dtype != torch.float32, cache_enabled=False):
            return self.objective(batch) if isinstance(batch, Batch) else batch()

    def with_dropout_seeds(self, batch: Batch) -> Batch:
        """Draw the seeds into the batch. Drawn inside forward, they would be baked into a graph."""
        return batch._replace(dropout_seeds=self.objective.model.draw_dropout_seeds())

    def forward_weights(self) -> list[Tensor]:
        """The trained weights, in the very memory that forward reads."""
        alone = [weight.detach() for weight in self.objective.parameters() if weight.requires_grad]
        return alone + [view for flat in self._flats for view in flat.compute_views]

    def named_forward_weights(self) -> dict[str, Tensor]:
        """`forward_weights`, by upstream's names."""
        alone = self.objective.model.trainable_parameters()
        named = {name: weight.detach() for name, weight in alone.items()}
        for flat in self._flats:
            named |= dict(zip(flat.parameter_views, flat.compute_views, strict=True))
        return named

    def cast_weights(self) -> None:
        """Bring the copies that forward reads up to date. Call it after each optimizer step."""
        for flat in self._flats:
            flat.cast_weights()

    @torch.no_grad()
    def release_autograd_graph(self) -> None:
        """Bind the views anew, to drop the last forward's autograd graph and its hooks."""
        for flat in self._flats:
            flat.bind_views()

    def unflatten(self) -> None:
        """Leave an ordinary model, whose layers own their parameters."""
        self.captured = {}
        self.objective.model.frozen_constants = None
        for flat in self._flats:
            flat.unflatten()
