"""The residual addition and dropout inside `token_shift`, and the calls that the glue avoids."""

from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from rwkvtrain.config.settings import Settings
from rwkvtrain.engine import placement
from rwkvtrain.evaluation.firing_rates import SpikeCounter
from rwkvtrain.objectives.batch import Batch
from rwkvtrain.objectives.next_token import NextTokenObjective
from rwkvtrain.ops.backend import Residual
from rwkvtrain.ops.catalogue import random_inputs, token_shift
from tests.conftest import cpu_backend
from tests.models.live import live_model, random_tokens
from tests.models.test_fusions import with_lora
from tests.ops.cases import assert_fused_residual_matches_float64

CPU = torch.device("cpu")
SEEDS = torch.tensor([11, 12, 13], dtype=torch.int32)


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.counts[function.overloadpacket.__name__] += 1
        return function(*args, **kwargs or {})


def model_with_dropout(model_type, n_layer=3):
    model = live_model(model_type, n_layer=n_layer)
    model.backend, model.dropout = cpu_backend(), 0.2
    return model


@pytest.mark.slow
@pytest.mark.parametrize(("delta", "dropout"), [(True, 0.25), (True, 0.0), (False, 0.25)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("width", [19, 24])
def test_against_float64(backend, delta, dropout, dtype, width):
    assert_fused_residual_matches_float64(backend, 3, (2, 70, width), dtype, delta, dropout)


@pytest.mark.parametrize("update_type", [torch.float16, torch.float32], ids=str)
def test_fusing_changes_no_bit_of_the_stream_or_the_mixes(backend, update_type):
    op, device = token_shift(3, torch.float16), getattr(backend, "device", "cpu")
    params, base = (x.to(device) for x in random_inputs(op, (2, 70, 24), torch.float16))
    residual = Residual(base, base.flip(1).to(update_type), 0.1, SEEDS.to(device)[1])
    apart = backend.run(op, params, backend.dropout(base + residual.delta, 0.1, 12))
    torch.testing.assert_close(
        backend.add_norm_token_shift(op, params, residual, None), apart, rtol=0, atol=0
    )


@pytest.mark.parametrize("model_type", ["SpikeGPT", "RWKV-4", "RWKV-7"])
def test_each_block_is_followed_by_dropout_with_its_own_seed(model_type):
    model, tokens = model_with_dropout(model_type), random_tokens(2, 9)
    x = model.emb(tokens)
    x = (x >= 0).float() if model.spec.binary_embedding else x
    context, shared = model.forward_context(x), {}
    for block, seed in zip(model.blocks, SEEDS, strict=True):
        x, (att, _), delta = block(x, [shared, {}], context)
        shared = shared or {name: att[name] for name in att if name == "v_first"}
        x = context.backend.dropout(x if delta is None else x + delta, 0.2, seed)
    assert torch.equal(model.hidden(tokens, None, SEEDS)[0], model.ln_out(x))


def test_spikes_are_counted_on_the_summed_residual():
    model, tokens = model_with_dropout("SpikeGPT"), random_tokens(2, 9)
    counter, streams = SpikeCounter(model), []
    model.blocks[1].ln1.register_forward_hook(lambda _, __, outputs: streams.append(outputs[0]))
    model.blocks[1].ln2.register_forward_hook(lambda _, __, outputs: streams.append(outputs[0]))
    counter.counted(Batch(tokens, tokens), lambda: model.hidden(tokens, None, SEEDS))
    _, *spikes = counter.numbers()
    assert spikes[2] == (streams[1] - streams[0]).round().sum() > 0


@pytest.mark.parametrize("model_type", ["RWKV-4", "RWKV-6", "RWKV-7"])
@pytest.mark.parametrize("is_adapted", [False, True])
def test_only_an_adapter_s_run_stacks_the_vectors_once(model_type, is_adapted):
    model, tokens = live_model(model_type), random_tokens(2, 9)
    objective = NextTokenObjective(with_lora(model) if is_adapted else model)
    expected = objective(Batch(tokens, tokens)).loss_sum
    module, _ = placement.for_autocast(objective, Settings(precision="fp32").engine, CPU)
    module.cast_weights()
    for _ in range(2):
        assert module(Batch(tokens, tokens)).loss_sum == expected
    for vector in (model.blocks[1].ln2.weight, model.blocks[1].ln1.bias):
        vector.detach().add_(1)
    assert (module(Batch(tokens, tokens)).loss_sum == expected) == is_adapted
    module.unflatten()
    assert objective(Batch(tokens, tokens)).loss_sum != expected


@pytest.mark.parametrize("model_type", ["SpikeGPT", "RWKV-4"])
def test_a_further_block_fills_and_adds_nothing_and_sums_thrice(model_type):
    def calls(n_layer):
        model, tokens = model_with_dropout(model_type, n_layer), random_tokens(2, 9)
        with Calls() as seen:
            model.hidden(tokens, None, SEEDS)[0].sum().backward()
        return seen.counts

    further = calls(3) - calls(2)
    assert further["mm"] == 21
    assert further["sum"] == 3
    assert not [name for name in further if any(x in name for x in ("zero", "fill", "full", "add"))]
