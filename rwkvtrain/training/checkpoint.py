"""The one checkpoint format, for every engine and process count. See docs/formats.md."""

import dataclasses
import filecmp
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from filelock import SoftFileLease
from safetensors import safe_open
from torch import Tensor

from rwkvtrain.base import checksums, console, files, tensorfile
from rwkvtrain.base.errors import RunError
from rwkvtrain.config.sections import FIRST_READING
from rwkvtrain.config.settings import Settings
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.engine.base import Engine, LossScale
from rwkvtrain.models.interface import Model
from rwkvtrain.models.io import weights

FORMAT = 2
STATE, CONFIG = "state.json", "config.yaml"
SHARD_BYTES = 2 << 30


@dataclass
class Progress:
    step: int = 0
    windows: int = 0  # the position in the data order
    tokens: int = 0
    skipped: int = 0
    last_update: int = 0  # the latest step that was not skipped
    stuck: int = 0  # skipped steps in a row that a lower loss scale cannot explain
    valid_loss: float | None = None
    best_valid_loss: float | None = None
    best_step: int | None = None
    wandb_id: str | None = None
    first_valid_loss: float | None = None  # before any training
    earlier_best_steps: list[int] = field(default_factory=list)  # by other validation data


@dataclass(frozen=True)
class Identity:
    """What a resumed run is compared with."""

    data: dict[str, str]  # fingerprints by flag
    first_weights: str | None  # the hash of --load_model's files
    processes: int
    # Before any adjustment to keep the global batch:
    asked_batch_size: int
    asked_grad_accum: int
    reading: int = FIRST_READING  # which format 1 does not record


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    progress: Progress
    identity: Identity
    loss_scale: LossScale | None
    optimizer_files: list[str]
    format: int

    @classmethod
    def read(cls, folder: Path) -> "Checkpoint":
        state = files.read_versioned_json(folder / STATE, FORMAT)
        scale = state["loss_scale"] and LossScale(**state["loss_scale"])
        progress, identity = Progress(**state["progress"]), Identity(**state["identity"])
        return cls(folder, progress, identity, scale, state["optimizer"], state["format"])

    def restore(self, engine: Engine) -> None:
        """Give its optimizer state to an engine that was started on its weights."""
        if updates := self.progress.step - self.progress.skipped:
            with ExitStack() as stack:
                shards = [
                    stack.enter_context(safe_open(self.folder / name, "pt"))
                    for name in self.optimizer_files
                ]
                owners = {key: shard for shard in shards for key in shard.keys()}  # noqa: SIM118

                def read(name: str, moment: str) -> Tensor:
                    key = f"{name}.{moment}"
                    return owners[key].get_tensor(key)

                engine.restore_moments(updates, read)
        if self.loss_scale:
            engine.restore_loss_scale(self.loss_scale)


@dataclass(frozen=True)
class Writer:
    """All processes call these together. Rank 0 writes, and holds one tensor at a time."""

    engine: Engine
    settings: Settings
    model: Model
    tokenizer: Tokenizer
    identity: Identity
    recipe: str  # the text of config.yaml
    lock: SoftFileLease | None  # rank 0's hold on the run's folder

    def save_final(self, target: Path, step: int) -> None:
        with self._publishing(target) as draft:
            self._write_model(draft, math.inf, step)
            if draft:
                checksums.write(draft, draft.glob("*.safetensors"))
            # The end of a run that was then extended may be published, or an adapter's base.
            if draft and target.exists() and not _same_weights(draft, target):
                console.say(f"The earlier {target} is kept as {files.set_aside(target).name}")

    def save_checkpoint(self, target: Path, progress: Progress) -> None:
        engine = self.engine
        keys = [
            (name, moment)
            for name in engine.shapes
            for moment in engine.optimizer.state_names(name)
        ]
        shapes = {f"{name}.{moment}": engine.shapes[name] for name, moment in keys}
        with self._publishing(target) as draft:
            self._write_model(draft, SHARD_BYTES, progress.step)
            optimizer_files = []
            if progress.step > progress.skipped:
                moments = (engine.gather(name, moment) for name, moment in keys)
                optimizer_files = [*_write_shards(draft, "optimizer", shapes, moments, SHARD_BYTES)]
            if draft:
                self._write_state(draft, progress, optimizer_files)

    def _write_model(self, draft: Path | None, shard_bytes: float, step: int) -> None:
        tensors = (self._finite(name) for name in self.engine.shapes)
        stem = "adapter" if self.model.adapter else "model"
        shards = _write_shards(draft, stem, self.engine.shapes, tensors, shard_bytes)
        if draft:
            weights.write_record(
                draft,
                self.model,
                self.settings.ctx_len,
                self.tokenizer,
                shards,
                step,
                self.identity.reading,
            )

    def _finite(self, name: str) -> Tensor:
        if not (tensor := self.engine.gather(name)).isfinite().all():
            raise RunError(
                f"Training has diverged: {name} is no longer finite, so nothing was saved over "
                "the good weights. Run again with --resume and a lower --lr_init."
            )
        return tensor

    def _write_state(self, draft: Path, progress: Progress, optimizer_files: list[str]) -> None:
        scale = self.engine.loss_scale()
        state: dict[str, Any] = {
            "format": FORMAT,
            "progress": dataclasses.asdict(progress),
            "identity": dataclasses.asdict(self.identity),
            "loss_scale": scale and dataclasses.asdict(scale),
            "optimizer": optimizer_files,
        }
        files.write_json(draft / STATE, state)
        files.write_atomically(draft / CONFIG, self.recipe)
        checksums.write(draft, filter(Path.is_file, draft.rglob("*")))

    @contextmanager
    def _publishing(self, target: Path) -> Iterator[Path | None]:
        if self.engine.world.rank:
            yield None
        else:
            try:
                with files.publish_folder(target, replace=True) as draft:
                    yield draft
                    if self.lock and self.lock.compromise:
                        raise RunError(
                            f"This run lost its lock on {self.settings.proj_dir} while it was "
                            "suspended, and another may be writing there. If none is, use --resume."
                        )
            except OSError as error:
                raise RunError(
                    f"Cannot write {target}: {error.strerror}. Earlier checkpoints are intact. "
                    "Make room, or lower --keep_last, then run again with --resume."
                ) from None
        self.engine.wait_for_all()  # nobody goes on, or exits, before the folder is in place


def _same_weights(first: Path, second: Path) -> bool:
    names = [path.name for path in first.glob("*.safetensors")]
    same, _, _ = filecmp.cmpfiles(first, second, names, shallow=False)
    return same == names


def _write_shards(
    draft: Path | None,
    stem: str,
    shapes: tensorfile.Shapes,
    tensors: Iterator[Tensor],
    limit: float,
) -> dict[str, tensorfile.Shapes]:
    shards = tensorfile.plan_shards(stem, shapes, limit)
    if draft:
        for name, shard in shards.items():
            tensorfile.write(draft / name, shard, tensors)
    for _ in tensors:  # the other ranks only take part in gathering
        pass
    return shards
