import dataclasses

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rwkvtrain.base.errors import NewerFormatError, UserError
from rwkvtrain.config import flags, recipe_file
from rwkvtrain.config.commands import COMMANDS
from rwkvtrain.config.settings import Settings
from tests.data.helpers import written
from tests.runs import command, refused


def parse(*words):
    return flags.parse("finetune", list(map(str, words)))


def test_spellings():
    found = parse("--ctx-len", 64, "--micro_bsz=3", "--model_type", "spikegpt", "--grad_cp")
    assert (found.ctx_len, found.batch_size, found.model_type) == (64, 3, "SpikeGPT")
    assert found.grad_cp
    assert not parse("--grad_cp", 0).grad_cp
    assert parse("--max_tokens", "1e6", "--time_limit", "1-01:00:30").time_limit == 90_030
    assert parse("--data_file", "a", "b", "--data_file", "c").data_file == ("a", "b", "c")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_win_over_a_recipe_wherever_they_stand(tmp_path, encoding):
    text = "lr_init: 3e-6\r\nctx-len: 32  # short\r\nn_epoch: 2\r\ndata_file: [å.txt, b c.txt]\r\n"
    recipe = written(tmp_path, "my recipe.YAML", text.encode(encoding))
    found = parse("--ctx_len", 8, "--config", recipe, "--max_steps", 5)
    assert (found.lr_init, found.ctx_len, found.max_steps, found.n_epoch) == (3e-6, 8, 5, None)
    assert found.data_file == ("å.txt", "b c.txt")


@given(
    st.text(st.characters(codec="utf-8"), min_size=1).filter(str.strip),
    st.sampled_from(["", "null", "~", "no", "<s>", "# x", "1e3"]),
    st.floats(0, 1),
)
def test_dumped_settings_read_back_the_same(tmp_path, name, separator, rate):
    settings = Settings(data_file=(name,), doc_separator=separator, lr_init=rate, grad_cp=True)
    dumped = recipe_file.dump(recipe_file.as_record(settings))
    found = parse("--config", written(tmp_path, "config.yaml", dumped))
    assert dataclasses.replace(found, explicit=frozenset()) == settings


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["finetune", "--learning_rate", 4], "Did you mean --lr_init?"),
        (["finetune", "--ctx_lne", 4], "Did you mean --ctx_len?"),
        (["finetune", "--ctx_len", 0], "--ctx_len needs a whole number of at least 1, not '0'"),
        (["finetune", "--lr_init", "nan"], "--lr_init needs a number"),
        (["finetune", "--model_type", "LSTM"], "one of RWKV,"),
        (["finetune", "--n_epoch", 1, "--passes", 2], "are alternatives"),
        (["finetune", "--config", "absent.yaml"], "no such file"),
        (["finetune"], "Pass --data_file"),
        (["evaluate", "--lr_init", 1], "does not apply to evaluate"),
        (["generate"], "Pass --load_model"),
        (["finetuen"], "Did you mean finetune?"),
    ],
)
def test_mistakes(capsys, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    assert message in refused(capsys, *words)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_layers: 2", "line 1: unknown setting 'n_layers'. Did you mean n_layer"),
        ("batch_size: 2\nmicro_bsz: 3", "line 2: micro_bsz is set twice"),
        ("seed: 1\nctx_len: many", "line 2: ctx_len needs a whole number"),
        ("ctx_len: [1", "not valid YAML"),
        ("just words", "must hold lines"),
        ("seed: !!python/object/apply:os.getpid {a: 1}", "takes a plain value"),
    ],
)
def test_mistakes_in_a_recipe(tmp_path, text, message):
    with pytest.raises(UserError, match=message):
        parse("--config", written(tmp_path, "recipe.yaml", text))


def test_a_later_recipe_format(tmp_path):
    with pytest.raises(NewerFormatError):
        parse("--config", written(tmp_path, "recipe.yaml", "format: 2"))


@pytest.mark.parametrize("name", COMMANDS)
def test_help_lists_every_flag(capsys, name):
    assert name in command(capsys, "--help")[1]
    with pytest.raises(SystemExit, match="0"):
        command(capsys, name, "--help")
    shown = capsys.readouterr().out
    assert all(f"--{flag}" in shown for flag in COMMANDS[name].flags)


def test_a_flag_outdates_only_what_followed_from_its_old_value(tmp_path):
    text = "model_type: SpikeGPT\nspike_embedding: binary\nn_layer: 2\nlr_init: 6e-4\nlr_final: "
    derived, chosen = (written(tmp_path, f"{last}.yaml", text + last) for last in ("6e-5", "1e-6"))
    assert parse("--config", derived, "--lr_init", 1e-5).lr_final is None
    assert parse("--config", chosen, "--lr_init", 1e-5).lr_final == 1e-6
    assert parse("--config", derived, "--model_type", "RWKV-7").spike_embedding is None
    assert "n_layer" not in parse("--config", derived, "--load_model", "a.pth").explicit


def test_two_dashes_can_be_a_value():
    assert flags.parse("finetune", ["--doc_separator=--"]).doc_separator == "--"
