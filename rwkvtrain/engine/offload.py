"""Threads for an optimizer that runs on the host while the model is on a GPU."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import psutil
import torch

MAX_THREADS = 16  # a container's quota may be far below the cores that it sees


@contextmanager
def host_threads() -> Iterator[None]:
    """Launchers set OMP_NUM_THREADS to 1 by default, so any other number is the user's own."""
    before = torch.get_num_threads()
    if before == 1:
        torch.set_num_threads(_cores_per_process())
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _cores_per_process() -> int:
    allowed = len(os.sched_getaffinity(0))  # SLURM may grant only a part of the node
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    processes = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    return max(1, min(MAX_THREADS, cores // processes))
