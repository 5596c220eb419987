"""The self-check meets every build that a run then launches."""

import pytest
import torch

from rwkvtrain.config.settings import Settings
from rwkvtrain.models.families import new_spec
from rwkvtrain.models.stack import LanguageModel
from rwkvtrain.objectives.batch import Batch
from rwkvtrain.objectives.next_token import NextTokenObjective
from rwkvtrain.ops import checking, wkv_tiles
from rwkvtrain.ops.backend import Backend, BackendError, ReferenceBackend
from rwkvtrain.ops.catalogue import GATED_LIF
from rwkvtrain.ops.cuda_arguments import flattened

pytest.importorskip("cuda.bindings", reason="needs the cuda-check extra")
from rwkvtrain.ops import cuda

CPU = torch.device("cpu")


class Listing(cuda.CudaBackend):
    """It launches nothing, and notes all that sets one launch's code apart from another's."""

    def __init__(self, arch, sm_count):
        self.device, self.t_max, self.arch, self.sm_count = CPU, 1024, arch, sm_count
        self.launched = set()

    def launch(self, op, direction, sequence, arguments):
        batch, time, channels = sequence.shape
        layout = cuda.layout_of(op, channels, flattened(arguments)[1])
        build = (op.name, direction, *cuda.defines(op, sequence.dtype, self.t_max, layout))
        self.launched.add(build)
        if cuda.KERNELS[op.name].save_every and time > self.t_max:
            self.launched.add((*build, "in several launches"))
        if cuda.source_of(op) == "wkv_tiled" and time > wkv_tiles.SPAN:
            self.launched.add((*build, "across spans"))
        if op.name == "cross_entropy":
            warps = cuda.geometry(op, batch, time, channels, self.t_max).threads_x // 32
            self.launched.add((*build, "one warp" if warps == 1 else "several warps"))


@pytest.mark.parametrize("model_type", ["RWKV-4", "SpikeGPT", "RWKV-5", "RWKV-6", "RWKV-7"])
@pytest.mark.parametrize(
    ("n_embd", "head_size", "vocab_size", "dtype", "card"),
    [
        (128, 64, 300, torch.float16, (70, 8)),
        (128, 64, 256, torch.bfloat16, (80, 12)),
        (64, 64, 1001, torch.float32, (60, 56)),
        (36, 9, 256, torch.float32, (70, 80)),
    ],
    ids=str,
)
def test_it_meets_what_a_run_launches(model_type, n_embd, head_size, vocab_size, dtype, card):
    settings = Settings(model_type=model_type, n_layer=2, n_embd=n_embd, head_size=head_size)
    model = LanguageModel(new_spec(settings.model, vocab_size))
    model.backend, model.dropout = Listing(*card), 0.1
    for shape in ((1, 1030), (3, 140)):  # with few heads, and with enough to fill that card
        tokens = torch.zeros(shape, dtype=torch.int64)
        with torch.autocast("cpu", dtype, enabled=dtype != torch.float32):
            loss, _ = NextTokenObjective(model)(Batch(tokens, tokens))
        loss.backward()

    checked = Listing(*card)
    for op, shape in checking.cases(checked, dtype, model.ops_in_use):
        checking._results(checked, op, checking.inputs_for(op, shape, dtype))
    assert len(model.backend.launched) > 10
    assert model.backend.launched - checked.launched == set()


@pytest.mark.parametrize("width", checking._WIDTHS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_a_card_s_rounding_flips_no_spike_in_it(width, dtype):
    """Or a good card would fail the check. Only the gate is approximate there, so LIF is safe."""
    inputs = checking.inputs_for(GATED_LIF, (2, 420, width), dtype)
    current, gate = (x.double() for x in inputs)
    above, below = (
        ReferenceBackend().run(GATED_LIF, current * (1 + error), gate)[0] for error in (1e-5, -1e-5)
    )
    assert torch.equal(above, below)


def test_a_fault_in_one_build_fails_it():
    class WrongWithOneMix(Backend):
        def add_norm_token_shift(self, op, *arguments):
            outputs, state = super().add_norm_token_shift(op, *arguments)
            return [y * (1.01 if op.size == 1 else 1) for y in outputs], state

    spec = new_spec(Settings(model_type="RWKV-7", n_embd=16, head_size=8).model, 256)
    with pytest.raises(BackendError, match="token_shift is off"):
        checking.self_check(
            WrongWithOneMix(), CPU, torch.float32, 0, LanguageModel(spec).ops_in_use
        )
