"""What earlier runs have seen of the data that this one scores.

A run keeps that data from its own steps, but its first weights or its teacher may come from a run
that did not.
"""

from rwkvtrain.base import console
from rwkvtrain.base.provenance import SPLIT_TITLES
from rwkvtrain.config.sections import DataConfig
from rwkvtrain.data.subsets import Subset
from rwkvtrain.data.tokenization.tokenizers import Tokenizer
from rwkvtrain.data.training_data import TrainingData
from rwkvtrain.evaluation import seen
from rwkvtrain.models.io.stored import StoredModel
from rwkvtrain.training.checkpoint import Checkpoint


def splits_seen_by(
    models: list[StoredModel], config: DataConfig, data: TrainingData, tokenizer: Tokenizer
) -> list[str]:
    """For a new run. `models` are those that it starts from and learns from."""
    found = []
    for split, (flag, subsets) in _scored(config, data).items():
        for model in models:
            if seen.was_trained_on(subsets, config, flag, model, tokenizer):
                _warn(model.name, split)
                found.append(split)
                break
    return found


def splits_seen_before_resume(
    resume_from: Checkpoint,
    stored: StoredModel,
    config: DataConfig,
    data: TrainingData,
    tokenizer: Tokenizer,
) -> list[str]:
    """`stored` is the checkpoint's model. Its record stands, since earlier runs may be gone."""
    saved, found = resume_from.provenance, []
    for split, (flag, subsets) in _scored(config, data).items():
        is_same_data = saved.data.get(f"{split}_file") == data.fingerprints[f"{split}_file"]
        if is_same_data and split in saved.seen_earlier:
            found.append(split)
        # A run of an earlier release has no such record, and has kept its overlap.
        elif is_same_data and saved.settings.get("overlap") == config.overlap:
            continue
        elif seen.was_trained_on(subsets, config, flag, stored, tokenizer, only_earlier=True):
            _warn("The model of an earlier run", split)
            found.append(split)
    return found


def _scored(config: DataConfig, data: TrainingData) -> dict[str, tuple[str, dict[str, Subset]]]:
    """By split, the flag that names its files, and its subsets."""
    found = {}
    if data.valid_subsets:
        found["valid"] = "valid_file" if config.valid_file else "data_file", data.valid_subsets
    if data.test_subset:
        found["test"] = "test_file", {"": data.test_subset}
    return found


def _warn(name: str, split: str) -> None:
    console.warn(
        f"{name} was trained on this run's {SPLIT_TITLES[split]} data, so those scores are no "
        "held-out ones. Hold out what its own run held out, or name new data."
    )
