"""The first steps of a real run, with what the simulated card counted in each.

As a program, it takes the flags of `finetune` for a blank model, and ends with a line of JSON.
"""

import json
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from unittest.mock import patch

import torch

from rwkvtrain import finetune
from rwkvtrain.base import console, tensorfile
from rwkvtrain.engine.base import Engine, StepResult
from rwkvtrain.engine.source import StepData
from rwkvtrain.generation.answer import Answer
from rwkvtrain.models.hf import first_forward
from rwkvtrain.models.io.stored import StoredModel
from rwkvtrain.training import job
from tests import simulator


class Step(NamedTuple):
    data: StepData
    counts: simulator.Counts  # of this step alone, but for the peak
    tallies: dict[str, simulator.Tally]


@dataclass
class Watched:
    batch_size: int = 0
    # From the engine's start until a validation after the steps. The search for --batch_size auto
    # comes before that, and fills the card on purpose.
    peak_bytes: int = 0
    steps: list[Step] = field(default_factory=list)


def watch(words: Sequence[str], steps: int, finish: Callable[[Engine, Watched], None]) -> int | str:
    """Every process calls `finish` after that many steps, and then ends the run unsaved."""
    run, real_prepare, real_step = Watched(), job.prepare, Engine.train_step

    def prepare(*arguments: Any) -> job.Job:
        ready = real_prepare(*arguments)
        run.batch_size = ready.settings.batch_size
        simulator.reset_peak()
        return ready

    def train_step(engine: Engine, data: StepData, *others: Any) -> StepResult:
        simulator.take_tallies()
        before, result = simulator.counts(), real_step(engine, data, *others)
        after = simulator.counts()
        added = simulator.Counts(*(now - then for now, then in zip(after, before, strict=True)))
        counts = added._replace(peak_bytes=after.peak_bytes)
        run.steps.append(Step(data, counts, simulator.take_tallies()))
        if len(run.steps) < steps:
            return result
        engine.eval_step(data.batches[0])
        run.peak_bytes = simulator.counts().peak_bytes
        with patch.object(Engine, "train_step", real_step):
            finish(engine, run)
        engine.barrier()
        raise _Seen

    with (
        patch.object(job, "prepare", prepare),
        patch.object(Engine, "train_step", train_step),
        # Hashing a large model takes longer than all the rest, and this run is thrown away.
        patch.object(StoredModel, "hash", "unhashed"),
        # What reaches stderr must not depend on how fast this machine is.
        patch.object(console, "LINE_SECONDS", math.inf),
    ):
        try:
            return finetune.main(words) or f"error: the run has fewer than {steps} steps."
        except _Seen:
            return 0


class _Seen(Exception):
    pass


def _print_summary(engine: Engine, run: Watched) -> None:
    summary = {"batch_size": run.batch_size, "peak_bytes": run.peak_bytes}
    summary |= {
        "launches": run.steps[-1].counts.direct,
        "graphs": bool(engine.train_module.captured),
        "replayed": run.steps[-1].counts.replayed,
        # Free, but in blocks that the allocator cannot give back.
        "pinned_bytes": torch.cuda.memory_stats()["inactive_split_bytes.all.current"],
        "means": run.steps[-1].data.means,
    }
    if engine.world.rank == 0:
        print(json.dumps(summary))


@contextmanager
def blank_weights_unread() -> Iterator[None]:
    """Each of these checks reads all the weights on the CPU, and every blank model passes them."""
    with (
        patch.object(first_forward, "run", lambda _: first_forward.Trial()),
        patch.object(tensorfile, "is_finite", lambda _: True),
    ):
        yield


@contextmanager
def answers_at_their_longest() -> Iterator[None]:
    """A blank model draws token 0, which would end each answer before the decoder's first step."""
    real_add = Answer.add
    with patch.object(Answer, "add", lambda own, x: real_add(own, x._replace(token=ord("0")))):
        yield


if __name__ == "__main__":
    with blank_weights_unread(), answers_at_their_longest():
        sys.exit(watch(sys.argv[1:], 2, _print_summary))
