"""Each source gets its share of the examples, makes its own passes, and is validated on its own."""

import json
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkvtrain import finetune
from rwkvtrain.data import building
from rwkvtrain.data.examples import Windows
from rwkvtrain.data.mixture import Mixture
from rwkvtrain.data.sampler import Sampler
from tests import worker
from tests.runs import TINY, as_flags, assert_same_bits, json_of, metrics, refused

weights = st.lists(st.floats(0.001, 1000), min_size=1, max_size=12)


def windows(count):
    return Windows(np.arange(count + 1), 1)


@given(weights, st.integers(0, 10**15))
def test_any_thousand_rows_hold_each_share_within_half_a_percent(weights, start):
    mixture = Mixture([windows(3)] * len(weights), weights)
    draws = [mixture.draw(position) for position in range(start, start + 1000)]
    for source, weight in enumerate(weights):
        numbers = [number for drawn, number in draws if drawn == source]
        assert abs(len(numbers) - 1000 * weight / sum(weights)) < 5
        assert (np.diff(numbers) == 1).all()


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(1, 4)), min_size=1, max_size=4))
def test_each_source_gives_every_row_once_in_each_of_its_passes(sources):
    sizes, weights = zip(*sources, strict=True)
    mixture = Mixture(list(map(windows, sizes)), weights)
    draws = list(map(Sampler(mixture, 0, 1).locate, range(19 * sum(weights))))
    assert max(Counter(draws).values()) == 1
    assert {(example, n) for example in range(sum(sizes)) for n in (0, 1)} <= set(draws)


@pytest.fixture
def flags(tmp_path, text_file):
    examples = [
        json.dumps({"prompt": f"{n}?", "response": "Ja" + "a" * (n % 9)}) for n in range(40)
    ]
    (chats := tmp_path / "chats.jsonl").write_text("\n".join(examples))
    data = {"data_file": [text_file, chats], "data_weights": [1, 3], "valid_fraction": 0.1}
    return TINY | data | {"ctx_len": 32, "max_steps": 8, "lr_init": 0.01, "eval_windows": 16}


def words(flags):
    return [f"--{k}={v}" for k, values in flags.items() for v in np.atleast_1d(values).tolist()]


def test_chat_and_text_mix_validate_apart_and_resume(tmp_path, flags, capsys):
    worker.run(**flags, proj_dir=tmp_path / "alone")
    said = capsys.readouterr().out
    assert "0.67 passes over chats.jsonl, which gives 75.0% of the examples" in said
    seen = json.loads((tmp_path / "alone.rank0.json").read_text())
    for step in seen.values():
        assert sum(bytes(example).count(b"User:") for example in step) == 3
    before, after = metrics(tmp_path / "alone", "valid_loss")
    each = ["valid_loss/english.txt", "valid_loss/chats.jsonl"]
    assert all(after[key] < before[key] for key in each)
    assert min(map(after.get, each)) < after["valid_loss"] < max(map(after.get, each))

    worker.run(**flags, proj_dir=tmp_path / "resumed", signal_at=3)
    resuming = {"proj_dir": tmp_path / "resumed", "resume": True}
    for change in ({"data_weights": [1, 2]}, {"data_file": flags["data_file"][::-1]}):
        assert "To resume, go back" in refused(
            capsys, "finetune", *words(flags | resuming | change)
        )
    worker.run(**resuming)
    assert_same_bits(tmp_path / "alone", tmp_path / "resumed")


def test_a_new_weight_tokenises_nothing_and_zero_only_validates(
    tmp_path, flags, capsys, monkeypatch
):
    data = {key: flags[key] for key in ("data_file", "data_weights")}
    assert list(json_of(capsys, "prepare", *words(data))["sources"]) == [
        "english.txt",
        "chats.jsonl",
    ]
    monkeypatch.setattr(building, "build_corpus", lambda *_: pytest.fail("tokenised again"))
    worker.run(**flags | {"data_weights": [0, 0.5], "max_steps": 2}, proj_dir=tmp_path / "run")
    seen = json.loads((tmp_path / "run.rank0.json").read_text())
    assert all(bytes(example).startswith(b"User:") for step in seen.values() for example in step)
    assert "valid_loss/english.txt" in metrics(tmp_path / "run", "valid_loss")[-1]


def test_files_of_one_name_are_validated_apart(tmp_path, flags):
    held = []
    for folder in (tmp_path / "sv", tmp_path / "en"):
        folder.mkdir()
        held.append(folder / "valid.txt")
        held[-1].write_text(folder.name * 30)
    more = {"valid_fraction": None, "valid_file": held, "max_steps": 1}
    finetune.run(**flags | more, proj_dir=tmp_path / "run")
    line = metrics(tmp_path / "run", "valid_loss")[-1]
    each = line["valid_loss/1-valid.txt"], line["valid_loss/2-valid.txt"]
    assert line["valid_loss"] == pytest.approx(sum(each) / 2)


def test_the_plan_warns_of_a_small_source_with_a_large_weight(flags, capsys):
    plan = json_of(capsys, "plan", *words(flags | {"max_steps": 240}), *as_flags(gpus="V100"))
    assert [source["passes"] for source in plan["sources"]][1] == 20
    assert any("20 passes over chats.jsonl" in warning for warning in plan["warnings"])


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([1], "has 1 weight, and"),
        ([0, 0], "all 0"),
        ([1, -1], "at least 0"),
        ([], "--data_weights"),
    ],
)
def test_bad_weights_are_refused(tmp_path, flags, capsys, weights, message):
    changed = flags | {"data_weights": weights, "proj_dir": tmp_path / "run"}
    assert message in refused(capsys, "finetune", *words(changed))
