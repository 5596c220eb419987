"""The real download code, against a server on loopback."""

import hashlib

import pytest

from rwkvtrain.base.errors import UserError
from rwkvtrain.data.readers import named
from tests.data.helpers import corpus_of, documents_of, written
from tests.data.readers.test_sources import parquet, zipped
from tests.runs import json_of
from tests.server import serving

HUB = "/datasets/Salesforce/wikitext/resolve/main"
RAW_TEST = f"{HUB}/wikitext-2-raw-v1/test-00000-of-00001.parquet"


@pytest.fixture
def pages(monkeypatch, tmp_path):
    pages = Pages()
    with serving(pages) as pages.server:
        monkeypatch.setenv("HF_ENDPOINT", pages.server.url)
        monkeypatch.setenv("RWKVTRAIN_ENWIK8_URL", f"{pages.server.url}/enwik8.zip")
        monkeypatch.setenv("RWKVTRAIN_CACHE", str(tmp_path))
        monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
        yield pages


class Pages(dict):
    server = None


def test_wikitext_is_rebuilt_to_its_checksum_and_fetched_once(shared, pages):
    text = (shared / "data/wikitext-2/wiki.test.raw").read_text(encoding="utf-8")
    rows = [line + "\n" if line.strip() else "" for line in text.split("\n")[:-1]]
    pages[RAW_TEST] = parquet(text=rows)
    for name in ("wikitext-2:test", "WikiText-2-raw:test"):
        assert documents_of(name) == [text]
    assert pages.server.fetched == [RAW_TEST]


def test_each_flag_takes_its_split_and_shards_are_joined(pages, capsys):
    for name in ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"):
        pages[f"{HUB}/wikitext-103-v1/{name}.parquet"] = parquet(text=["", name[:11]])
    name = "wikitext-103-unk"
    result = json_of(capsys, "prepare", "--data_file", name, "--valid_file", name)
    assert documents_of(result["prefix"]) == [" \ntrain-00000 \ntrain-00001"]
    assert documents_of(result["valid"]["prefix"]) == [" \nvalidation-"]


def test_a_wrong_checksum_is_refused(pages):
    pages[RAW_TEST] = parquet(text=["something else"])
    for _ in range(2):
        with pytest.raises(UserError, match="does not have the official file's checksum"):
            corpus_of("wikitext-2:test")


def test_offline_it_says_where_to_put_the_file(pages, tmp_path):
    place = tmp_path / "datasets/wikitext-2/wiki.train.raw"
    with pytest.raises(UserError, match=f"put it at {place}"):
        corpus_of("wikitext-2")
    assert documents_of(written(place.parent, place.name, "by hand")) == documents_of("wikitext-2")


@pytest.mark.slow
def test_a_download_that_breaks_off_is_not_kept(pages, monkeypatch, tmp_path):
    with serving({RAW_TEST: bytes(1000)}, break_off=True) as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        with pytest.raises(UserError, match="received 500 bytes, expected 1000"):
            corpus_of("wikitext-2:test")
    assert not list((tmp_path / "datasets/wikitext-2").iterdir())


@pytest.mark.slow
def test_enwik8_is_split_by_offset_with_its_bytes_untouched(pages, monkeypatch):
    data = b"\r\n\xff" * 30_000_000 + b"v" * 5_000_000 + b"\xe9\r\nt" * 1_250_000
    pages["/enwik8.zip"] = zipped({"enwik8": data})
    with pytest.raises(UserError, match="does not have enwik8's checksum"):
        corpus_of("enwik8:test")
    monkeypatch.setattr(named, "ENWIK8_MD5", hashlib.md5(data).hexdigest())
    assert corpus_of("enwik8:test").tokens.astype("u1").tobytes() == data[95_000_000:]
    assert corpus_of("enwik8:valid").tokens.astype("u1").tobytes() == b"v" * 5_000_000
    assert len(pages.server.fetched) == 2


def test_an_unknown_split(pages):
    with pytest.raises(UserError, match="no such split"):
        corpus_of("enwik8:dev")
