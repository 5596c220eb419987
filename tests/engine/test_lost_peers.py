"""A process that dies or stalls. tests/test_launch.py has a real stall, under gloo."""

from types import SimpleNamespace

import pytest
import torch.distributed as dist

from rwkvtrain.base.errors import RunError
from rwkvtrain.config.settings import Settings
from rwkvtrain.engine import stalls, start
from tests.runs import wait_for


@pytest.mark.parametrize(
    "text",
    [
        "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=9)",
        "NCCL error: remote process exited or there was a network error, NCCL version 2.26.2",
        "NCCL communicator was aborted on rank 1.",
    ],
)
def test_what_nccl_raises_is_explained(text):
    with (
        pytest.raises(RunError, match=r"Another process died.* --timeout 60 .* --resume"),
        start._lost_peers_explained(Settings(timeout=60)),
    ):
        raise dist.DistBackendError(text)


def test_other_nccl_errors_pass_unchanged():
    with pytest.raises(dist.DistBackendError), start._lost_peers_explained(Settings()):
        raise dist.DistBackendError("NCCL error: invalid usage")


def test_any_rank_reports_each_stall_once(capsys, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    # The count at each of the watcher's looks: a stall, progress, and a second stall.
    counts = [0] * 50 + list(range(1, 50)) + [50] * 50
    looks = []

    def progress():
        looks.append(counts[min(len(looks), len(counts) - 1)])
        return looks[-1]

    clock = SimpleNamespace(monotonic=lambda: len(looks) / 1000)  # a millisecond at each look
    monkeypatch.setattr(stalls, "time", clock)
    with stalls.stalls_reported(progress, timeout=0.02):
        wait_for(lambda: len(looks) > len(counts))
    first, second = capsys.readouterr().err.splitlines()
    assert first == second
    for part in ("Rank 3 has made no progress", "--timeout 0.02", "NCCL", "--resume"):
        assert part in first
