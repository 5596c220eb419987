"""The lines of metrics.jsonl as TensorBoard's scalars, each under its key."""

from pathlib import Path
from types import ModuleType
from typing import Any

from rwkvtrain.base import extras


def require() -> ModuleType:
    return extras.require("torch.utils.tensorboard", "tensorboard", "--tensorboard")


class TensorBoardLog:
    def __init__(self, folder: Path, first_step: int) -> None:
        """TensorBoard will forget what earlier launches logged from `first_step` on."""
        self._writer = require().SummaryWriter(str(folder), purge_step=first_step, flush_secs=10)

    def log(self, record: dict[str, Any]) -> None:
        for key, value in record.items():
            if key != "step" and isinstance(value, int | float):
                self._writer.add_scalar(key, value, record["step"])

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
