"""Flat parameters change what the engine sees, and nothing that the model computes."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rwkvtrain.config.flags import parse
from rwkvtrain.engine.flat import ALIGNMENT, Storage, flatten
from rwkvtrain.engine.optimizers import parameter_groups
from rwkvtrain.engine.trainee import Trainee
from rwkvtrain.models.loss import Objective
from rwkvtrain.tools.bench.steps import live_model
from tests.runs import as_flags

CPU = torch.device("cpu")
TOKENS = torch.arange(24).view(2, 12)


def flattened(model_type="RWKV-4", most=10_000, dtype=torch.float32, **shape):
    shape = {"n_layer": 3, "n_embd": 32, "head_size": 8} | shape
    flags = parse("finetune", as_flags(model_type=model_type, weight_decay=0.1, **shape))
    model = live_model(flags, CPU).eval()
    plain, groups = copy.deepcopy(model), parameter_groups(model, flags)
    names = {weight: name for name, weight in model.named_parameters()}
    group_of = {names[p]: index for index, group in enumerate(groups) for p in group["params"]}
    flats, groups = flatten(model, groups, Storage(CPU, torch.float32, most), dtype)
    for flat in flats:
        (index,) = {group_of[name] for name in flat.slots}
        assert any(parameter is flat.whole for parameter in groups[index]["params"])
    trainee = Trainee(Objective(model), flats, dtype)
    assert {*trainee.parameters()} == {p for group in groups for p in group["params"]}
    trainee.refresh()
    return plain, trainee


@pytest.mark.slow
@settings(max_examples=12)
@given(
    st.sampled_from(["SpikeGPT", "RWKV-4", "RWKV-5", "RWKV-6", "RWKV-7"]),
    st.integers(1, 50_000),
    st.sampled_from([24, 64]),
    st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_loss_and_gradients_keep_their_bits(model_type, most, width, dtype):
    plain, trainee = flattened(model_type, most, dtype, n_embd=width)
    with torch.autocast("cpu", dtype, dtype != torch.float32):
        expected = Objective(plain)(TOKENS, TOKENS)[0]
    found = trainee(TOKENS, TOKENS)[0]
    assert torch.equal(found, expected)
    (found + expected).backward()
    for flat in trainee.flats:
        assert len(flat.slots) == 1 or flat.whole.numel() <= most
        for name, slot in flat.slots.items():
            assert slot.start % ALIGNMENT == 0
            assert torch.equal(slot.within(flat.whole.grad), plain.get_parameter(name).grad), name


def test_a_stage_s_gradient_is_ready_before_earlier_blocks_run_backward():
    _, trainee = flattened()
    events = []
    last = next(flat for flat in trainee.flats if "blocks.2.att.value.weight" in flat.slots)
    last.whole.register_post_accumulate_grad_hook(lambda _: events.append("last stage"))
    trainee.objective.model.blocks[0].ffn.value.register_full_backward_hook(
        lambda *_: events.append("first block")
    )
    trainee(TOKENS, TOKENS)[0].backward()
    assert events == ["last stage", "first block"]


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["SpikeGPT", "RWKV-7"])
def test_an_ordinary_model_is_left_afterwards(model_type):
    plain, trainee = flattened(model_type)
    trainee(TOKENS, TOKENS)
    trainee.dissolve()
    weights = trainee.objective.model.state_dict()
    assert list(weights) == list(plain.state_dict())
    torch.testing.assert_close(weights, plain.state_dict(), rtol=0, atol=0)
