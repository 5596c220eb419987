"""A figure belongs to the weights, the settings and the data that gave it."""

import csv
import itertools
import shutil

import pytest
import yaml

from rwkvtrain import export, finetune
from rwkvtrain.base.run_record import RunRecord
from rwkvtrain.config import flags
from tests import worker
from tests.data.helpers import written
from tests.runs import TINY, command, curve, metrics, refused, tiny_flags, train, trainer_scores
from tests.training.test_life_of_a_run import snapshot


@pytest.fixture
def held_out(tmp_path):
    texts = {"valid_file": "some text to score", "test_file": "and some more to test"}
    return {flag: written(tmp_path, f"{flag}.txt", text) for flag, text in texts.items()}


def card_of(model, tmp_path):
    target = tmp_path / f"card-{len(list(tmp_path.glob('card-*')))}"
    export.run(load_model=model, output=target)
    return (target / "README.md").read_text()


def row_of(run, capsys):
    assert command(capsys, "report", run, "--output", run / "report.csv")[0] == 0
    (row,) = csv.DictReader((run / "report.csv").read_text("utf-8-sig").splitlines())
    return row


def test_an_export_inside_final_survives_the_repeated_command(tmp_path, text_file):
    final = train(tmp_path, text_file, max_steps=1, resume="latest").final
    export.run(load_model=final, output=final / "mine.pth")
    train(tmp_path, text_file, max_steps=1, resume="latest")
    assert (final / "mine.pth").is_file()
    assert not RunRecord(tmp_path).earlier_models()


def test_pruning_spares_a_user_s_file_and_a_linked_checkpoint(tmp_path, text_file, capsys):
    run = RunRecord(train(tmp_path / "run", text_file, max_steps=3, save_every=1).proj_dir)
    written(run.checkpoint(1), "notes/mine.txt", "mine")
    run.checkpoint(2).symlink_to(run.checkpoint(2).rename(tmp_path / "elsewhere"))
    finetune.run(resume=run.path, max_steps=5, keep_last=1)
    assert run.steps() == [1, 2, 5]
    assert (tmp_path / "elsewhere/state.json").is_file()
    assert "the run did not write its notes" in capsys.readouterr().out


@pytest.mark.parametrize("change", ["--lr_init=1e-2", "--weight_decay=0.5", "--grad_accum=3"])
def test_a_finished_run_is_not_relabelled(tmp_path, text_file, capsys, change):
    train(tmp_path, text_file, max_steps=2)
    before = snapshot(tmp_path)
    words = [*tiny_flags(tmp_path, text_file, max_steps=2), change, "--resume"]
    message = refused(capsys, "finetune", *words)
    assert "no step is left to take" in message
    assert "choose another --proj_dir" in message
    assert snapshot(tmp_path) == before


@pytest.mark.parametrize(("first", "then"), [(16, 4), (4, 16)])
def test_the_rate_s_curve_goes_on_under_another_batch(tmp_path, text_file, first, then):
    data = written(tmp_path, "data.txt", text_file.read_bytes()[: 16 * 16 * 30])
    chosen = TINY | {"data_file": data, "proj_dir": tmp_path / "run", "log_every": 1}
    worker.run(**chosen | {"batch_size": first}, warmup_steps=4, passes=1, signal_at=12)
    finetune.run(resume=tmp_path / "run", batch_size=then, grad_accum=1, global_batch=then)
    rates = curve(tmp_path / "run", "lr")[3:]
    assert all(later < earlier for earlier, later in itertools.pairwise(rates))
    assert rates[9] > 0.9 * rates[8]
    assert rates[-1] == pytest.approx(TINY["lr_init"] / 10)


def test_an_extension_says_what_the_rate_will_do(tmp_path, text_file, capsys):
    train(tmp_path, text_file, max_steps=4, log_every=1)
    _, _, err = command(capsys, "finetune", "--resume", tmp_path, "--max_steps", 8)
    last, first = curve(tmp_path, "lr")[3:5]
    assert f"was {last:.2e} at step 4, is {first:.2e} at the next" in err


