"""The type in which the real ZeRO engines add up a step's gradients, from one launch."""

import json

import pytest

from tests.forking import run_ranks

pytest.importorskip("deepspeed")
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("accumulation")]


def zero(stage, dtype=None, offload=False):
    config = {"zero_optimization": {"stage": stage, "reduce_bucket_size": "auto"}}
    if offload:
        config["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    return config | ({"data_types": {"grad_accum_dtype": dtype}} if dtype else {})


IN_FP32 = {
    "zero2-bf16": ("bf16", zero(2)),
    "zero2-fp16": ("fp16", zero(2, "auto")),
    "zero3": ("bf16", zero(3)),
    "zero3-offload": ("fp16", zero(3, offload=True)),
    "zero1-as-asked": ("fp16", zero(1, "fp32")),
    "zero2-offload-as-asked": ("bf16", zero(2, "fp32", offload=True)),
}
IN_16_BITS = {
    "zero2-as-asked": ("bf16", zero(2, "bf16")),
    "zero1": ("bf16", zero(1)),
    "zero2-offload": ("bf16", zero(2, offload=True)),
}


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    cases = tmp_path_factory.mktemp("accumulation") / "cases.json"
    cases.write_text(json.dumps(IN_FP32 | IN_16_BITS))
    result = run_ranks(2, "tests.engine.accumulating", cases)
    assert result.returncode == 0, result.stderr[-6000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", IN_FP32)
def test_a_sum_in_fp32_loses_nothing(errors, name):
    assert errors[name] < 1e-6


@pytest.mark.parametrize("name", IN_16_BITS)
def test_a_sum_stays_in_16_bits_where_asked_or_where_fp32_would_fill_the_card(errors, name):
    assert 1e-3 < errors[name] < 0.02
