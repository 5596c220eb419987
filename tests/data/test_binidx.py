"""Token ids as a source: Megatron pairs and arrays."""

import struct

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkvtrain.base.errors import UserError
from rwkvtrain.data import binidx
from tests.data.helpers import corpus_of, documents_of, written

DOCUMENTS = ["one", "three", "xx"]


def megatron(folder, dtype="<u2", code=8):
    """Written from the format's description, not with our writer."""
    sizes = np.array([len(text) for text in DOCUMENTS])
    offsets = (np.cumsum(sizes) - sizes) * np.dtype(dtype).itemsize
    index = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 3, 4)
    index += struct.pack("<3i3q4q", *sizes, *offsets, *range(4))
    written(folder, "set.v1.idx", index)
    written(folder, "set.v1.bin", np.array(list("".join(DOCUMENTS).encode()), dtype).tobytes())
    return folder / "set.v1"


@pytest.mark.parametrize(
    ("dtype", "code"),
    [("u1", 1), ("i1", 2), ("i2", 3), ("i4", 4), ("i8", 5), ("u2", 8), ("u4", 9), ("u8", 8)],
)
def test_any_integer_type_by_any_name(tmp_path, dtype, code):
    prefix = megatron(tmp_path, dtype, code)
    for name in (prefix, f"{prefix}.bin", f"{prefix}.idx", tmp_path, f"{tmp_path}/*"):
        assert documents_of(name) == DOCUMENTS
    assert corpus_of(prefix).prefix == prefix  # not copied


def test_our_cache_is_that_same_format(tmp_path):
    ours = corpus_of(megatron(tmp_path), written(tmp_path, "z.txt", "hi"))
    index = ours.prefix.with_suffix(".idx").read_bytes()
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, 8, 4, 5)
    assert index == header + struct.pack("<4i4q5q", 3, 5, 2, 3, 0, 6, 16, 20, *range(5))
    assert np.fromfile(ours.prefix.with_suffix(".bin"), "<u2").tolist() == list(b"onethreexxhi\0")


def test_a_document_too_long_for_one_sequence_and_a_wide_vocabulary(tmp_path, monkeypatch):
    monkeypatch.setattr(binidx, "MAX_SEQUENCE", 4)
    with binidx.IndexedDatasetBuilder(tmp_path / "x", 70_000) as writer:
        writer.add(np.arange(69_990, 70_000))
        writer.end_document()
        writer.finish()
    pair = binidx.open_binidx(tmp_path / "x.bin", tmp_path / "x.idx")
    assert (pair.lengths.tolist(), pair.documents, pair.tokens[-1]) == ([4, 4, 2], 1, 69_999)


def test_a_foreign_pair_shows_a_sample_and_checks_its_ids(shared, capsys):
    folder = shared / "data/binidx"
    corpus = corpus_of(folder / "meg-gpt2-openwebtext_text_document", tokenizer=folder)
    assert (len(corpus.tokens), corpus.indexed.documents) == (1_361_845, 1000)
    assert " the " in capsys.readouterr().out.partition("it starts")[2]
    with pytest.raises(UserError, match=r"has id \d+, outside the vocabulary of 256"):
        corpus_of(folder)


def test_our_prefix_brings_its_tokenizer_and_refuses_another(tmp_path):
    made = corpus_of(written(tmp_path, "a.txt", "abc"), tokenizer="char")
    again = corpus_of(made.prefix)
    assert (again.tokens.tolist(), again.metadata) == ([0, 1, 2], made.metadata)
    with pytest.raises(UserError, match=r"made with another tokenizer \(fingerprint"):
        corpus_of(made.prefix, tokenizer="bytes")


@pytest.mark.parametrize("suffix", [".bin", ".idx"])
def test_a_truncated_or_missing_half_is_named(tmp_path, suffix):
    prefix, path = megatron(tmp_path), tmp_path / f"set.v1{suffix}"
    path.write_bytes(path.read_bytes()[:-2])
    with pytest.raises(UserError, match=rf"set\.v1\{suffix} has \d+ bytes where"):
        corpus_of(prefix)
    path.unlink()
    with pytest.raises(UserError, match=rf"has no \{suffix} beside it"):
        corpus_of(prefix)


@settings(max_examples=400)
@given(
    st.lists(
        st.tuples(st.integers(0, 101), st.sampled_from([0, 1, 2, 5, 127, 128, 255])), max_size=4
    ),
    st.sampled_from([102] * 6 + [0, 20, 34, 70, 105, 110]),
)
def test_a_fuzzed_index_is_refused_or_consistent(tmp_path, changes, size):
    megatron(tmp_path)
    index = bytearray((tmp_path / "set.v1.idx").read_bytes())
    for position, value in changes:
        index[position] = value
    path = written(tmp_path, "fuzzed.idx", bytes(index.ljust(size, b"\0")[:size]))
    try:
        pair = binidx.open_binidx(tmp_path / "set.v1.bin", path)
        binidx.check_index(pair, path)
    except UserError as error:
        assert str(tmp_path) in str(error)
        return
    ends = list(pair.document_ends())
    assert ends == sorted(ends)
    assert ends[0] >= 0
    assert ends[-1] == len(pair.tokens) == pair.lengths.sum()


def test_arrays(tmp_path):
    rows = np.array([list(b"abc"), list(b"def")])
    for array, expected in [
        (rows.ravel().astype(">u2"), ["abcdef"]),
        (rows, ["abc", "def"]),
        (np.asfortranarray(rows), ["abc", "def"]),
    ]:
        np.save(tmp_path / "a.npy", array)
        assert documents_of(tmp_path / "a.npy") == expected
    for array, message in [
        (np.array([1, -100]), "token 1 has id -100"),
        (np.array([1.5]), "holds float64"),
        (np.array([{}]), "does not open as a NumPy array"),
    ]:
        np.save(tmp_path / "a.npy", array)
        with pytest.raises(UserError, match=message):
            corpus_of(tmp_path / "a.npy")
