import functools
import json

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from rwkvtrain.base.errors import UserError
from rwkvtrain.data.corpus import TextCounter
from rwkvtrain.data.readers.english import english_text
from rwkvtrain.data.readers.shapes import TextPart
from rwkvtrain.data.tokenization import chunking, train_bpe, vocabulary, words
from rwkvtrain.data.tokenization.huggingface import HuggingFaceTokenizer
from rwkvtrain.data.tokenization.tokenizers import learn_characters
from tests.data.helpers import corpus_of, written

FRAGMENTS = [
    "the",
    " ",
    "  ",
    "\n",
    "\n\n",
    "'s",
    "'",
    "1234",
    "=" * 9,
    ".",
    "。",
    "三国",
    "é",
    "e\u0301",
]
FRAGMENTS += ["😀", "\t", "<|endoftext|>", "object", "\r", "_"]


@functools.cache
def trained(kind):
    """Small tokenizers of the designs that models use."""
    if kind == "ours":
        return train_bpe.learn_bpe([english_text()[:50_000]], 600)
    if kind == "world":
        return vocabulary.load("world")
    if kind == "llama":  # no word splitting, and a space put before every text
        library = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>"))
        steps = [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
        library.normalizer = tokenizers.normalizers.Sequence(steps)
        trainer = tokenizers.trainers.BpeTrainer(vocab_size=400, special_tokens=["<unk>"])
        library.train_from_iterator(english_text()[:50_000].split(), trainer)
    else:
        library = {
            "gpt2": lambda: tokenizers.ByteLevelBPETokenizer(add_prefix_space=True),
            "neox": lambda: tokenizers.ByteLevelBPETokenizer(unicode_normalizer="nfc"),
            "unigram": tokenizers.SentencePieceUnigramTokenizer,
            "wordpiece": tokenizers.BertWordPieceTokenizer,
        }[kind]()
        options = {"unk_token": "<|endoftext|>"} if kind == "unigram" else {}
        specials = ["<|endoftext|>", "[UNK]"]
        text = [english_text()[:50_000]]
        library.train_from_iterator(text, 500, special_tokens=specials, **options)
    return HuggingFaceTokenizer(library.to_str(), {})


@functools.cache
def neox(shared):
    path = str(shared / "data/20B_tokenizer.json")
    return vocabulary.load(path), tokenizers.Tokenizer.from_file(path)


def in_pieces(tokenizer, text, block):
    chunker = chunking.Chunker(tokenizer)
    parts = [TextPart(text[at : at + block], False) for at in range(0, len(text), block)]
    pieces = [piece for part in (*parts, TextPart("", True)) for piece in chunker.feed(part)]
    ids = [tokenizer.encode(p.lead_in + p.text)[p.lead_tokens :] for p in pieces]
    return np.concatenate(ids).tolist(), pieces, chunker


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["ours", "world", "gpt2", "neox", "llama", "unigram", "wordpiece"])
@given(st.randoms(use_true_random=True), st.integers(0, 2**32), st.integers(1, 900))
def test_cutting_changes_no_token(monkeypatch, kind, generator, seed, block):
    monkeypatch.setattr(chunking, "CHUNK", 20)
    monkeypatch.setattr(chunking, "HUGGING_FACE_CHUNK", 20)
    monkeypatch.setattr(chunking, "MAX_CHUNK", 500)
    generator.seed(seed)
    text = "".join(generator.choices(FRAGMENTS, k=500))
    ids, pieces, chunker = in_pieces(trained(kind), text, block)
    assert len(pieces) > 5
    assert not chunker.forced_cuts
    assert ids == trained(kind).encode(text).tolist()


@given(
    st.lists(st.lists(st.sampled_from([*FRAGMENTS, *"\xa0\u2003\u3000\x85\u0301й "])), min_size=1)
)
def test_encoding_by_words_changes_no_token(shared, monkeypatch, fragments):
    monkeypatch.setattr(words, "SMALLEST_BATCH", 1)
    monkeypatch.setattr(words, "MAX_DISTINCT", 1)
    texts, (ours, library) = ["".join(text) for text in fragments], neox(shared)
    assert ours._restarts_at_spaces
    expected = [library.encode(text).ids for text in texts]
    assert [ids.tolist() for ids in ours.encode_batch(texts)] == expected


@pytest.mark.slow
@pytest.mark.parametrize("tokenizer", ["20B_tokenizer.json", "world"])
@pytest.mark.parametrize(
    "name", ["wikitext-2/wiki.test.raw", "novels/zh_sanguo_yanyi.txt", "enwik/enwik8-head"]
)
@pytest.mark.parametrize("one_line", [False, True])
def test_real_files_equal_their_whole_encoding(shared, tmp_path, tokenizer, name, one_line):
    text = (shared / "data" / name).read_text(encoding="utf-8-sig", errors="ignore")[:330_000]
    text = text.replace("\n", "") if one_line else text
    if tokenizer == "world":
        from pyrwkv_tokenizer import RWKVTokenizer

        expected = RWKVTokenizer().encode(text)
    else:
        tokenizer = str(shared / "data" / tokenizer)
        expected = tokenizers.Tokenizer.from_file(tokenizer).encode(text).ids
    assert corpus_of(written(tmp_path, "x", text), tokenizer=tokenizer).tokens.tolist() == expected


