"""A corpus as numbered rows of (inputs, targets): windows of text, or chat examples."""

import bisect
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rwkvtrain import console
from rwkvtrain.data import binidx
from rwkvtrain.data.corpus import Corpus
from rwkvtrain.errors import UserError

IGNORE = -100  # a target that is not scored

Row = tuple[np.ndarray, np.ndarray]


class Rows(Protocol):
    @property
    def tokens_per_row(self) -> float: ...

    def __len__(self) -> int: ...

    def row(self, index: int, pass_number: int = 0) -> Row: ...


@dataclass(frozen=True)
class Part:
    """A stretch of a corpus, in tokens; for chat data, in examples."""

    corpus: Corpus
    start: int
    stop: int

    @classmethod
    def whole(cls, corpus: Corpus) -> "Part":
        return cls(corpus, 0, corpus.pair.documents if corpus.facts.chat else len(corpus.tokens))

    @property
    def tokens(self) -> np.ndarray:
        if self.corpus.facts.chat:
            pair = self.corpus.pair
            return pair.tokens[pair.start(self.start) : pair.start(self.stop)]
        return self.corpus.tokens[self.start : self.stop]


def hold_out(corpus: Corpus, fraction: float) -> tuple[Part, Part]:
    """(training, validation), cut at a document's end if one is near."""
    size = Part.whole(corpus).stop
    held = max(1 if corpus.facts.chat else 2, round(size * fraction))
    cut = size - held
    if not corpus.facts.chat:
        pair = corpus.pair
        after = _first_at_least(pair.offsets, cut * pair.tokens.itemsize)
        nearest = min(
            pair.start(max(0, after - 1)), pair.start(after), key=lambda at: abs(at - cut)
        )
        if abs(nearest - cut) <= min(held, cut) // 4:
            cut = nearest
    if cut < 1:
        raise UserError(f"--valid_fraction {fraction} leaves nothing to train on. Lower it.")
    return Part(corpus, 0, cut), Part(corpus, cut, size)


def _first_at_least(values: np.ndarray, wanted: int) -> int:
    # numpy.searchsorted would first copy the whole index, which is not aligned in its file.
    return bisect.bisect_left(values, wanted)


def training_rows(part: Part, ctx_len: int, name: str) -> Rows:
    if part.corpus.facts.chat:
        return Examples(part, ctx_len, name)
    if len(part.tokens) <= ctx_len:
        raise UserError(
            f"{name} has {console.count(len(part.tokens), 'token')} to train on, and one window "
            f"needs {ctx_len + 1:,}. Use more text or a smaller --ctx_len."
        )
    return Windows(part.tokens, ctx_len)


def scoring_rows(part: Part, ctx_len: int, stride: int, name: str) -> Rows:
    if part.corpus.facts.chat:
        return Examples(part, ctx_len, name)
    if len(part.tokens) < 2:
        raise UserError(f"{name} has a single token, so nothing can be scored. Use more text.")
    if stride > ctx_len:
        raise UserError(f"--stride {stride} would skip tokens. Use at most --ctx_len, {ctx_len}.")
    return ScoringWindows(part.tokens, ctx_len, stride)


class Windows:
    """Side-by-side windows. Each pass shifts their borders, and the last wraps to the start."""

    def __init__(self, tokens: np.ndarray, ctx_len: int) -> None:
        self._tokens = tokens
        self.tokens_per_row = ctx_len
        # Near the golden ratio and coprime: the borders take every position before any repeats.
        self._shift = round(0.618 * ctx_len)
        while math.gcd(self._shift, ctx_len) != 1:
            self._shift += 1

    def __len__(self) -> int:
        return (len(self._tokens) - 1) // self.tokens_per_row

    def row(self, index: int, pass_number: int = 0) -> Row:
        size = self.tokens_per_row
        start = index * size + pass_number * self._shift % size
        window = self._tokens[start : start + size + 1]
        window = np.concatenate([window, self._tokens[: size + 1 - len(window)]])
        return window[:-1], window[1:]


@dataclass(frozen=True)
class ScoringWindows:
    """Every token but the first is a target exactly once, the tail too."""

    tokens: np.ndarray
    tokens_per_row: int
    stride: int

    def __len__(self) -> int:
        return 1 + max(0, math.ceil((len(self.tokens) - 1 - self.tokens_per_row) / self.stride))

    def row(self, index: int, pass_number: int = 0) -> Row:
        start = index * self.stride
        window = self.tokens[start : start + self.tokens_per_row + 1].astype(np.int64)
        targets = window[1:].copy()
        if index:
            targets[: self.tokens_per_row - self.stride] = IGNORE
        return window[:-1], targets


class Examples:
    """One conversation per row, cut at ctx_len, with only its answers as targets."""

    def __init__(self, part: Part, ctx_len: int, name: str) -> None:
        self._part, self._ctx_len = part, ctx_len
        corpus = part.corpus
        assert corpus.answers is not None
        dropped = []
        self.cut = inputs = 0
        for first in range(part.start, part.stop, binidx.CHUNK):
            chunk = slice(first, min(first + binidx.CHUNK, part.stop))
            kept = corpus.answers[chunk] <= ctx_len
            lengths = corpus.pair.lengths[chunk][kept].astype(np.int64) - 1
            dropped.append(np.flatnonzero(~kept) + first - part.start)
            self.cut += int((lengths > ctx_len).sum())
            inputs += int(np.minimum(lengths, ctx_len).sum())
        positions = np.concatenate(dropped)
        self._dropped = len(positions)
        self.left_out = self._dropped + (corpus.facts.unanswered if part.start == 0 else 0)
        self._kept_before_drop = positions - np.arange(self._dropped)
        if not len(self):
            raise UserError(
                f"In {name}, no answer starts within {ctx_len:,} tokens. Use a larger --ctx_len."
            )
        self.tokens_per_row = inputs / len(self)

    def __len__(self) -> int:
        return self._part.stop - self._part.start - self._dropped

    def row(self, index: int, pass_number: int = 0) -> Row:
        corpus = self._part.corpus
        assert corpus.mask is not None
        index += self._part.start + int(np.searchsorted(self._kept_before_drop, index, "right"))
        start = corpus.pair.start(index)
        stop = min(corpus.pair.start(index + 1), start + self._ctx_len + 1)
        tokens = corpus.tokens[start:stop].astype(np.int64)
        return tokens[:-1], np.where(corpus.mask[start + 1 : stop], tokens[1:], IGNORE)

    def summary(self) -> str:
        return (
            f"{console.count(len(self), 'example')}; {self.cut:,} cut at {self._ctx_len:,} tokens; "
            f"{self.left_out:,} dropped for having no answer within that"
        )


def collate(rows: Sequence[Row]) -> Row:
    """Pad rows to the longest. Without rows, make one that scores nothing."""
    shape = max(1, len(rows)), max((len(inputs) for inputs, _ in rows), default=1)
    inputs, targets = np.zeros(shape, np.int64), np.full(shape, IGNORE, np.int64)
    for index, (row_inputs, row_targets) in enumerate(rows):
        inputs[index, : len(row_inputs)] = row_inputs
        targets[index, : len(row_targets)] = row_targets
    return inputs, targets
