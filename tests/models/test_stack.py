import copy
import math

import pytest
import torch

from rwkvtrain.config.settings import Settings
from rwkvtrain.models import interface
from rwkvtrain.models.families import new_spec
from rwkvtrain.models.stack import Block, LanguageModel
from rwkvtrain.objectives.batch import Batch
from rwkvtrain.objectives.next_token import NextTokenObjective
from rwkvtrain.ops import glue
from rwkvtrain.tools.bench import memory, steps
from tests.models.live import live_model, random_tokens

each_type = pytest.mark.parametrize(
    "model_type",
    ["RWKV-4", "RWKV-ffnPre", "SpikeGPT", "SpikeGPT-ffnPre", "RWKV-5", "RWKV-6", "RWKV-7"],
)


def gradients(model, loss):
    return torch.autograd.grad(loss, list(model.parameters()))


@each_type
def test_carried_state_gives_the_same_logits_and_gradients(model_type):
    model, tokens = live_model(model_type), random_tokens(2, 64)
    whole = model(tokens).logits
    pieces, state = [], None
    for part in tokens.split(16, dim=1):
        before = state and [
            [{k: v.clone() for k, v in s.items()} for s in block] for block in state
        ]
        logits, new_state = model(part, state)
        torch.testing.assert_close(state, before, rtol=0, atol=0)
        pieces, state = [*pieces, logits], new_state
    joined = torch.cat(pieces, dim=1)
    torch.testing.assert_close(joined, whole, rtol=0, atol=1e-4)
    found, expected = (gradients(model, y.square().mean()) for y in (joined, whole))
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)


@each_type
def test_grad_cp_changes_no_bit_even_with_dropout(model_type):
    model, tokens = live_model(model_type), random_tokens(2, 20)
    model.dropout, found = 0.1, []
    for model.grad_cp in (False, True):
        torch.manual_seed(0)
        found.append(gradients(model, NextTokenObjective(model)(Batch(tokens, tokens))[0]))
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize("model_type", ["SpikeGPT", "RWKV-6"])
def test_saving_pairs_of_lerps_spares_a_pass_and_changes_no_bit(model_type, monkeypatch):
    model, tokens = live_model(model_type).bfloat16(), random_tokens(2, 20)
    found, passes, real = [], [], glue.some_lerps
    monkeypatch.setattr(glue, "some_lerps", lambda *x: passes.append(x[1].size) or real(*x))
    for wide in (17, 16):
        monkeypatch.setattr(interface, "_WIDE", wide)
        found.append(gradients(model, NextTokenObjective(model)(Batch(tokens, tokens))[0]))
    torch.testing.assert_close(*found, rtol=0, atol=0)
    assert passes == [2, 3, 2, 3, 3, 3]


@pytest.mark.parametrize("model_type", ["RWKV-4", "SpikeGPT", "RWKV-5", "RWKV-6", "RWKV-7"])
@pytest.mark.parametrize("autocast", [False, True], ids=["halved weights", "autocast"])
def test_under_fp16_the_residual_and_the_state_stay_fp32(model_type, autocast):
    model, seen = live_model(model_type), []
    for module in model.modules():
        if isinstance(module, Block):
            module.register_forward_hook(lambda _, __, output: seen.append(output[0].dtype))
    with torch.autocast("cpu", torch.float16, enabled=autocast):
        logits, state = (model if autocast else copy.deepcopy(model).half())(random_tokens(1, 8))
    assert logits.dtype == torch.float16
    assert seen == [torch.float32] * 2
    assert {x.dtype for block in state for mixer in block for x in mixer.values()} == {
        torch.float32
    }


@each_type
def test_step_by_step_logits_equal_the_parallel_ones(model_type):
    model, tokens, state = live_model(model_type).eval(), random_tokens(1, 24), None
    for place, expected in enumerate(model(tokens).logits[0]):
        logits, state = model(tokens[:, place : place + 1], state, last_only=True)
        torch.testing.assert_close(logits[0, 0], expected, rtol=0, atol=1e-4)


@each_type
@pytest.mark.parametrize("grad_cp", [False, True])
def test_segments_give_the_loss_and_gradients_of_the_whole(model_type, grad_cp):
    model, tokens, found = live_model(model_type), random_tokens(2, 64), []
    model.grad_cp = grad_cp
    for model.segment_len in (0, 16, 25):
        loss, nll_sum = NextTokenObjective(model, 5e-5)(Batch(tokens, tokens))
        found.append((nll_sum.float(), gradients(model, loss / 128)))
    for segmented in found[1:]:
        torch.testing.assert_close(segmented, found[0], rtol=1e-3, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["RWKV-6", "RWKV-7"])
