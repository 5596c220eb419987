"""What was asked is on the disk before the first step, and the same command goes on with it."""

import shutil
from unittest.mock import patch

import pytest
import yaml

from rwkvtrain.training.trainer import Trainer
from tests import worker
from tests.runs import TINY, as_flags, assert_same_bits, command, curve, refused


class KilledError(BaseException):
    pass


def killed_after(steps, **flags):
    """As by SIGKILL: nothing more is saved."""
    real, left = Trainer._step, iter(range(steps, -1, -1))

    def step(self, stop):
        if not next(left):
            raise KilledError
        return real(self, stop)

    with patch.object(Trainer, "_step", step), pytest.raises(KilledError):
        worker.run(**flags)


@pytest.fixture
def flags(text_file):
    return TINY | {"data_file": text_file, "valid_fraction": 0.02, "eval_every": 0, "max_steps": 3}


@pytest.mark.parametrize("again", ["the same command", "--resume RUN", "--resume"])
@pytest.mark.parametrize("steps", [0, 2])
@pytest.mark.parametrize("kind", ["new", "fork", "extension"])
def test_a_launch_that_is_killed_before_its_first_save(tmp_path, flags, kind, steps, again):
    def asked(run):
        if kind == "new":
            return flags | {"proj_dir": run}
        source = tmp_path / "parent"
        if kind == "extension":
            source = shutil.copytree(source, run, symlinks=True)
        return {"resume": source, "proj_dir": run, "max_steps": 7, "lr_init": 2e-3}

    if kind != "new":
        worker.run(**flags, proj_dir=tmp_path / "parent")
    worker.run(**asked(tmp_path / "alone"))
    killed_after(steps, **(first := asked(run := tmp_path / "killed")))
    second = {
        "the same command": first,
        "--resume RUN": {"resume": run, "proj_dir": run},
        "--resume": {"resume": True, "proj_dir": run},
    }
    worker.run(**second[again])
    assert_same_bits(run, tmp_path / "alone")
    assert curve(run, "lr") == curve(tmp_path / "alone", "lr")


def test_a_stopped_command_goes_on_and_another_is_refused(tmp_path, flags, capsys):
    worker.run(**flags, proj_dir=tmp_path / "alone")
    worker.run(**flags, proj_dir=tmp_path / "run", signal_at=1)
    words = as_flags(**flags, proj_dir=tmp_path / "run")
    assert "already holds a run" in refused(capsys, "finetune", *words, "--lr_init", 0.002)
    assert "goes on with it" in command(capsys, "finetune", *words)[1]
    assert_same_bits(tmp_path / "run", tmp_path / "alone")
    assert "already holds a run" in refused(capsys, "finetune", *words)


def test_a_resume_can_drop_the_samples_and_the_patience(tmp_path, flags, capsys):
    (prompts := tmp_path / "prompts.txt").write_text("The\n")
    flags |= {"sample_file": prompts, "max_new_tokens": 2, "patience": 1, "eval_every": 1}
    worker.run(**flags, proj_dir=tmp_path / "run", signal_at=1)
    prompts.unlink()
    words = ["--resume", tmp_path / "run", "--sample_file", "none", "--patience", 0]
    assert command(capsys, "finetune", *words)[0] == 0
    config = yaml.safe_load((tmp_path / "run/config.yaml").read_text())
    assert not (config.get("sample_file") or config["patience"])


@pytest.mark.parametrize("own", [{"seed": 3}, {"optimizer": "muon"}], ids=str)
def test_a_copy_of_a_command_does_not_take_an_ended_run_for_its_own(tmp_path, flags, own, capsys):
    ((name, value),) = own.items()
    copy = as_flags(**flags, proj_dir=tmp_path / "run", resume=True)
    for _ in range(2):
        assert command(capsys, "finetune", *copy, *as_flags(**own))[0] == 0
    assert f"with --{name} {value}, which this command leaves" in refused(capsys, "finetune", *copy)
    assert command(capsys, "finetune", "--resume", tmp_path / "run")[0] == 0
    status, said, _ = command(capsys, "finetune", *copy, "--max_steps=4")
    assert (status, f"keeps its --{name} {value}" in said) == (0, True)


def test_a_fork_s_own_command_is_not_taken_for_a_copy(tmp_path, flags, capsys):
    worker.run(**flags, proj_dir=tmp_path / "first", seed=3)
    fork = as_flags(**flags | {"max_steps": 4}, resume=tmp_path / "first", proj_dir=tmp_path / "b")
    for _ in range(2):
        status, said, _ = command(capsys, "finetune", *fork)
        assert (status, "leaves out" in said) == (0, False)
