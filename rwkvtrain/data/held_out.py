"""What --valid_fraction holds out, for `finetune` and `evaluate` alike.

Each source gives the ends of its files. Of those, whatever any source trains on is not scored: a
file may belong to several sources of a mixture, which cut it in different places.
"""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence

from rwkvtrain.base import console
from rwkvtrain.base.errors import UserError
from rwkvtrain.data import subsets
from rwkvtrain.data.corpus import Corpus
from rwkvtrain.data.readers.sources import DataFile
from rwkvtrain.data.subsets import Subset

RealFile = tuple[int, int]  # see `DataFile.real_file`


def split(
    corpora: Mapping[str, Corpus],
    files: Mapping[str, Sequence[DataFile]],
    fraction: float,
    drawn: Collection[str],
) -> tuple[dict[str, Subset], dict[str, Subset]]:
    """(training, validation), by source. `drawn` are the sources whose weight is not 0."""
    halves = {name: subsets.hold_out(corpus, fraction) for name, corpus in corpora.items()}
    trained = {name: first for name, (first, _) in halves.items()}
    held = {name: second for name, (_, second) in halves.items()}
    if len(corpora) == 1:
        return trained, held

    # Training takes the start of a file, so one length says how much of it was seen.
    seen: dict[RealFile, int] = defaultdict(int)
    for name in drawn:
        for file, region in _regions(corpora[name], files[name]):
            seen[file] = max(seen[file], trained[name].size_within(region))
    valid = {}
    for name, subset in held.items():
        leaks = [region[: seen[file]] for file, region in _regions(corpora[name], files[name])]
        clean = subset.without(leaks)
        if clean.size < subset.size:
            console.warn(
                f"{name} shares files with another source, which trains on "
                f"{1 - clean.size / subset.size:.0%} of what it holds out. That is not scored."
            )
        if clean.size >= subsets.min_size(clean.corpus):
            valid[name] = clean
    if not valid:
        raise UserError(
            "All that --valid_fraction holds out of one source is trained on in another. Name each "
            "file in only one entry of --data_file, or pass --valid_file."
        )
    return trained, valid


def _regions(corpus: Corpus, files: Sequence[DataFile]) -> Iterator[tuple[RealFile, range]]:
    """Where each file lies in the corpus."""
    ends = corpus.metadata.source_ends if len(files) > 1 else [Subset.whole(corpus).size]
    for source, (start, stop) in zip(files, itertools.pairwise([0, *ends]), strict=True):
        yield source.real_file, range(start, stop)
