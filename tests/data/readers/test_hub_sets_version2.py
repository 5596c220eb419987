"""`hf:` sources as runs of data version 2 read them, against a server on loopback."""

import gzip
import json

import pytest

from rwkvtrain.base.errors import UserError
from rwkvtrain.config.sections import DATA_VERSION
from rwkvtrain.data.readers import versions
from tests.data.helpers import documents_of
from tests.data.readers.test_named import pages  # noqa: F401
from tests.data.readers.test_sources import parquet
from tests.runs import json_of, train

CARD = b"""---
configs:
- config_name: sv
  data_files:
  - split: train
    path: sv/train-*
  - split: validation
    path: [sv/held.parquet]
- config_name: en
  default: true
  data_files: "en/**/*.jsonl"
- config_name: fi
  data_dir: suomi
---
# A set
"""


def texts_of(word):
    return [document.removesuffix("\0") for document in documents_of(word)]


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


@pytest.fixture
def publish(pages, monkeypatch):  # noqa: F811
    monkeypatch.setitem(versions._READERS, DATA_VERSION, versions.reader_of(2))

    def publish(files):
        tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in files]
        pages["/api/datasets/me/set/tree/main"] = json.dumps(tree).encode()
        pages.update({f"/datasets/me/set/resolve/main/{name}": x for name, x in files.items()})
        return pages

    return publish


def test_configs_and_splits_follow_the_card_and_are_fetched_once(publish, capsys):
    files = {"README.md": CARD, "sv/held.parquet": parquet(text=["held"])}
    files |= {f"sv/train-{n}.parquet": parquet(text=[f"del {n}"]) for n in (1, 0)}
    files |= {"en/a.jsonl": lines("a"), "en/more/b.jsonl": lines("b"), "en/c.txt": b"no"}
    hub = publish(files | {"suomi/train.json": b'[{"text": "yksi"}]', "suomi/test.json": b"[]"})
    assert texts_of("hf:me/set") == texts_of("hf:me/set:en") == ["a", "b"]
    assert texts_of("hf:me/set:fi") == ["yksi"]
    assert texts_of("hf:me/set:sv:validation") == ["held"]
    both = ["prepare", "--data_file", "hf:me/set:sv", "--valid_file", "hf:me/set:sv"]
    found = json_of(capsys, *both)
    assert texts_of(found["prefix"]) == ["del 0", "del 1"]
    assert texts_of(found["valid"]["prefix"]) == ["held"]
    hub.clear()
    assert json_of(capsys, *both)["cached"]


@pytest.mark.parametrize(
    ("word", "wanted", "others"),
    [
        ("hf:me/set", "chats.jsonl", ["dataset_infos.json", ".gitattributes", "load.py"]),
        ("hf:me/set", "data/train-0.jsonl.gz", ["data/test-0.jsonl.gz", "stats.json"]),
        ("hf:me/set::validation", "dev/0.jsonl", ["train/0.jsonl"]),
        ("hf:me/set:default:test", "my_test.jsonl", ["pretrain.jsonl", "latest.jsonl"]),
        ("hf:me/set", "data/train.jsonl", ["stats.jsonl"]),
        ("hf:me/set::validation", "validation.json", ["train.jsonl"]),
        ("hf:me/set:b", "b/train.jsonl", ["a/train.jsonl", "b/test.jsonl"]),
    ],
)
def test_without_a_card_the_files_names_decide(publish, word, wanted, others):
    body = gzip.compress(lines("yes")) if wanted.endswith(".gz") else lines("yes")
    publish({wanted: body, "README.md": b"# No metadata"} | dict.fromkeys(others, lines("no")))
    assert texts_of(word) == ["yes"]


@pytest.mark.parametrize(
    ("word", "names", "message"),
    [
        ("hf:set", [], "Write hf:OWNER/NAME"),
        ("hf:me/other", [], "did not supply hf:me/other"),
        ("hf:me/set", ["load.py"], "script is never run"),
        ("hf:me/set", ["a/train.json", "b/train.json"], "several configs. Name one of a, b"),
        ("hf:me/set:c", ["a/train.json"], "no config c"),
        ("hf:me/set", ["test.json"], "no split train, only test"),
    ],
)
def test_what_is_missing_is_named(publish, word, names, message):
    publish(dict.fromkeys(names, b"[]"))
    with pytest.raises(UserError, match=message):
        texts_of(word)


def test_a_run_records_the_name_and_resumes_without_the_hub(publish, tmp_path):
    hub = publish({"a.jsonl": lines("the cat " * 40)})
    train(tmp_path / "run", "hf:me/set", max_steps=1)
    hub.clear()
    assert "- hf:me/set\n" in (tmp_path / "run/config.yaml").read_text()
    assert train(tmp_path / "run", None, max_steps=2, resume=True).steps == 2
