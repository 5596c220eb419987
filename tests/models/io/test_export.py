"""Exports, read back by the programs that they are for."""

import shlex
import signal
import sys
import textwrap

import pytest
import torch

import rwkvtrain
from rwkvtrain.base import files
from tests import served
from tests.models.live import live_model, random_tokens
from tests.models.test_adapters import SIZES, base_of
from tests.runs import command, json_of, refused, train

TOKENS = random_tokens(1, 12)


def export(capsys, source, target, *flags):
    status, _, err = command(capsys, "export", "--load_model", source, "--output", target, *flags)
    assert status == 0, err
    return target


def assert_same_logits(found, source):
    expected = rwkvtrain.load_model(source)(TOKENS).logits
    torch.testing.assert_close(found.view_as(expected), expected, atol=1e-4, rtol=0)


def in_the_rwkv_package(path, version, monkeypatch):
    for name, value in {
        "RWKV_JIT_ON": "0",
        "RWKV_CUDA_ON": "0",
        "RWKV_V7_ON": str(int(version == 7)),
    }.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delitem(sys.modules, "rwkv.model", raising=False)
    return pytest.importorskip("rwkv.model").RWKV(str(path.with_suffix("")), "cpu fp32")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_the_advice_loads_an_rwkv7_s_state_in_the_rwkv_package(
    shared, tmp_path, text_file, capsys, monkeypatch
):
    base, path = shared / "checkpoints/rwkv7-random.pth", tmp_path / "tuned.pth"
    options = {"load_model": base, "tune_state": True, "lr_init": 0.1} | SIZES
    final = train(tmp_path / "run", text_file, **options).final
    warning = command(capsys, "export", "--load_model", final, "--output", path)[2]
    model, tokens = in_the_rwkv_package(path, 7, monkeypatch), TOKENS[0].tolist()
    names = {"torch": torch, "model": model, "tokens": tokens}
    exec(textwrap.dedent(warning.partition("pass it in:")[2]), names)
    expected = rwkvtrain.load_model(final)(TOKENS).logits[0, -1]
    torch.testing.assert_close(names["logits"], expected, atol=1e-4, rtol=0)
    assert (model.forward(tokens, None)[0] - expected).abs().max() > 0.01


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("version", "state"), [(4, False), (5, False), (6, False), (7, False), (6, True)]
)
def test_the_rwkv_package_gives_the_same_logits(
    shared, tmp_path, text_file, capsys, monkeypatch, version, state
):
    base = shared / f"checkpoints/rwkv{version}-random.pth"
    final = train(tmp_path / "run", text_file, load_model=base, tune_state=state, **SIZES).final
    path = export(capsys, final, tmp_path / "tuned.pth")
    theirs = in_the_rwkv_package(path, version, monkeypatch)
    assert_same_logits(theirs.forward(TOKENS[0].tolist(), None, full_output=True)[0], final)
    assert (
        rwkvtrain.load_model(base)(TOKENS).logits != rwkvtrain.load_model(path)(TOKENS).logits
    ).any()


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["RWKV-4", "GPT"])
def test_folders_merged_and_apart(tmp_path, text_file, capsys, model_type):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base = base_of(tmp_path, model_type, text_file)
    options = {"load_model": base, "lora_rank": 2, "model_type": model_type} | SIZES
    final = train(tmp_path / "run", text_file, **options).final
    merged = export(capsys, final, tmp_path / "merged")
    assert_same_logits(AutoModelForCausalLM.from_pretrained(merged)(TOKENS).logits, final)
    ours = rwkvtrain.load_model(merged)
    assert ours.spec.model_type == model_type
    assert_same_logits(ours(TOKENS).logits, final)

    plain = export(capsys, base, tmp_path / "plain", "--model_type", model_type)
    apart = export(capsys, final, tmp_path / "apart", "--adapter", "apart")
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(plain), apart)
    assert_same_logits(adapted(input_ids=TOKENS).logits, final)


def test_a_learned_tokenizer_goes_along(tmp_path, text_file, capsys):
    from transformers import AutoTokenizer

    final = train(
        tmp_path / "run", text_file, model_type="GPT", tokenizer="bpe", vocab_size=300
    ).final
    folder = export(capsys, final, tmp_path / "folder", "--dtype", "bf16")
    tokens = json_of(capsys, "prepare", "--load_model", folder, "--data_file", text_file)["tokens"]
    assert (
        len(AutoTokenizer.from_pretrained(folder)(text_file.read_text("utf-8")).input_ids) == tokens
    )


