"""The lines of metrics.jsonl as TensorBoard's scalars, each under its key."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rwkvtrain.base import console, extras
from rwkvtrain.base.run_record import Line

_EVENT_FILES = "events.out.tfevents"


def require() -> None:
    extras.require("tensorboard", "tensorboard", "--tensorboard")


def has_events(folder: Path) -> bool:
    return any(folder.glob(f"{_EVENT_FILES}.*"))


class TensorBoardLog:
    """torch's SummaryWriter writes on a thread, where a full disk would be only a traceback."""

    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard will forget what earlier launches logged from `first_step` on."""
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        seconds, rest = divmod(time.time_ns(), 10**9)
        path = folder / f"{_EVENT_FILES}.{seconds:010}.{rest:09}.{os.getpid()}"
        self._writer, self._has_failed = RecordWriter(path.open("xb")), False
        self._write(step=first_step, file_version="brain.Event:2")
        self._write(step=first_step, session_log={"status": "START"})

    def log(self, line: Line) -> None:
        scalars = [
            {"tag": key, "simple_value": value}
            for key, value in line.items()
            if key != "step" and isinstance(value, int | float)
        ]
        self._write(step=line["step"], summary={"value": scalars})

    def close(self) -> None:
        with suppress(OSError):  # every write was flushed, or was reported
            self._writer.close()

    def _write(self, **fields: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        if self._has_failed:
            return
        try:
            self._writer.write(Event(wall_time=time.time(), **fields).SerializeToString())
            self._writer.flush()
        except OSError as error:
            self._has_failed = True
            console.warn(f"TensorBoard's log ends here ({error.strerror}). The run goes on.")