def test_without_any_border_pieces_stay_bounded_and_it_is_said(tmp_path, capsys):
    text = "ACGT" * 150_000
    ids, pieces, _ = in_pieces(trained("ours"), text, 100_000)
    assert max(len(piece.text) for piece in pieces) <= chunking.MAX_CHUNK + 128
    assert trained("ours").decode(ids) == text
    vocabulary.save(trained("ours"), tmp_path)
    corpus_of(written(tmp_path, "dna.txt", text), tokenizer=tmp_path)
    assert "in 2 places, over 262,144 characters had no word border" in capsys.readouterr().err


@pytest.mark.parametrize("kind", ["ours", "world"])
@given(st.text())
def test_any_text_comes_back(kind, text):
    assert trained(kind).decode(trained(kind).encode(text).tolist()) == text


def test_world_decodes_half_a_character():
    assert trained("world").decode([0xE4 + 1]) == "\ufffd"


def test_spikegpt_s_vocabulary_and_an_unseen_character(tmp_path, capsys):
    table = json.dumps(dict(enumerate("\n abé")), ensure_ascii=False)
    vocab = written(tmp_path, "vocab.json", table.encode("utf-16"))
    text = written(tmp_path, "a.txt", "ébz\nz")
    for _ in ("cold", "warm"):
        assert corpus_of(text, tokenizer=vocab).tokens.tolist() == [4, 3, 1, 0, 1]
        assert "2 characters not in the vocabulary, read as unknown: 'z'" in capsys.readouterr().err


def test_characters_are_numbered_as_spikegpt_does():
    assert learn_characters(["ba", "é a"], 4).characters == list(" abé")
    assert learn_characters(["ba"], None).characters == ["a", "b", "\0", "\ufffd"]
    with pytest.raises(UserError, match=r"Pass the vocab\.json"):
        learn_characters(["ba"], 77)


@pytest.mark.slow
def test_a_new_bpe_suits_its_language(shared, tmp_path):
    novel = shared / "data/novels/sv_doktor_glas.txt"
    ours = [
        corpus_of(novel, tokenizer="bpe", vocab_size=4000, cache_dir=tmp_path / c) for c in "ab"
    ]
    assert ours[0].metadata.fingerprint == ours[1].metadata.fingerprint  # as on two nodes
    neox = corpus_of(novel, tokenizer=shared / "data/20B_tokenizer.json")
    assert len(ours[0].tokens) < 0.8 * len(neox.tokens)
    assert vocabulary.load(str(ours[0].prefix.parent)).vocab_size == 4000


def test_the_bpe_sample_is_bounded_and_spans_the_corpus(monkeypatch):
    monkeypatch.setattr(train_bpe, "SAMPLE_CHARACTERS", 40 << 14)
    sample = "".join(train_bpe._sample(letter * 10**6 for letter in "abc"))
    assert len(sample) <= 40 << 14
    assert set(sample) == set("abc")


def test_neox_by_name_is_the_20b_tokenizer(shared):
    text = english_text()[:5000]
    by_name, by_file = map(vocabulary.load, ("neox", str(shared / "data/20B_tokenizer.json")))
    assert (by_name.vocab_size, by_name.end_of_document) == (50277, 0)
    assert by_name.encode(text).tolist() == by_file.encode(text).tolist()


@pytest.mark.parametrize("kind", ["ours", "world", "llama"])
def test_a_saved_tokenizer_is_the_same(tmp_path, kind):
    vocabulary.save(trained(kind), tmp_path)
    assert vocabulary.load(str(tmp_path)).fingerprint == trained(kind).fingerprint


def test_wrong_tokenizers_are_explained(tmp_path):
    with pytest.raises(UserError, match="Did you mean bytes"):
        vocabulary.load("byte")
    for content in ("{}", "[1]", '{"model": {}}', '{"ab": 0}', "oops"):
        with pytest.raises(UserError, match="is no tokenizer"):
            vocabulary.load(str(written(tmp_path, "t.json", content)))


def test_wikitext_s_word_count(shared):
    assert corpus_of(shared / "data/wikitext-2/wiki.test.raw").metadata.words == 245_569


@given(st.lists(st.text("ab \n")))
def test_words_are_counted_across_parts(parts):
    counter, whole = TextCounter(), "".join(parts)
    for part in parts:
        counter.add(part.encode())
    assert (counter.bytes, counter.words) == (len(whole), len(whole.split()) + whole.count("\n"))
