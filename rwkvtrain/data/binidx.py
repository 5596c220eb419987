"""Megatron's .bin/.idx format.

The .bin holds token ids back to back. The .idx, little-endian, holds: the magic, a version (u64),
a type code (u8), the numbers of sequences and of document indices (u64 each), then each sequence's
length (i32), each sequence's byte offset (i64), and the sequence at which each document starts,
with one more for the end (i64).
"""

import shutil
import struct
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from rwkvtrain.base.errors import UserError

MAGIC = b"MMIDIDX\x00\x00"
MAX_SEQUENCE = 2**31 - 1
CHUNK = 1 << 20
_HEADER = struct.Struct("<9sQBQQ")
# Megatron's codes first. Its forks disagree from 6 on, where Megatron itself has float types.
_TYPES = {
    1: ("u1",), 2: ("i1",), 3: ("<i2",), 4: ("<i4",), 5: ("<i8",),
    6: ("<u2", "<u8"), 7: ("<u4",), 8: ("<u2", "<u8"), 9: ("<u4",), 10: ("<u8",),
}  # fmt: skip


@dataclass(frozen=True)
class IndexedDataset:
    """A memory-mapped pair."""

    data_file: Path
    tokens: np.ndarray
    lengths: np.ndarray
    offsets: np.ndarray
    doc_idx: np.ndarray

    @property
    def documents(self) -> int:
        return len(self.doc_idx) - 1 if len(self.doc_idx) > 1 else len(self.lengths)

    def start(self, sequence: int) -> int:
        """The position in `tokens` at which a sequence starts; the end for the one after all."""
        if sequence >= len(self.offsets):
            return len(self.tokens)
        return int(self.offsets[sequence]) // self.tokens.itemsize

    def document_starts(self) -> np.ndarray:
        """Positions in `tokens`."""
        doc_idx = self.doc_idx[:-1]
        offsets = (
            self.offsets[doc_idx[doc_idx < len(self.offsets)]] if len(doc_idx) else self.offsets
        )
        return offsets // self.tokens.itemsize

    def document_ends(self) -> Iterator[int]:
        for document in range(1, self.documents):
            yield self.start(int(self.doc_idx[document]) if len(self.doc_idx) > 1 else document)
        yield len(self.tokens)


def open_binidx(data_file: Path, index_file: Path) -> IndexedDataset:
    """Map a pair, after the checks that take constant time. `check_index` does the rest."""
    with index_file.open("rb") as file:
        head = file.read(_HEADER.size)
    if len(head) < _HEADER.size or not head.startswith(MAGIC):
        raise _broken(index_file, "does not start like a Megatron index of the mmap kind")
    _, version, code, sequences, doc_idx = _HEADER.unpack(head)
    if version != 1 or code not in _TYPES:
        raise _broken(index_file, f"has the unknown version {version} or type code {code}")
    needed, size = _HEADER.size + 12 * sequences + 8 * doc_idx, index_file.stat().st_size
    if size not in (needed, needed + sequences):  # multimodal files add a byte per sequence
        raise _broken(index_file, f"has {size:,} bytes where its header needs {needed:,}")
    if sequences == 0:
        raise _broken(index_file, "lists no documents")
    index = np.memmap(index_file, np.uint8, "r")[_HEADER.size : needed]
    lengths = index[: 4 * sequences].view("<i4")
    offsets = index[4 * sequences : 12 * sequences].view("<i8")
    dtype = _token_type(code, lengths, offsets)
    needed, size = int(offsets[-1]) + int(lengths[-1]) * dtype.itemsize, data_file.stat().st_size
    if size != needed or size % dtype.itemsize or not size:
        raise _broken(data_file, f"has {size:,} bytes where its index needs {needed:,}")
    tokens = np.memmap(data_file, dtype, "r")
    return IndexedDataset(data_file, tokens, lengths, offsets, index[12 * sequences :].view("<i8"))


def check_index(indexed: IndexedDataset, index_file: Path) -> None:
    position = 0
    for first in range(0, len(indexed.lengths), CHUNK):
        sizes = indexed.lengths[first : first + CHUNK].astype(np.int64) * indexed.tokens.itemsize
        ends = position + np.cumsum(sizes)
        wrong = (sizes < 0) | (indexed.offsets[first : first + CHUNK] != ends - sizes)
        if wrong.any():
            raise _broken(index_file, f"is inconsistent at sequence {first + wrong.argmax():,}")
        position = int(ends[-1])
    for first in range(0, len(indexed.doc_idx), CHUNK):
        doc_idx = indexed.doc_idx[first : first + CHUNK + 1]
        if (
            (doc_idx[1:] < doc_idx[:-1]).any()
            or doc_idx[0] < 0
            or doc_idx[-1] > len(indexed.lengths)
        ):
            raise _broken(index_file, "has document indices that are out of order or out of range")


def _token_type(code: int, lengths: np.ndarray, offsets: np.ndarray) -> np.dtype:
    # The first offsets tell the width where the code does not.
    types = [np.dtype(name) for name in _TYPES[code]]
    count = min(len(lengths) - 1, 1000)
    tokens = int(lengths[:count].sum(dtype=np.int64))
    return next((t for t in types if tokens * t.itemsize == offsets[count]), types[0])


def _broken(path: Path, problem: str) -> UserError:
    return UserError(
        f"{path} {problem}. The .bin/.idx pair is damaged, cut short or mismatched: copy both "
        "files again, or rebuild them."
    )


class IndexedDatasetBuilder(ExitStack):
    """Writes a pair in constant memory: the index's columns wait in temporary files."""

    def __init__(self, prefix: Path, vocab_size: int) -> None:
        super().__init__()
        self._code = 8 if vocab_size <= 1 << 16 else 4
        self.dtype = np.dtype(_TYPES[self._code][0])
        self._index_file = Path(f"{prefix}.idx")
        self._data = self.enter_context(Path(f"{prefix}.bin").open("wb"))  # noqa: SIM115
        self._columns = [
            self.enter_context(tempfile.TemporaryFile(dir=prefix.parent))  # noqa: SIM115
            for _ in range(3)
        ]
        self._columns[2].write(struct.pack("<q", 0))
        self.tokens = self.documents = self._sequences = self._indexed = 0
        self.largest_id = 0

    def add(self, tokens: np.ndarray) -> None:
        self._data.write(tokens.astype(self.dtype).data)
        self.largest_id = max(self.largest_id, int(tokens.max(initial=0)))
        self.tokens += len(tokens)

    def end_document(self) -> None:
        if self._indexed == self.tokens:
            return
        lengths, offsets, doc_idx = self._columns
        while length := min(self.tokens - self._indexed, MAX_SEQUENCE):
            lengths.write(struct.pack("<i", length))
            offsets.write(struct.pack("<q", self._indexed * self.dtype.itemsize))
            self._indexed += length
            self._sequences += 1
        doc_idx.write(struct.pack("<q", self._sequences))
        self.documents += 1

    def finish(self) -> None:
        self._data.flush()
        with self._index_file.open("wb") as index:
            index.write(_HEADER.pack(MAGIC, 1, self._code, self._sequences, self.documents + 1))
            for column in self._columns:
                column.seek(0)
                shutil.copyfileobj(column, index)
