import io
import json
import os
import re
import sys
from unittest.mock import patch

import pytest

from rwkvtrain import finetune
from tests.runs import curve, metrics, train


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_plain_lines_off_a_terminal(tmp_path, text_file, capsys):
    train(tmp_path, text_file, log_every=3)
    out = capsys.readouterr().out
    pattern = r"^step (\d)/8  loss \d\.\d+  lr \S+  [\d,]+ tokens/s.* \w+ left$"
    assert re.findall(pattern, out, re.MULTILINE) == ["3", "6", "8"]
    assert "\r" not in out
    assert re.search(r"\d+% data, \d+% compute, \d+% waiting", out)
    assert metrics(tmp_path)[0].keys() >= {"data_s", "compute_s", "wait_s"}
    assert curve(tmp_path, "step") == [3, 6, 8]


def test_a_bar_on_a_terminal(tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(sys, "stdout", screen := Terminal())
    train(tmp_path, text_file)
    assert re.search(r"\r100%\|.*\| 8/8 loss .* tokens/s.* left", screen.getvalue())


def logged_steps(path):
    """From wandb's own log, whose history records hold each value as JSON beside its key."""
    found = re.findall(rb"[\n\x12]\x04step\x82\x01.(\d+)", path.read_bytes())
    return [int(step) for step in found]


@pytest.mark.slow
def test_wandb_continues_the_same_run(tmp_path, text_file):
    pytest.importorskip("wandb")
    for steps in (3, 5):
        train(tmp_path, text_file, max_steps=steps, wandb="project", resume=True)
    state = json.loads((tmp_path / "checkpoints/step-00000003/state.json").read_text())
    logs = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"))
    assert {log.name for log in logs} == {f"run-{state['progress']['wandb_id']}.wandb"}
    assert [logged_steps(log) for log in logs] == [[1, 2, 3], [4, 5]]


@pytest.mark.slow
def test_wandb_takes_the_steps_that_a_rewound_run_repeats(tmp_path, text_file):
    wandb = pytest.importorskip("wandb")
    train(tmp_path, text_file, max_steps=4, save_every=2, wandb="project")
    with patch.object(wandb.Run, "log", autospec=True, side_effect=wandb.Run.log) as log:
        finetune.run(resume=tmp_path / "checkpoints/step-00000002")
    # wandb's service drops a record whose own step is below the run's highest.
    assert [call.kwargs for call in log.call_args_list] == [{}, {}]
    assert logged_steps(
        max(tmp_path.glob("wandb/offline-run-*/*.wandb"), key=os.path.getmtime)
    ) == [3, 4]
