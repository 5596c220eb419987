"""Runs that are small enough for a simulated card with values."""

import pytest
import torch

from tests import simulator, worker
from tests.runs import assert_same_bits, curve

# One width for all, since `token_shift` is built for it; and one head of 64, which runs in tiles.
SMALL = {"n_layer": 2, "n_embd": 64, "ctx_len": 16, "batch_size": 2, "max_steps": 4}
SMALL |= {"lr_init": 3e-3, "kernel": "cuda"}
LOADED = {"n_layer": None, "n_embd": None}
SPIKING = {"model_type": "SpikeGPT", "dropout": 0.2}

needs_two_cards = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")


def run(proj_dir, data_file, **settings):
    return worker.run(**SMALL | settings, proj_dir=proj_dir, data_file=data_file)


def assert_replays_follow(replayed, eager):
    """cuBLAS may choose other kernels in a capture, which the simulator never does."""
    if simulator.is_on():
        assert_same_bits(replayed, eager)
    assert curve(replayed) == pytest.approx(curve(eager), rel=1e-4)
