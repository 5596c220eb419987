"""What gave a model its weights, and what they scored: provenance.json. See docs/formats.md.

Every checkpoint and final model has its own, so that no later resume can change its figures. The
one at the top of a run describes the lines of metrics.jsonl, and has no scores.
"""

import dataclasses
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from rwkvtrain.base import checksums, console, files, formats, run_record
from rwkvtrain.base.errors import NewerFormatError, UserError
from rwkvtrain.base.run_record import CONFIG, MODEL, PROVENANCE, STATE, RunRecord

SPLITS = ("valid", "test")
SPLIT_TITLES = {"valid": "validation", "test": "test"}

Scores = dict[str, float | None]  # by their keys in metrics.jsonl, such as valid_loss


@dataclass(frozen=True)
class Change:
    """A setting that a resume changed, after `step` steps."""

    step: int
    name: str
    before: Any
    after: Any

    def __str__(self) -> str:
        before, after = ("unset" if x is None else x for x in (self.before, self.after))
        return f"--{self.name} {before} -> {after}"


@dataclass
class Provenance:
    settings: dict[str, Any] = field(default_factory=dict)  # as config.yaml has them
    data: dict[str, str] = field(default_factory=dict)  # fingerprints by flag
    first_weights: str | None = None  # the hash of --load_model's files
    from_adapter: bool = False  # whether --load_model was this adapter, and not its base
    changes: list[Change] = field(default_factory=list)
    step: int = 0
    before: Scores = field(default_factory=dict)  # of the first weights
    after: Scores = field(default_factory=dict)  # of the weights at `step`
    last_step: int | None = None  # of the run, if these are its best weights in place of its last
    joins_records: bool = False  # whether its run scores a text's records as one stream
    cuts: dict[str, dict[str, int]] = field(default_factory=dict)  # of its chats, by flag
    code: dict[str, str] = field(default_factory=dict)  # the hashes of the user's rewards, by name
    seen_earlier: list[str] = field(default_factory=list)  # splits that an earlier run trained on

    def may_overlap(self, split: str) -> bool:
        """Whether training may have seen that data. Its scores are then never called held-out."""
        return self.settings.get("overlap") == "keep" or split in self.seen_earlier

    @property
    def overlap_caveat(self) -> str | None:
        """The sentence that goes with such scores."""
        if self.settings.get("overlap") == "keep":
            return "Training may have seen the same data: the run did not remove overlap."
        if not self.seen_earlier:
            return None
        what = " and ".join(SPLIT_TITLES[split] for split in self.seen_earlier)
        return f"The first weights or the teacher may have been trained on the {what} data."

    def scored_on(self, split: str) -> tuple[object, ...]:
        """Two scores are comparable only if this is the same for both."""
        fingerprint = self.data.get(f"{split}_file")
        is_sampled = split == "valid" and fingerprint
        sample_size = self.settings.get("eval_windows") if is_sampled else None
        return fingerprint, sample_size, fingerprint and self.data.get("reward")

    def keep_comparable_scores(self, earlier: "Provenance") -> None:
        for split in SPLITS:
            if self.scored_on(split) == earlier.scored_on(split):
                self.before |= run_record.scores_in(earlier.before, split)
                self.after |= run_record.scores_in(earlier.after, split)

    def write(self, folder: Path) -> None:
        formats.write("provenance", folder / PROVENANCE, dataclasses.asdict(self))


def read(folder: Path) -> Provenance | None:
    """None if the folder has none, or if its file of that name is damaged or another tool's."""
    if not (folder / PROVENANCE).is_file():
        return None
    try:
        record = formats.read("provenance", folder / PROVENANCE)
        changes = [Change(**change) for change in record.pop("changes")]
        return Provenance(**record, changes=changes)
    except NewerFormatError:
        raise
    except (UserError, KeyError, TypeError):
        return None


def of_model(folder: Path) -> Provenance:
    """That of a checkpoint or a final model of any release."""
    if found := read(folder):
        return found
    if (folder / PROVENANCE).exists():
        console.warn(f"{folder / PROVENANCE} is damaged, so only the run's other records are used.")
    return _reconstructed(folder)


def _reconstructed(folder: Path) -> Provenance:
    """Earlier releases wrote none. Their run's files count where they are about these weights."""
    step, run = _mapping_in(folder / MODEL).get("step", 0), RunRecord.holding(folder)
    is_latest = folder.absolute() == run.final and _last_step(run) == step
    twins = (folder, run.checkpoint(step))
    twin = next((t for t in twins if (t / STATE).is_file() and _same_weights(folder, t)), None)
    if is_latest and not twin and (run.checkpoint(step) / STATE).is_file():
        twin = run.checkpoint(step)  # a large one is sharded, and its final model is not
    if not twin and not is_latest:
        return Provenance(step=step)
    state = _mapping_in(twin / STATE) if twin else {}
    identity, progress = state.get("identity", {}), state.get("progress", {})
    found = Provenance(
        settings=formats.settings_without_provenance(
            _mapping_in(twin / CONFIG if twin else run.config)
        ),
        data=identity.get("data", {}),
        first_weights=identity.get("first_weights"),
        from_adapter=identity.get("from_adapter", False),
        step=step,
        joins_records=True,
    )
    for line in run.lines():
        scores = run_record.scores_in(line, "valid") | run_record.scores_in(line, "test")
        if line["step"] == 0:
            found.before |= scores
        elif line["step"] == step:
            found.after |= scores
    # A resume on other validation data cleared this number. The first release has no such key.
    if "first_valid_loss" in progress and progress["first_valid_loss"] is None:
        found.before = run_record.scores_in(found.before, "test")
    return found


def _last_step(run: RunRecord) -> int:
    return max([*run.steps(), *(line["step"] for line in run.lines())], default=0)


def _same_weights(first: Path, second: Path) -> bool:
    if first == second:
        return True
    try:
        ours, theirs = checksums.read(first), checksums.read(second)
    except (UserError, OSError, KeyError):
        return False
    return ours.items() <= theirs.items()


def _mapping_in(path: Path) -> dict[str, Any]:
    if not path.is_file():
        return {}
    parse = json.loads if path.suffix == ".json" else yaml.safe_load
    try:
        record = parse(files.read_small_text(path, 64 << 20))
    except (yaml.YAMLError, ValueError):
        record = None
    if not isinstance(record, dict):
        console.warn(f"{path} is damaged, so what it says of the run is left out.")
        return {}
    return record
