"""All the data of a run: what it trains on, from one source or a mixture, and what it scores."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from rwkvtrain.base import console, files
from rwkvtrain.base.errors import UserError
from rwkvtrain.config.sections import DataConfig
from rwkvtrain.data import cache, held_out, loading
from rwkvtrain.data.corpus import Corpus
from rwkvtrain.data.examples import (
    Conversations,
    Example,
    Examples,
    Pairs,
    pair_sets_in,
    scoring_examples,
    training_examples,
)
from rwkvtrain.data.loading import SPLITS
from rwkvtrain.data.mixture import JoinedExamples, Mixture
from rwkvtrain.data.readers import sources, versions
from rwkvtrain.data.subsets import Subset
from rwkvtrain.data.tokenization.tokenizers import Tokenizer

Entries = tuple[str, ...]


@dataclass(frozen=True)
class TrainingData:
    examples: Examples
    valid: Examples | None
    test: Examples | None
    valid_subset: Subset | None  # a mixture has none
    test_subset: Subset | None
    fingerprints: dict[str, str]  # by flag
    # Only with --data_weights:
    source_names: list[str]  # of the mixture in `examples`
    valid_by_source: dict[str, Examples]

    @property
    def first_chat(self) -> Example | None:
        each = self.examples.sources if isinstance(self.examples, Mixture) else [self.examples]
        return next((found.example(0) for found in each if isinstance(found, Conversations)), None)

    @property
    def pair_sets(self) -> list[Pairs]:
        return [
            own for split in (self.valid, self.test, self.examples) for own in pair_sets_in(split)
        ]


def corpora_in(config: DataConfig, flag: str) -> dict[str, Entries]:
    """Group a flag's entries into named corpora: one in all, or one each in a mixture."""
    entries = getattr(config, flag)
    if not config.data_weights or flag == "test_file":
        return {"": entries} if entries else {}
    if len(config.data_weights) != len(config.data_file):
        raise UserError(
            f"--data_weights has {console.count(len(config.data_weights), 'weight')}, and "
            f"--data_file {console.count(len(config.data_file), 'entry', 'entries')}. Give "
            "one for each. A folder or a glob in quotes is one entry."
        )
    if not any(config.data_weights):
        raise UserError("--data_weights are all 0, which leaves nothing to train on. Raise one.")
    names = [Path(os.path.normpath(Path(entry).absolute())).name for entry in entries]
    if len(set(names)) < len(names):
        names = [f"{number}-{name}" for number, name in enumerate(names, 1)]
    return {name: (entry,) for name, entry in zip(names, entries, strict=True)}


def load(
    config: DataConfig, tokenizer: Tokenizer, embedding_size: int | None = None
) -> TrainingData:
    chosen = _subsets(config, tokenizer)
    found: dict[str, dict[str, Examples]] = {flag: {} for flag in SPLITS}
    for flag, named in chosen.items():
        for name, subset in named.items():
            label = name or " ".join(getattr(config, flag)[:3]) or "--valid_fraction"
            loading.check_ids(subset.corpus, tokenizer, embedding_size, label)
            if flag == "data_file":
                made = training_examples(subset, config.ctx_len, label)
            else:
                made = scoring_examples(subset, config.ctx_len, config.ctx_len, label)
            found[flag][name] = made
            what = ", ".join(filter(None, (SPLITS[flag], name)))
            origin = "from the cache" if subset.corpus.cached else "tokenised now"
            console.say(f"Data ({what}): {loading.describe(subset, made)}; {origin}")
    plain = TrainingData(
        examples=next(iter(found["data_file"].values())),
        valid=found["valid_file"].get(""),
        test=found["test_file"].get(""),
        valid_subset=chosen["valid_file"].get(""),
        test_subset=chosen["test_file"].get(""),
        fingerprints={flag: fingerprint(named) for flag, named in chosen.items() if named},
        source_names=[],
        valid_by_source={},
    )
    if not config.data_weights:
        return plain
    if not all(config.data_weights) and not config.valid_fraction:
        console.warn("A source of weight 0 is not used, unless --valid_fraction holds some out.")
    weights = dict(zip(found["data_file"], config.data_weights, strict=True))
    drawn = [name for name, weight in weights.items() if weight]
    return dataclasses.replace(
        plain,
        examples=Mixture([found["data_file"][name] for name in drawn], [weights[n] for n in drawn]),
        valid=JoinedExamples(list(found["valid_file"].values())) or None,
        source_names=drawn,
        valid_by_source=found["valid_file"],
    )


def _subsets(config: DataConfig, tokenizer: Tokenizer) -> dict[str, dict[str, Subset]]:
    """By flag, and by source."""
    listed = {
        flag: {
            name: versions.find_sources(entries, config, split)
            for name, entries in corpora_in(config, flag).items()
        }
        for flag, split in SPLITS.items()
    }
    chosen = {
        flag: {
            name: Subset.whole(cache.load_corpus(found, tokenizer, config))
            for name, found in named.items()
        }
        for flag, named in listed.items()
    }
    _warn_of_leaks(listed)
    if config.valid_fraction:
        corpora = {name: whole.corpus for name, whole in chosen["data_file"].items()}
        chosen["data_file"], chosen["valid_file"] = _split(config, corpora, listed["data_file"])
    return chosen


def held_out_subsets(config: DataConfig, tokenizer: Tokenizer) -> dict[str, Subset]:
    """By source, what a run with --valid_fraction and these flags validates on."""
    config = dataclasses.replace(config, valid_file=(), test_file=())
    return _subsets(config, tokenizer)["valid_file"]


def _split(
    config: DataConfig, corpora: dict[str, Corpus], listed: dict[str, list[sources.DataFile]]
) -> tuple[dict[str, Subset], dict[str, Subset]]:
    weights = config.data_weights or [1.0]
    drawn = [name for name, weight in zip(corpora, weights, strict=True) if weight]
    return held_out.split(corpora, listed, config.valid_fraction or 0, drawn)


def fingerprint(named: dict[str, Subset]) -> str:
    each = [subset.fingerprint for subset in named.values()]
    return each[0] if len(each) == 1 else files.digest(each)


def _warn_of_leaks(listed: dict[str, dict[str, list[sources.DataFile]]]) -> None:
    paths = {
        flag: {source.real_file: source.path for found in named.values() for source in found}
        for flag, named in listed.items()
    }
    trained_on = paths.pop("data_file")
    for flag, scored in paths.items():
        if both := [path for file, path in scored.items() if file in trained_on]:
            console.warn(
                f"{min(both)} is in both --data_file and --{flag}, so its score will look too "
                "good. Keep it out of --data_file."
            )
