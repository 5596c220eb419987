"""--precision auto on a card that has both fp16 and bf16."""

import json

import pytest

from rwkvtrain.base import provenance
from tests import served
from tests.runs import assert_same_bits, curve, launch_many
from tests.simulator import cards
from tests.training.test_cpu_precision import write_model_with_large_scores, write_offset_model

pytestmark = [pytest.mark.simulated_only, pytest.mark.xdist_group("auto precision")]

EXPECTED = {
    "ordinary": "bf16",
    "large scores": "fp16",
    "large logits": "fp16",
    "taught": "fp16",
    "tuned further": "fp16",
    "by a flag": "bf16",
    "by a JSON": "bf16",
    "fp16 is off in a JSON": "bf16",
    "began in bf16": "bf16",
    "began in fp16": "fp16",
}


@pytest.fixture(scope="module")
def home(tmp_path_factory, text_file):
    folder = tmp_path_factory.mktemp("precision")
    served.write_tokenizer(ordinary := folder / "base", "plain")
    served.write_model(ordinary, "gpt_neox", intermediate_size=32)
    delicate = write_model_with_large_scores(folder / "scores", 32)
    for name, enabled in (("bf16", True), ("fp16", False)):
        (folder / f"{name}.json").write_text(json.dumps({name: {"enabled": enabled}}))
    usual = {"load_model": delicate, "data_file": text_file, "ctx_len": 8, "batch_size": 2}
    usual |= {"max_steps": 1, "lr_schedule": "constant", "cuda_graphs": "off"}
    going_on = {"max_steps": 2, "resume": True}
    runs = [
        ("ordinary", {"load_model": ordinary}),
        ("large scores", {"max_steps": 2}),
        ("exact", {"max_steps": 2, "precision": "fp32"}),
        ("resumed", {}),
        ("resumed", going_on),
        ("large logits", {"load_model": write_offset_model(folder / "logits", 32)}),
        ("taught", {"load_model": ordinary, "objective": "distill", "teacher_model": delicate}),
        ("tuned further", {"load_model": folder / "large scores"}),
        ("by a flag", {"precision": "bf16"}),
        ("by a JSON", {"deepspeed": folder / "bf16.json"}),
        ("fp16 is off in a JSON", {"deepspeed": folder / "fp16.json"}),
        ("began in bf16", {"precision": "bf16"}),
        ("began in bf16", going_on),
        ("began in fp16", {"load_model": ordinary, "precision": "fp16"}),
        ("began in fp16", {"load_model": ordinary, **going_on}),
    ]
    entries = [usual | flags | {"proj_dir": folder / name} for name, flags in runs]
    launch_many(1, entries, folder, cards.variables("A100-80GB"))
    return folder


@pytest.mark.parametrize("name", EXPECTED)
def test_it_takes_fp16_where_bf16_would_harm_and_nothing_else_decides(home, name):
    assert provenance.read(home / name / "final").settings["precision"] == EXPECTED[name]


def test_such_a_run_follows_fp32_and_resumes_to_the_same_bits(home):
    assert curve(home / "large scores") == pytest.approx(curve(home / "exact"), rel=0.01)
    assert_same_bits(home / "resumed", home / "large scores")