@pytest.mark.parametrize("more_steps", [0, 2])
def test_other_validation_data_leaves_no_before(tmp_path, text_file, held_out, capsys, more_steps):
    run = train(tmp_path / "run", text_file, max_steps=2, **held_out).proj_dir
    assert row_of(run, capsys)["valid_loss_before"]
    other = written(tmp_path, "other.txt", "0123456789")
    loss = finetune.run(resume=run, max_steps=2 + more_steps, valid_file=other).valid_loss
    assert f"| Validation loss |  | {loss:.4f} |" in card_of(run, tmp_path)
    row = row_of(run, capsys)
    assert not row["valid_loss_before"]
    assert float(row["best_valid_loss"]) == pytest.approx(loss)
    assert len(metrics(run, "old_valid_loss")) >= 1


def test_an_earlier_end_keeps_its_own_figures(tmp_path, text_file, held_out):
    first = train(tmp_path / "run", text_file, max_steps=2, **held_out)
    card = card_of(first.final, tmp_path)
    assert f"{first.test_loss:.4f}" in card
    later = finetune.run(resume=first.proj_dir, max_steps=4, lr_init=1e-2)
    assert card_of(first.proj_dir / "old-final", tmp_path) == card
    assert "Changed after step 2: `--lr_init 0.003 -> 0.01`" in card_of(later.final, tmp_path)
    assert curve(later.proj_dir, "old_test_loss") == [pytest.approx(first.test_loss)]
    assert curve(later.proj_dir, "test_loss") == [pytest.approx(later.test_loss)]


def test_a_fork_takes_its_history_and_its_best_checkpoint(tmp_path, text_file):
    with trainer_scores(5, 1, 2, 3, 4):
        train(tmp_path / "a", text_file, max_steps=2, eval_every=1, valid_fraction=0.001)
        before = snapshot(tmp_path / "a")
        finetune.run(resume=tmp_path / "a", proj_dir=tmp_path / "b", max_steps=4)
    assert curve(tmp_path / "b", "valid_loss") == [5, 1, 2, 3, 4]
    assert 1 in RunRecord(tmp_path / "b").steps()
    assert snapshot(tmp_path / "a") == before


def test_a_copy_of_a_checkpoint_is_no_later_resume(tmp_path, text_file, capsys):
    run = RunRecord(train(tmp_path / "run", text_file, max_steps=1).proj_dir)
    shutil.copytree(run.checkpoint(1), f"{run.checkpoint(1)}-copy")
    assert "resumed since" not in command(capsys, "generate", "--load_model", run.path)[2]


def test_a_final_model_is_not_taken_for_a_damaged_checkpoint(tmp_path, text_file, capsys):
    final = train(tmp_path, text_file, max_steps=1).final
    message = refused(capsys, "finetune", "--resume", final)
    assert "is a final model, without optimizer state" in message
    assert f"To continue its run, pass --resume {tmp_path}." in message


def test_a_default_that_is_spelled_out_is_no_change(tmp_path, text_file):
    base = train(tmp_path / "base", text_file, max_steps=1).final
    train(tmp_path / "run", text_file, max_steps=1, load_model=base, lora_rank=2)
    assert finetune.run(resume=tmp_path / "run", max_steps=2, lora_alpha=4).steps == 2
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["lora_rank"] == 2


def test_a_resume_parses_its_words_once(tmp_path, text_file, capsys, monkeypatch):
    train(tmp_path, text_file, max_steps=1)
    calls, read = [], flags.read
    monkeypatch.setattr(flags, "read", lambda *words: calls.append(words) or read(*words))
    assert command(capsys, "finetune", "--resume", tmp_path, "--max_steps", 2)[0] == 0
    assert len(calls) == 1
