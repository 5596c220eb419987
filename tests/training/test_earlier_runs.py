"""What an earlier run was trained on is called held-out nowhere."""

import json
import shutil

import pytest

import rwkvtrain
from rwkvtrain.base import provenance
from tests.runs import command

NOTED_IN_A_REPORT = "may also have been trained on"
NOTED_ELSEWHERE = "may have been trained on the validation data"


def write_chats(path, numbers):
    chats = ({"prompt": f"What follows {n}?", "response": f"{n + 1}"} for n in numbers)
    path.write_text("\n".join(map(json.dumps, chats)))
    return path


@pytest.fixture
def run(tmp_path):
    usual = {"data_file": write_chats(tmp_path / "chats.jsonl", range(20)), "batch_size": 2}
    usual |= {"max_steps": 1, "lr_schedule": "constant", "tokenizer": "bytes"}

    def finetune(name, **flags):
        shape = {} if "load_model" in flags else {"n_layer": 1, "n_embd": 16}
        rwkvtrain.finetune.run(**usual | shape | flags, proj_dir=tmp_path / name)
        return tmp_path / name

    return finetune


def seen_earlier(folder):
    return provenance.read(folder / "final").seen_earlier


@pytest.mark.parametrize("flag", ["load_model", "teacher_model"])
@pytest.mark.parametrize("was_seen", [True, False])
def test_every_record_says_so_also_once_that_run_is_gone(run, tmp_path, capsys, flag, was_seen):
    first = run("first", valid_fraction=None if was_seen else 0.2)
    objective = "distill" if flag == "teacher_model" else "next_token"
    second = run("second", **{flag: first}, objective=objective, valid_fraction=0.2)
    assert (NOTED_ELSEWHERE in capsys.readouterr().out) == was_seen
    assert seen_earlier(second) == ["valid"] * was_seen
    shutil.rmtree(first)

    rwkvtrain.export.run(load_model=second, output=tmp_path / "export")
    card = (tmp_path / "export/README.md").read_text()
    assert (NOTED_ELSEWHERE in card) == was_seen
    assert ("held-out" in card or "held out" in card) != was_seen
    status, table, _ = command(capsys, "report", second, f"--output={tmp_path}/report.md")
    assert status == 0
    assert (NOTED_IN_A_REPORT in table) == was_seen
    scored = rwkvtrain.evaluate.run(load_model=second, objective="next_token")
    assert scored["protocol"]["trained_on"] == was_seen


def test_a_resume_keeps_the_finding_until_the_data_changes(run, tmp_path):
    first = run("first")
    flags = {"load_model": first, "resume": True}
    flags["data_file"] = write_chats(tmp_path / "more.jsonl", range(100, 110))
    flags["test_file"] = write_chats(tmp_path / "test.jsonl", range(200, 204))
    fresh = write_chats(tmp_path / "fresh.jsonl", range(300, 304))
    excerpt = write_chats(tmp_path / "excerpt.jsonl", range(4))
    assert seen_earlier(run("second", **flags, valid_file=fresh)) == []
    assert seen_earlier(run("second", **flags, valid_file=excerpt, max_steps=2)) == ["valid"]
    shutil.rmtree(first)
    assert seen_earlier(run("second", **flags, valid_file=excerpt, max_steps=3)) == ["valid"]
    assert seen_earlier(run("second", **flags, valid_file=fresh, max_steps=4)) == []
