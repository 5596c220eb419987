"""Decide whether a run packs its examples, and check first that the model keeps them apart."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from rwkvtrain.base import hardware
from rwkvtrain.base.errors import UserError, first_line
from rwkvtrain.config.settings import Settings
from rwkvtrain.data.examples import Example
from rwkvtrain.data.packing import PackedShape
from rwkvtrain.models.batch import Batch
from rwkvtrain.models.interface import Model

# Calls a function of the model, where its weights are ready for a forward.
CallInEval = Callable[[Callable[[], Tensor]], Tensor]


def why_packing_unsupported(settings: Settings, model_reason: str | None) -> str | None:
    if settings.packing == "off":
        return "--packing is off"
    return "--segment_len cuts across the examples" if settings.segment_len else model_reason


def refuse_if_required(settings: Settings, why_not: str | None) -> None:
    if why_not and settings.packing == "on":
        raise UserError(f"--packing on is not possible: {why_not}. Use --packing auto.")


@torch.no_grad()
def why_check_fails(
    model: Model,
    settings: Settings,
    max_length: int,
    device: torch.device,
    call_in_eval: CallInEval = lambda function: function(),
) -> str | None:
    """Compare packed examples with each one alone, and with the same after another first one."""
    if not model.needs_packing_check:
        return None

    def outputs(examples: Sequence[Example], packed: bool) -> Tensor:
        batch = (
            Batch.pack(examples, PackedShape.exactly(examples))
            if packed
            else Batch.collate(examples)
        )
        tokens, packing = (batch := batch.to(device)).input_ids, batch.packing
        if model.has_linear_lm_head:
            return call_in_eval(lambda: model.hidden(tokens, packing=packing)[0])[0].cpu().float()
        return call_in_eval(lambda: model.logits(tokens, packing=packing))[0].cpu().float()

    lengths, random = model.packing_check_lengths(max_length), np.random.default_rng(0)
    all_tokens = [random.integers(model.spec.vocab_size, size=n) for n in (lengths[0], *lengths)]
    other_first, *examples = [(tokens, tokens) for tokens in all_tokens]
    alone = torch.cat([outputs([example], packed=False) for example in examples])
    try:
        together, after_other = (
            outputs(examples, packed=True),
            outputs([other_first, *examples[1:]], True),
        )
    except Exception as error:  # a model may do anything with the arguments
        if hardware.is_out_of_memory(error):
            raise
        return f"this model fails on a packed batch ({first_line(error, 120)})"
    eps, later = torch.finfo(hardware.DTYPES[settings.precision]).eps, slice(lengths[0], None)
    # The same kernels run on the same numbers here, unless a mixture of experts groups them anew.
    if not _agree(together[later], after_other[later], tolerance=max(1e-4, 2 * eps)):
        return "in this model, packed examples would see each other"
    if not _agree(alone, together, tolerance=eps**0.5):
        return "this model gives other results for packed examples"
    return None


def _agree(expected: Tensor, found: Tensor, tolerance: float) -> bool:
    return bool((found - expected).norm() <= tolerance * expected.norm())
