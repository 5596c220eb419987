"""A run's folder: who may write to it, which checkpoint to resume, and which to keep."""

import re
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import SoftFileLease, Timeout

from rwkvtrain.base import checksums, console, files
from rwkvtrain.base.errors import UserError
from rwkvtrain.config import recipe_file
from rwkvtrain.config.settings import LATEST, Settings
from rwkvtrain.training import checkpoint
from rwkvtrain.training.checkpoint import Checkpoint

_HEARTBEATS_OF_A_LIVE_RUN = 4


@dataclass(frozen=True)
class RunFolder:
    path: Path

    @property
    def config(self) -> Path:
        return self.path / checkpoint.CONFIG

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def final(self) -> Path:
        return self.path / "final"

    @property
    def stopped(self) -> Path:
        """Exists after a clean stop short of the end; job scripts requeue on it."""
        return self.path / "stopped"

    @property
    def stop_request(self) -> Path:
        """Whoever creates it asks the run to save and stop."""
        return self.path / "stop"

    def checkpoint(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step-{step:08}"

    def steps(self) -> list[int]:
        names = (path.name for path in self.path.glob("checkpoints/step-*"))
        return sorted(int(name[5:]) for name in names if re.fullmatch(r"step-\d{8,}", name))

    @contextmanager
    def claimed(self) -> Iterator[SoftFileLease]:
        """Keep other runs out. Rank 0 does this before anyone looks inside."""
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"--proj_dir {self.path} is a file. Name a folder.")
        self.path.mkdir(parents=True, exist_ok=True)
        lock = self._acquire(self.path / ".lock")
        try:
            for marker in (self.stopped, self.stop_request):
                marker.unlink(missing_ok=True)
            yield lock
        finally:
            lock.release()
            with suppress(OSError):
                self.path.rmdir()  # only if the run failed before it wrote anything

    def _acquire(self, path: Path) -> SoftFileLease:
        lock = files.lease(path)
        heartbeats: set[int] = set()
        deadline = time.monotonic() + files.LEASE_SECONDS + 10
        while len(heartbeats) < _HEARTBEATS_OF_A_LIVE_RUN and time.monotonic() < deadline:
            with suppress(Timeout):
                lock.acquire(timeout=0.5)
                return lock
            with suppress(FileNotFoundError):
                heartbeats.add(path.stat().st_mtime_ns)
        raise UserError(
            f"Another run is writing to {self.path}. Stop it, or choose another --proj_dir. If "
            "both were meant as one job, they do not see each other: use `accelerate launch`."
        )

    def find_start(self, settings: Settings) -> Checkpoint | None:
        """The checkpoint to go on from. Refuses to overwrite a run unasked."""
        if settings.resume in (None, LATEST):
            source = self
            if settings.resume is None or not self.steps():
                self._refuse_existing(settings)
                return None
        else:
            folder = Path(settings.resume or "").expanduser()
            source = RunFolder(run_of(folder))
            if source.path.resolve() != self.path.resolve():
                self._refuse_existing(settings)
            is_checkpoint = (folder / checkpoint.STATE).exists() or folder.name.startswith("step-")
            if is_checkpoint or not source.steps():
                return _named_checkpoint(folder)
        for step in reversed(source.steps()):
            if not (damage := checksums.find_damage(folder := source.checkpoint(step))):
                return Checkpoint.read(folder)
            console.warn(f"{folder} is damaged ({damage}). Falling back to the one before.")
        raise UserError(
            f"No checkpoint in {source.path} is whole. Restore one from a copy, or start afresh in "
            "another --proj_dir."
        )

    def _refuse_existing(self, settings: Settings) -> None:
        logged = self._is_ours and self.metrics.is_file() and b'"loss"' in self.metrics.read_bytes()
        if self.steps() or self.final.exists() or (logged and settings.resume is None):
            cure = "Add --resume to continue it, or choose another --proj_dir"
            if settings.resume == LATEST:
                final = console.quoted(self.final)
                cure = f"It has no checkpoint: pass --load_model {final} and a new --proj_dir"
            elif settings.resume:
                cure = "Choose another --proj_dir, or use a bare --resume to continue this one"
            raise UserError(f"{self.path} already holds a run. {cure}.")

    @property
    def _is_ours(self) -> bool:
        header = recipe_file.HEADER.encode()
        return self.config.is_file() and self.config.read_bytes().startswith(header)

    def begin(self, recipe: str, step: int) -> None:
        """Make the folder that of a run at `step`. Nothing of the user's is deleted."""
        for folder in (self.path, self.path / "checkpoints"):
            files.remove_drafts(folder)
        abandoned = [self.checkpoint(found) for found in self.steps() if found > step]
        if abandoned and self.metrics.is_file():
            shutil.copy(self.metrics, files.spare_name(self.metrics))
        for later in abandoned:
            console.say(f"Setting {later} aside as {files.set_aside(later).name}")
        if not self._is_ours:
            in_the_way = (self.config,) if self.steps() else (self.config, self.metrics)
            for path in filter(Path.is_file, in_the_way):
                console.say(f"Your {path} is kept as {files.set_aside(path).name}")
        files.write_atomically(self.config, recipe)

    def prune(self, keep_last: int, spared: Collection[int | None]) -> None:
        outdated = self.steps()[:-keep_last] if keep_last else []
        for step in outdated:
            if step not in spared:
                files.remove_folder(self.checkpoint(step))


def run_of(folder: Path) -> Path:
    """The run that a path given to --resume belongs to."""
    folder = folder.absolute()
    if folder.parent.name == "checkpoints" and folder.name.startswith("step-"):
        return folder.parent.parent
    return folder.parent if folder.name == "checkpoints" and any(folder.glob("step-*")) else folder


def _named_checkpoint(folder: Path) -> Checkpoint:
    if not (folder / checkpoint.STATE).exists() and not (folder / checksums.NAME).exists():
        raise UserError(
            f"--resume {folder} is no checkpoint, nor a run that has one. To start a new run from "
            "a model's weights, use --load_model."
        )
    if damage := checksums.find_damage(folder):
        raise UserError(
            f"{folder} is damaged ({damage}). A bare --resume finds the last whole one."
        )
    return Checkpoint.read(folder)
