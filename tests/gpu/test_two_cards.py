"""DDP and ZeRO over NCCL, with accumulation, a validation, a save and a resume."""

import json

import pytest

from rwkvtrain.data.readers.english import english_text
from tests.gpu.helpers import SMALL, SPIKING, assert_replays_follow, needs_two_cards, run
from tests.runs import assert_same_bits, curve, launch_many

pytestmark = [needs_two_cards, pytest.mark.xdist_group("two cards")]

ENGINES = {"ddp": None, "zero1": "zero1.json", "zero2": "zero2-v100", "zero3": "zero3"}
# By the type of their sums. Most matrices outgrow their bucket, as a real model's do.
IN_PLACE = ["in-place-fp16", "in-place-fp32"]
ENGINES |= {name: f"{name}.json" for name in IN_PLACE}
WITH_GRAPHS = ["ddp", "zero1", "zero2", *IN_PLACE]
SETTINGS = SMALL | {"batch_size": 1, "grad_accum": 2, "precision": "fp16", "max_steps": 3}
SETTINGS |= {"valid_fraction": 0.1, "eval_windows": 3}


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("two-cards")
    (home / "text.txt").write_text(english_text()[:2000])
    (home / "zero1.json").write_text('{"zero_optimization": {"stage": 1}}')
    in_place = {"stage": 2, "overlap_comm": True, "reduce_bucket_size": 2000}
    for name in IN_PLACE:
        config = {"zero_optimization": in_place, "data_types": {"grad_accum_dtype": name[-4:]}}
        (home / f"{name}.json").write_text(json.dumps(config))
    return home


@pytest.fixture(scope="module")
def printed(home):
    runs = []
    for name, preset in ENGINES.items():
        common = SETTINGS | {"dropout": 0.1, "data_file": home / "text.txt"}
        common["deepspeed"] = home / preset if str(preset).endswith(".json") else preset
        replaying = common | {"cuda_graphs": "on" if name in WITH_GRAPHS else "off"}
        runs.append(replaying | {"proj_dir": home / name})
        if name not in ("zero1", *IN_PLACE):
            resumed = replaying | {"proj_dir": home / f"{name}-resumed"}
            runs += [resumed | {"signal_at": 2}, resumed | {"resume": True}]
        if name in WITH_GRAPHS:
            runs.append(common | {"proj_dir": home / f"{name}-eager", "cannot_capture": True})
    return launch_many(2, runs, home).stdout


@pytest.mark.parametrize("engine", ["ddp", "zero2", "zero3"])
def test_it_resumes_to_the_same_bits(engine, home, printed):
    assert f"Resuming from {home / engine}-resumed" in printed
    assert_same_bits(home / engine, home / f"{engine}-resumed")


@pytest.mark.parametrize("engine", WITH_GRAPHS)
def test_replays_follow_the_eager_steps_that_all_take_if_one_cannot_capture(engine, home, printed):
    assert printed.count("CUDA graphs: off; another process could not") == len(WITH_GRAPHS)
    assert_replays_follow(home / engine, home / f"{engine}-eager")


@pytest.mark.parametrize("engine", ["zero1", "zero2", "zero3", *IN_PLACE])
def test_zero_follows_ddp(engine, home, printed):
    for key in ("loss", "valid_loss"):  # ZeRO rounds all weights to fp16, and DDP only matrices
        assert curve(home / engine, key) == pytest.approx(curve(home / "ddp", key), abs=0.01)
    norms = curve(home / engine, "grad_norm")
    assert norms == pytest.approx(curve(home / "ddp", "grad_norm"), rel=0.02)


def test_two_cards_follow_one(home):
    settings = SETTINGS | {"model_type": "GPT", "data_file": home / "text.txt"}
    launch_many(2, [settings | {"proj_dir": home / "two"}], home)
    run(**settings | {"proj_dir": home / "one", "batch_size": 4, "grad_accum": 1})
    for key in ("loss", "valid_loss", "grad_norm"):
        assert curve(home / "two", key) == pytest.approx(curve(home / "one", key), rel=2e-3)


def test_a_small_spikegpt_learns_wikitext_and_resumes_to_the_same_bits(shared, home):
    text = shared / "data/wikitext-2"
    settings = SMALL | SPIKING | {"ctx_len": 32, "max_steps": 12, "deepspeed": "zero2-v100"}
    settings |= {"data_file": text / "wiki.valid.tokens", "valid_file": text / "wiki.test.tokens"}
    settings |= {"eval_windows": 8, "cuda_graphs": "on", "dropout": None}
    resumed = settings | {"proj_dir": home / "wiki-resumed"}
    runs = [settings | {"proj_dir": home / "wiki"}, resumed | {"signal_at": 5}]
    launch_many(2, [*runs, resumed | {"resume": True}], home)
    before, after = curve(home / "wiki", "valid_loss")
    assert after < before - 1.5
    assert_same_bits(home / "wiki", home / "wiki-resumed")