def test_a_state_apart_and_a_chosen_type(tmp_path, text_file, capsys):
    base = base_of(tmp_path, "RWKV-7", text_file)
    final = train(tmp_path / "run", text_file, load_model=base, tune_state=True, **SIZES).final
    state = export(capsys, final, tmp_path / "state.pth", "--adapter", "apart")
    assert list(torch.load(state)) == [f"blocks.{n}.att.time_state" for n in (0, 1)]
    assert_same_logits(rwkvtrain.load_model(state, base_model=base)(TOKENS).logits, final)
    halved = torch.load(export(capsys, final, tmp_path / "half.pth", "--dtype", "bf16"))
    assert {tensor.dtype for tensor in halved.values()} == {torch.bfloat16}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "target", "message"),
    [
        ("SpikeGPT", "folder", "has no spiking neurons"),
        ("RWKV-ffnPre", "folder", "is plain RWKV-4"),
        ("RWKV-6", "folder", "is plain RWKV-4"),
        ("GPT", "model.pth", "holds RWKV models only"),
        ("RWKV-4", "run", "exists already"),
    ],
)
def test_what_cannot_be_represented_is_refused(
    tmp_path, text_file, capsys, model_type, target, message
):
    final = train(tmp_path / "run", text_file, model_type=model_type, max_steps=1).final
    assert message in refused(
        capsys, "export", "--load_model", final, "--output", tmp_path / target
    )
    assert [path.name for path in tmp_path.iterdir()] == ["run"]


def test_a_pth_comes_with_the_flags_that_load_it(tmp_path, text_file, capsys):
    run = train(tmp_path / "my run", text_file, model_type="SpikeGPT", tokenizer="char").final
    out = command(capsys, "export", "--load_model", run, "--output", tmp_path / "a.pth")[1]
    words = shlex.split(out.partition("Load this one with")[2])
    found, expected = (
        json_of(
            capsys, "evaluate", "--data_file", text_file, "--ctx_len", 512, "--load_model", *how
        )
        for how in ([tmp_path / "a.pth", *words], [run])
    )
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-6)


@pytest.fixture
def weights_file(tmp_path):
    torch.save(live_model().state_dict(), path := tmp_path / "source.pth")
    return path


def test_a_tokenizer_that_does_not_fit_is_refused(weights_file, tmp_path, capsys):
    served.write_tokenizer(tmp_path / "tokenizer")
    words = ["--load_model", weights_file, "--tokenizer", tmp_path / "tokenizer"]
    assert "and the model 256" in refused(capsys, "export", *words, "--output", tmp_path / "out")


@pytest.mark.parametrize("name", ["m.onnx", "m.pt", "m.ZIP"])
def test_another_format_s_name_makes_no_folder(weights_file, tmp_path, capsys, name):
    words = ["--load_model", weights_file, "--output", tmp_path / name]
    assert "is not written" in refused(capsys, "export", *words)


@pytest.mark.parametrize("name", ["out.pth", "out"])
def test_what_appears_meanwhile_is_left_alone(weights_file, tmp_path, capsys, monkeypatch, name):
    theirs, make = tmp_path / name / ("" if "." in name else "theirs"), files.draft_folder

    def draft_folder(target):
        theirs.parent.mkdir(exist_ok=True)
        theirs.write_text("theirs")
        return make(target)

    monkeypatch.setattr(files, "draft_folder", draft_folder)
    words = ["--load_model", weights_file, "--output", tmp_path / name]
    assert "appeared while the export ran" in refused(capsys, "export", *words)
    assert theirs.read_text() == "theirs"
    assert not list(tmp_path.glob(".*"))


def test_a_killed_export_leaves_no_draft_for_long(weights_file, tmp_path, capsys, monkeypatch):
    target = tmp_path / "out.pth"
    with monkeypatch.context() as patch:
        patch.setattr(files, "publish_draft", lambda *_: signal.raise_signal(signal.SIGTERM))
        with pytest.raises(SystemExit):
            export(capsys, weights_file, target)
    assert not list(tmp_path.glob(".*"))
    (tmp_path / ".out.pth.0123456789ab.draft").mkdir()  # as SIGKILL leaves it
    export(capsys, weights_file, target)
    assert not list(tmp_path.glob(".*"))
