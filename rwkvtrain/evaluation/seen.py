"""What the scored data is to the model: held out by its run, trained on, or neither."""

import dataclasses
import glob
import itertools
import os
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.base.provenance import SPLITS, Provenance
from rwkvtrain.base.run_record import CONFIG, MODEL
from rwkvtrain.config.objectives import NEXT_TOKEN, OBJECTIVES
from rwkvtrain.config.sections import DataConfig
from rwkvtrain.data import building, training_data
from rwkvtrain.data.overlap.dropping import HeldOutContent, records_once
from rwkvtrain.data.readers import sources
from rwkvtrain.data.recorded import RecordedData
from rwkvtrain.data.subsets import Subset
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.models.io import weights
from rwkvtrain.models.io.stored import StoredModel

# A run's files may have to be tokenised again for the search, which must not dwarf the scoring.
_MOST_BYTES_SEARCHED = 256 << 20
_DATA_LISTS = ("data_file", "data_weights", "valid_file", "test_file")
_DATA_OPTIONS = ("valid_fraction", "encoding", "doc_separator", "text_key", "hold_out", "overlap")


def relation(
    scored: dict[str, Subset],
    config: DataConfig,
    flag: str,
    stored: StoredModel,
    tokenizer: Tokenizer,
) -> dict[str, object]:
    """`run_split` and `trained_on`, for the protocol. It says so if the data was trained on."""
    run = stored.provenance or Provenance()
    split = _split_of(scored, run)
    trained_on = was_trained_on(scored, config, flag, stored, tokenizer)
    fraction = run.settings.get("valid_fraction")
    is_cut = flag == "data_file" and config.valid_fraction
    if trained_on and not split and is_cut and fraction not in (None, config.valid_fraction):
        raise UserError(
            f"{stored.name} held out {fraction} of these files, so --valid_fraction "
            f"{config.valid_fraction} may score what it was trained on. For its own figures, pass "
            "--load_model alone."
        )
    if trained_on:
        console.warn(f"{stored.name} was trained on this data, so this is no held-out score.")
    elif not split and _names_held_out_files(config, flag, run):
        console.say(f"This is not quite the data that {stored.name} was scored on in its run")
    if split == "valid" and run.settings.get("eval_windows"):
        console.say("All validation data is scored. The run took at most --eval_windows examples.")
    return {"run_split": split, "trained_on": trained_on}


def was_trained_on(
    scored: dict[str, Subset],
    config: DataConfig,
    flag: str,
    stored: StoredModel,
    tokenizer: Tokenizer,
    only_earlier: bool = False,
) -> bool:
    """In a run that it comes from, or in its own unless `only_earlier`."""
    stages = itertools.islice(_stages_of(stored), 1 if only_earlier else 0, None)
    return any(_trained_in(x, scored, config, flag, tokenizer) for x in stages)