def test_what_backward_keeps_is_no_state_per_token_and_follows_the_segment(model_type):
    settings = Settings(model_type=model_type, n_layer=2, n_embd=128, ctx_len=512, precision="fp32")
    model, cpu = steps.live_model(settings, torch.device("cpu")), torch.device("cpu")
    one_state = 2 * 128 * 64 * 4
    whole = memory.bytes_per_token(model, 512, "fp32", cpu)
    assert whole < 0.6 * one_state
    model.segment_len = 128
    assert memory.bytes_per_token(model, 512, "fp32", cpu) < whole / 20


def test_rwkv6_and_7_start_from_the_published_values():
    def middle_block(model_type):
        settings = Settings(model_type=model_type, n_layer=3, n_embd=128)
        return LanguageModel.from_scratch(new_spec(settings.model, 256), seed=0).blocks[1].mixers

    att, ffn = middle_block("RWKV-6")
    assert att.time_decay[0, 0, 32].item() == pytest.approx(-6 + 5 * (32 / 127) ** 1.35)
    assert att.time_faaaa[0, 1].item() == pytest.approx(0.5 * 126 / 127 + 0.1)
    assert att.time_maa_v[0, 0, 64].item() == pytest.approx(1 - 0.5 ** (2 / 3) - 0.15)
    assert ffn.time_maa_k[0, 0, 64].item() == pytest.approx(1 - 0.5 ** (8 / 27))
    assert (ffn.key.out_features, att.ln_x.weight[0].item()) == (448, pytest.approx((2 / 3) ** 0.7))
    att, ffn = middle_block("RWKV-7")
    assert att.w0[0, 0, 64].item() == pytest.approx(-8 + 6 * (64 / 127) ** (1 + 0.5**0.3))
    assert att.x_w[0, 0, 64].item() == pytest.approx(1 - 0.5**0.6)
    assert [len(matrix) for matrix in (att.w2, att.a2, att.v2, att.g2)] == [32, 32, 32, 64]
    assert not any(silent.any() for silent in (att.w1, att.g1, att.output.weight, ffn.value.weight))


def test_rwkv4_starts_from_the_published_values():
    model = LanguageModel.from_scratch(new_spec(Settings(n_layer=3, n_embd=8).model, 256), seed=0)
    att, ffn = model.blocks[1].mixers
    assert att.time_decay[3].item() == pytest.approx(-5 + 8 * (3 / 7) ** 1.35)
    assert (att.time_first[:3] - math.log(0.3)).tolist() == pytest.approx([0, 0.5, -0.5], abs=1e-6)
    assert att.time_mix_v[0, 0, 4].item() == pytest.approx(0.5 ** (2 / 3) + 0.15)
    assert att.time_mix_r[0, 0, 4].item() == pytest.approx(0.5 ** (1 / 3))
    assert model.emb.weight.abs().max() <= 1e-4
    torch.testing.assert_close(model.head.weight.T @ model.head.weight, 8 * torch.eye(8))
    torch.testing.assert_close(ffn.key.weight.T @ ffn.key.weight, 4 * torch.eye(8))
    for silent in (att.key, att.receptance, att.output, ffn.receptance, ffn.value):
        assert not silent.weight.any()


def test_the_reference_shape_has_the_published_size():
    spec = new_spec(Settings(model_type="SpikeGPT", n_layer=18, n_embd=768).model, 50277)
    with torch.device("meta"):
        assert sum(p.numel() for p in LanguageModel(spec).parameters()) == 215_399_424


@pytest.mark.parametrize("model_type", ["RWKV-4", "RWKV-5", "RWKV-6", "RWKV-7"])
def test_the_family_names_every_matrix_that_lies_in_no_linear_layer(model_type):
    model = live_model(model_type)
    for name, weight in model.blocks.named_parameters(prefix="blocks"):
        is_per_channel = weight.numel() == model.spec.n_embd
        is_bare_matrix = not is_per_channel and not model.is_matmul_weight(name)
        assert model.is_low_rank_weight(name) == is_bare_matrix, name
