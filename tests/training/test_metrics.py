import errno
import io
import json
import os
import re
import sys
from unittest.mock import patch

import pytest

from rwkvtrain import finetune
from tests.runs import curve, json_of, metrics, refused, tiny_flags, train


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


@pytest.fixture(scope="module")
def tuning(tmp_path_factory, text_file):
    """The flags of a run that starts from a model and has a test file."""
    home = tmp_path_factory.mktemp("tuning")
    base = train(home / "base", text_file, max_steps=1).final
    texts = {"valid_file": "Größe zählt. " * 9, "test_file": "模型 and its text. " * 9}
    for flag, text in texts.items():
        (home / flag).write_text(text, encoding="utf-8")
    return {"load_model": base, "max_steps": 4} | {flag: home / flag for flag in texts}


def test_the_scores_before_and_after_are_those_of_evaluate(tmp_path, text_file, tuning, capsys):
    result = train(tmp_path, text_file, **tuning)
    out = capsys.readouterr().out
    assert f"Test loss: {result.test_loss_before:.4f} before, {result.test_loss:.4f} after" in out
    lines = metrics(tmp_path, "step")
    expected = [
        (tuning["load_model"], "valid", lines[0], ""),
        (tuning["load_model"], "test", lines[1], "_before"),
        (result.final, "valid", lines[-2], ""),
        (result.final, "test", lines[-1], ""),
    ]
    for model, split, line, ending in expected:
        data = tuning[f"{split}_file"]
        found = json_of(capsys, "evaluate", "--load_model", model, "--data_file", data)
        for key in ("loss", "ppl", "bits_per_byte"):
            assert line[f"{split}_{key}{ending}"] == pytest.approx(found[key], rel=1e-5)
        if split == "test":
            assert line[f"test_word_ppl{ending}"] == pytest.approx(found["word_ppl"], rel=1e-3)
    assert (lines[1]["step"], curve(tmp_path, "test_loss")) == (0, [result.test_loss])
    assert result.test_bits_per_byte == lines[-1]["test_bits_per_byte"]
    assert result.test_bits_per_byte_before == lines[1]["test_bits_per_byte_before"]


def test_the_score_before_outlives_resumes_but_not_other_test_data(
    tmp_path, text_file, tuning, capsys
):
    run = tmp_path / "run"
    first = train(run, text_file, **tuning, save_every=2)
    before, _ = metrics(run, "test_loss_before"), capsys.readouterr()
    for folder in (tmp_path / "branch", run):
        again = finetune.run(resume=run / "checkpoints/step-00000002", proj_dir=folder)
        assert metrics(folder, "test_loss_before") == before
        assert (again.test_loss_before, again.test_loss) == (
            first.test_loss_before,
            first.test_loss,
        )
    assert "step 0/" not in capsys.readouterr().out
    assert finetune.run(resume=run, test_file=tuning["valid_file"]).test_loss_before is None
    assert metrics(run, "test_loss_before") == []
    assert "score before training is dropped" in capsys.readouterr().out


def test_bits_per_byte_are_given_only_for_a_whole_text(tmp_path, text_file, capsys):
    held_out = {"valid_fraction": 0.01, "max_steps": 1, "tokenizer": "bpe", "vocab_size": 300}
    result = train(tmp_path / "all", text_file, **held_out)
    flags = ["--load_model", result.final, "--data_file", text_file, "--valid_fraction", 0.01]
    expected = json_of(capsys, "evaluate", *flags)["bits_per_byte"]
    assert curve(tmp_path / "all", "valid_bits_per_byte")[-1] == pytest.approx(expected, rel=1e-5)
    train(tmp_path / "some", text_file, **held_out, eval_windows=2)
    assert len(curve(tmp_path / "some", "valid_loss")) == 2
    assert curve(tmp_path / "some", "valid_bits_per_byte") == []


def assert_tensorboard_shows_the_metrics(run):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    keys = {key for line in metrics(run, "step") for key in line} - {"step"}
    assert set(events.Tags()["scalars"]) == keys
    for key in keys:
        assert [event.step for event in events.Scalars(key)] == [
            line["step"] for line in metrics(run, key)
        ]
        assert [event.value for event in events.Scalars(key)] == pytest.approx(curve(run, key))


def test_tensorboard_has_every_step_once(tmp_path, text_file, tuning):
    pytest.importorskip("tensorboard")
    train(tmp_path, text_file, **tuning | {"max_steps": 3}, save_every=2)
    finetune.run(resume=tmp_path, max_steps=5, tensorboard=True)  # it gets the earlier steps too
    assert_tensorboard_shows_the_metrics(tmp_path)
    for start in (tmp_path / "checkpoints/step-00000004", tmp_path):  # rewound, and at its end
        finetune.run(resume=start)
        assert_tensorboard_shows_the_metrics(tmp_path)


def test_without_tensorboard_the_error_names_its_extra(tmp_path, text_file, capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard", None)
    flags = tiny_flags(tmp_path / "run", text_file, tensorboard=True)
    assert "pip install 'tensorboard>=" in refused(capsys, "finetune", *flags)
    assert not (tmp_path / "run").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_a_full_disk_under_tensorboard_costs_only_its_log(tmp_path, text_file, capsys):
    records = pytest.importorskip("tensorboard.summary.writer.record_writer")
    full = OSError(errno.ENOSPC, "No space left on device")
    with patch.object(records.RecordWriter, "write", side_effect=[None] * 5 + [full] * 99):
        assert train(tmp_path, text_file, tensorboard=True).final
    assert capsys.readouterr().err.count("No space left") == 1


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