def share_files(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    """Whether an entry of one list is, holds or matches an entry of the other."""
    first, second = _resolved(ours), _resolved(theirs)
    return any(_covers(a, b) or _covers(b, a) for a in first for b in second)


def are_same_entries(ours: Sequence[str], theirs: Sequence[str]) -> bool:
    return _resolved(ours) == _resolved(theirs)


def _resolved(entries: Sequence[str]) -> list[Path]:
    return [Path(os.path.realpath(Path(entry).expanduser())) for entry in entries]


def _covers(entry: Path, other: Path) -> bool:
    return other.is_relative_to(entry) or fnmatchcase(str(other), str(entry))


def _stages_of(stored: StoredModel | None) -> Iterator[StoredModel]:
    """The model, those under an adapter, and the runs' models that tuned or taught them."""
    while stored:
        yield stored
        run = stored.provenance or Provenance()
        teacher = _of_a_run(run.settings.get("teacher_model"), run.data.get("teacher_model"))
        yield from _stages_of(teacher)
        first = run.settings.get("load_model"), run.first_weights, run.settings.get("base_model")
        stored = stored.base or _of_a_run(*first)


def _of_a_run(name: str | None, hash_: str | None, base: str | None = None) -> StoredModel | None:
    """That model, if it is one of ours and still at hand."""
    if not (name and any((Path(name) / own).is_file() for own in (MODEL, CONFIG))):
        return None
    try:
        return weights.read_version(name, hash_, base)
    except UserError:
        return None


def _split_of(scored: dict[str, Subset], run: Provenance) -> str | None:
    fingerprint = training_data.fingerprint(scored)
    return next((x for x in reversed(SPLITS) if run.data.get(f"{x}_file") == fingerprint), None)


def _names_held_out_files(config: DataConfig, flag: str, run: Provenance) -> bool:
    named = getattr(config, flag)
    return any(are_same_entries(named, run.settings.get(f"{x}_file", ())) for x in SPLITS)


def _trained_in(
    stage: StoredModel,
    scored: dict[str, Subset],
    config: DataConfig,
    flag: str,
    tokenizer: Tokenizer,
) -> bool:
    run = stage.provenance
    if not run or "data_file" not in run.data:
        return False
    split = _split_of(scored, run)
    if split in run.seen_earlier:  # by a run that may be gone since
        return True
    is_its_split = split is not None
    if is_its_split and run.settings.get("overlap") == "drop":
        return False
    is_cut = flag == "data_file" and config.valid_fraction
    is_suspect = not (is_cut and is_its_split) and _is_its_training_data(
        scored, getattr(config, flag), run
    )
    # Another objective or mixture gives other fingerprints, and may hold the same records out.
    may_be_its_cut = is_cut and run.settings.get("valid_fraction") == config.valid_fraction
    if is_suspect and not may_be_its_cut:
        return True
    trained = _trained_subsets(config, run, stage.has_earlier_tokens, tokenizer)
    if trained is None and is_suspect:
        return True
    if trained is None:
        console.say(
            f"Not searched for excerpts of what {stage.name} was trained on: that is large, "
            "changed or not at hand"
        )
        return False
    content = HeldOutContent(list(scored.values()), tokenizer, records_once(tokenizer))
    return any(content.removed_from(subset).size < subset.size for subset in trained)


def _is_its_training_data(
    scored: dict[str, Subset], entries: Sequence[str], run: Provenance
) -> bool:
    """The same files or a copy, which the run's records tell without its data."""
    prefixes = tuple(f"{subset.corpus.metadata.fingerprint}[" for subset in scored.values())
    is_a_copy = run.data["data_file"].startswith(prefixes)
    return is_a_copy or share_files(entries, run.settings.get("data_file", ()))


def _trained_subsets(
    config: DataConfig, run: Provenance, has_earlier_tokens: bool, tokenizer: Tokenizer
) -> list[Subset] | None:
    """None unless small local files still give what the run trained on."""
    recorded: dict[str, Any] = {name: run.settings.get(name) for name in _DATA_OPTIONS}
    recorded |= {name: tuple(run.settings.get(name, ())) for name in _DATA_LISTS}
    own = dataclasses.replace(config, **recorded, example_kind=_kind_of(run), names_objective=True)
    plays_episodes = "environment" in run.settings
    own = dataclasses.replace(
        own, keeps_prompts="reward" in run.data, plays_episodes=plays_episodes
    )
    entries = (*own.data_file, *own.valid_file, *own.test_file)
    if not own.data_file or not all(map(_is_local, entries)):
        return None
    try:
        found = sources.find_sources(own.data_file, own, "train")
        if building.total_bytes(found) > _MOST_BYTES_SEARCHED:
            return None
        with console.quieted(True):  # what it would say is of that run, not of this command
            trained = training_data.trained_subsets(
                own, tokenizer, RecordedData(run.data, has_earlier_tokens)
            )
    except (UserError, OSError):
        return None
    if training_data.fingerprint(trained) != run.data["data_file"]:
        return None
    shares = own.data_weights or (1.0,)
    return [subset for subset, share in zip(trained.values(), shares, strict=True) if share]


def _kind_of(run: Provenance) -> str:
    return OBJECTIVES[run.settings.get("objective", NEXT_TOKEN)].examples.name


def _is_local(entry: str) -> bool:
    """A file, a folder, a glob or a prefix of token files. The search downloads nothing."""
    is_there = Path(entry).exists() or Path(f"{entry}.bin").exists()
    return is_there or any(glob.iglob(entry, recursive=True))  # noqa: PTH207
