import json

import pytest
import torch

from rwkvtrain.ops import reference
from tests.models.live import live_model
from tests.runs import command, execute, json_of, launcher, train


@pytest.fixture(scope="module")
def flags(tmp_path_factory, text_file):
    home = tmp_path_factory.mktemp("evaluate")
    torch.save(live_model("SpikeGPT").state_dict(), home / "model.pth")
    (home / "text.txt").write_bytes(text_file.read_bytes()[:777])
    model = ["--load_model", home / "model.pth", "--model_type", "SpikeGPT"]
    return [
        "evaluate",
        *model,
        "--data_file",
        home / "text.txt",
        "--ctx_len",
        32,
        "--device",
        "cpu",
    ]


@pytest.mark.slow
def test_several_processes_give_the_result_of_one(flags, capsys):
    alone = json_of(capsys, *flags, "--stride", 20)
    launch = execute(
        [*launcher(3), "-m", "rwkvtrain.evaluate", *flags[1:], "--stride=20", "--json"]
    )
    assert launch.returncode == 0, launch.stderr
    together = json.loads(launch.stdout)
    for key in ("protocol", "firing_rates"):
        assert together.pop(key) == alone.pop(key)
    assert together == pytest.approx(alone, rel=1e-12)


def test_firing_rates_count_each_spike_once_and_no_padding(flags, capsys, monkeypatch):
    padded = json_of(capsys, *flags, "--batch_size", "auto")
    spikes, real = [], reference.heaviside

    def recorded(z):
        if z.ndim == 2:  # of neurons, not of the embedding
            spikes.append(real(z))
        return real(z)

    monkeypatch.setattr(reference, "heaviside", recorded)
    json_of(capsys, *flags, "--kernel", "reference", "--batch_size", 1)
    rates = padded["firing_rates"]
    assert 0 < rates["mean"] == pytest.approx(torch.cat(spikes[-4 * 776 :]).mean().item(), abs=1e-3)
    assert [set(layer) for layer in rates["layers"]] == [{"att", "ffn"}] * 2
    assert f"firing rate            {rates['mean']:.2%}" in command(capsys, *flags)[1]


def test_a_run_ends_with_its_test_score(tmp_path, text_file, capsys):
    result = train(tmp_path, text_file, test_file=text_file, overlap="keep", ctx_len=128)
    *_, last, caveat = capsys.readouterr().out.splitlines()
    assert "did not remove overlap" in caveat
    found = json_of(capsys, "evaluate", "--load_model", result.final, "--data_file", text_file)
    assert last.startswith("Test: loss")
    assert float(last.split("bits per byte ")[1].split(";")[0]) == pytest.approx(
        found["bits_per_byte"], rel=1e-3
    )
    assert "firing_rates" not in found
    assert found["protocol"].keys() >= {"data_hash", "tokenizer_hash", "ctx_len", "stride"}
