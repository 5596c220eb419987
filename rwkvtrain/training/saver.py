"""Saving without holding training up: rank 0 copies the tensors, and writes them beside the steps.

All processes call a Saver's methods together, because gathering a tensor may need them all.
"""

from collections.abc import Callable, Iterator
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from rwkvtrain.base import console, hardware
from rwkvtrain.base.errors import RunError, first_line
from rwkvtrain.planning.forecast import SNAPSHOT_FRACTION, Forecast
from rwkvtrain.training.background import Background
from rwkvtrain.training.checkpoint import CheckpointWriter, Progress, WriteError
from rwkvtrain.training.snapshot import Snapshot


class Saver:
    def __init__(self, writer: CheckpointWriter, forecast: Forecast) -> None:
        self._writer, self._engine = writer, writer.engine
        self._writes = writer.engine.world.rank == 0
        self._background = Background()
        self._snapshot: Snapshot | None = None
        self._wants_snapshot = self._writes and forecast.snapshot_fits
        self._warm_up_due = forecast.saves_midway

    def __enter__(self) -> "Saver":
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        """Whatever else ends the run, a save that is under way is worth finishing."""
        interrupted = isinstance(error, KeyboardInterrupt)
        self._background.close(abandon=interrupted)
        self._snapshot = None
        failure = self._background.failure
        if failure is None or failure is error or interrupted:
            return
        # A save that fills the disk makes other writes fail too, and its message has the cure.
        if error is None or isinstance(error, OSError):
            raise failure
        console.warn(first_line(failure))

    @property
    def has_failed(self) -> bool:
        """Known to rank 0 alone, until all call `wait`."""
        return self._background.failure is not None

    def preallocate_snapshot(self) -> None:
        """Get memory ready for the first save. Call it after a step, which needs its own first."""
        if self._warm_up_due and not self._snapshot and (snapshot := self._reserve()):
            self._background.submit(snapshot.touch_pages)
        self._warm_up_due = False

    def save_checkpoint(self, target: Path, progress: Progress, run_goes_on: bool) -> None:
        """If the run goes on, this may return before `target` is there."""
        self.wait()  # so one save is in flight at most, and one snapshot is enough
        writer, background = self._writer, self._background
        state, tensors = writer.state_now(progress), writer.gather_checkpoint(progress)
        if run_goes_on and (snapshot := self._reserve()):
            copies = iter(snapshot.take(tensors))
            background.submit(
                lambda: writer.write_checkpoint(
                    target, state, copies, background.leave_if_abandoned
                )
            )
            self._raise_on_all(None)
        else:
            self._write_now(lambda: writer.write_checkpoint(target, state, tensors), tensors)

    def save_final(self, target: Path, step: int) -> None:
        self.wait()
        tensors = self._writer.gather_weights()
        self._write_now(lambda: self._writer.write_final(target, step, tensors), tensors)

    def once_saved(self, job: Callable[[], None]) -> None:
        """Have rank 0 do this when the latest checkpoint is in place, and not if it fails."""
        if self._writes:
            self._background.submit(job)

    def wait(self) -> None:
        """Return when all that was asked for is on the disk, or raise on every process."""
        self._background.wait()
        self._raise_on_all(self._background.failure)

    def _reserve(self) -> Snapshot | None:
        if self._wants_snapshot and not self._snapshot:
            size = self._writer.checkpoint_bytes
            if size <= SNAPSHOT_FRACTION * hardware.free_memory(torch.device("cpu")):
                self._snapshot = Snapshot(size)
        return self._snapshot

    def _write_now(self, write: Callable[[], None], tensors: Iterator[Tensor]) -> None:
        """Holds one tensor at a time."""
        failure = None
        if self._writes:
            try:
                write()
            except WriteError as error:
                failure = error
        for _ in tensors:  # those who do not write, or no longer, still take part in gathering
            pass
        self._raise_on_all(failure)

    def _raise_on_all(self, failure: Exception | None) -> None:
        """The others wait here for rank 0, and learn whether it has failed."""
        (failed,) = self._engine.all_reduce_sum(failure is not None)
        if not failed:
            return
        message = [str(failure)]
        if self._engine.world.size > 1:
            dist.broadcast_object_list(message, src=0, device=self._engine.device)
        raise failure or RunError(message[0])
