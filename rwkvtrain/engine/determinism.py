"""Have torch's GPU kernels add in a fixed order, so that a resumed run keeps its bits.

Our own kernels always do. The backward of torch's attention does only if asked, and so does that of
its embedding, which otherwise adds atomically where a large batch meets a small vocabulary.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from rwkvtrain.base import console
from rwkvtrain.base.errors import first_line
from rwkvtrain.engine import graphs
from rwkvtrain.engine.base import Engine

_TRIED_LENGTH = 8


@contextmanager
def deterministic(engine: Engine, ctx_len: int = _TRIED_LENGTH) -> Iterator[None]:
    was_on = torch.are_deterministic_algorithms_enabled()
    was_filling = torch.utils.deterministic.fill_uninitialized_memory  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True)
    _fill_new_tensors(False)  # this mode fills each `empty` tensor, at a launch apiece
    try:
        if problem := _nondeterministic_op(engine, min(ctx_len, _TRIED_LENGTH)):
            torch.use_deterministic_algorithms(was_on)
            console.warn(f"A resumed run of this model will differ in the last bits: {problem}")
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)
        _fill_new_tensors(was_filling)


def _fill_new_tensors(fill: bool) -> None:
    torch.utils.deterministic.fill_uninitialized_memory = fill  # type: ignore[attr-defined]


def _nondeterministic_op(engine: Engine, length: int) -> str | None:
    """torch raises an error at an op without a deterministic kernel. One short batch finds it."""
    batch = engine.objective.dummy_batch(1, length).to(engine.device)
    try:
        with torch.compiler.set_stance("force_eager"):
            if engine.zero_stage == 3:  # its weights exist only inside DeepSpeed's hooks
                engine.eval_step(engine.objective.collate([]))
            else:
                with graphs.without_hooks(engine.train_module):
                    engine.train_module(batch).loss_sum.backward()
    except RuntimeError as error:
        if "deterministic" not in str(error):
            raise
        return first_line(error, 100)
    return None
