"""When a run goes without CUDA graphs. The graphs themselves are tested in tests/gpu."""

import pytest

from rwkvtrain.config.flags import parse
from rwkvtrain.engine import graph_setup
from rwkvtrain.models.spec import GPT, ModelSpec
from tests.runs import as_flags


@pytest.mark.parametrize(
    ("flags", "given", "said"),
    [
        ({}, {"on_gpu": False}, "need a GPU"),
        ({}, {"zero_stage": 3}, "ZeRO-3"),
        ({"segment_len": 8}, {}, "--segment_len"),
        ({"dropout": 0.1, "grad_cp": True}, {}, "dropout"),
        ({"cuda_graphs": "off"}, {}, "is off"),
    ],
)
def test_the_run_says_why_not(flags, given, said):
    usual = {"on_gpu": True, "zero_stage": 2, "spec": ModelSpec(GPT, 2, 8, 256)}
    assert graph_setup.why_graphs_unsupported(parse("finetune", []), **usual) is None
    settings = parse("finetune", as_flags(**flags))
    assert said in graph_setup.why_graphs_unsupported(settings, **usual | given)
