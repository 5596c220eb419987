"""What start-up leaves out changes nothing, and what it sets yields to the user."""

import math
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import pytest
import torch
from torch import nn

from rwkvtrain.config.settings import MODEL_TYPES, Settings
from rwkvtrain.models import default_init
from rwkvtrain.models.families import new_spec
from rwkvtrain.models.layers import init_orthogonal
from rwkvtrain.models.stack import LanguageModel
from tests.runs import ROOT


@pytest.fixture
def unfilled_is_nan():
    """In its deterministic mode, torch fills `empty` tensors with NaN."""
    before = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(before)


@pytest.mark.parametrize("model_type", [name for name in MODEL_TYPES if name != "GPT"])
@pytest.mark.parametrize(("width", "vocabulary"), [(64, 3000), (9, 57), (8, 1)])
def test_a_seed_gives_the_weights_that_it_gave_after_torch_s_initialisation(
    unfilled_is_nan, model_type, width, vocabulary
):
    settings = Settings(model_type=model_type, n_layer=2, n_embd=width, head_size=width)
    spec = new_spec(settings.model, vocabulary)
    with patch.object(default_init, "skipped", nullcontext):
        expected = LanguageModel.from_scratch(spec, seed=7).state_dict()
    found = LanguageModel.from_scratch(spec, seed=7).state_dict()
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_torch_s_initialisation_is_left_out(unfilled_is_nan):
    with default_init.skipped():
        layers = nn.Linear(8, 8, bias=False), nn.Embedding(8, 8)
    assert all(layer.weight.isnan().all() for layer in layers)


@pytest.mark.parametrize(
    ("shape", "gain", "tolerance"),
    [
        ((96, 24), 0.5, 0),
        ((96, 24), 0.0, 0),
        ((1024, 1024), 1.0, 0),
        ((2048, 512), 1.0, 1e-6),
        ((512, 2048), 0.5, 1e-6),
    ],
)
def test_orthogonal_weights_are_torch_s(shape, gain, tolerance):
    torch.manual_seed(0)
    scaled = gain * math.sqrt(max(1, shape[0] / shape[1]))
    expected, generator = nn.init.orthogonal_(torch.empty(shape), scaled), torch.get_rng_state()
    torch.manual_seed(0)
    init_orthogonal(found := torch.empty(shape), gain)
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)
    assert torch.equal(torch.get_rng_state(), generator)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="torch has GNU's OpenMP on Linux")
@pytest.mark.parametrize(
    ("own", "spins"),
    [({}, "1000"), ({"GOMP_SPINCOUNT": "77"}, "77"), ({"OMP_WAIT_POLICY": "passive"}, "0")],
)
def test_openmp_loads_with_a_short_spin_unless_the_user_has_chosen(own, spins):
    inherited = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    result = subprocess.run(
        [sys.executable, "-c", "from rwkvtrain import finetune; import torch"],
        env=inherited | own | {"OMP_DISPLAY_ENV": "verbose"},
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    assert set(re.findall(r"GOMP_SPINCOUNT = '(\d+)'", result.stderr)) == {spins}
