import os

import psutil
import pytest
import torch

from rwkvtrain.engine import offload


@pytest.mark.parametrize(
    ("launched_with", "allowed", "processes", "expected"),
    [(1, 16, 4, 4), (1, 80, 4, 10), (1, 80, 1, 16), (1, 2, 4, 1), (3, 80, 4, 3)],
)
def test_each_process_takes_its_share_of_the_cores(
    monkeypatch, launched_with, allowed, processes, expected
):
    """On a node with 40 cores and 80 hardware threads, of which the job may use `allowed`."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(allowed)), raising=False)
    monkeypatch.setattr(psutil, "cpu_count", lambda logical: 80 if logical else 40)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(processes))
    torch.set_num_threads(launched_with)
    try:
        with offload.host_threads():
            assert torch.get_num_threads() == expected
        assert torch.get_num_threads() == launched_with
    finally:
        torch.set_num_threads(1)
