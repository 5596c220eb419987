"""Keep our work and the Python program that calls it from changing each other's global state."""

import os
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


@contextmanager
def isolated() -> Iterator[None]:
    """Inside, torch's modes are the default ones. Afterwards, all generators are as they were."""
    has_cards = torch.cuda.is_initialized()
    cards = range(torch.cuda.device_count()) if has_cards else ()
    seed, dtype = torch.initial_seed(), torch.get_default_dtype()
    of_python, of_numpy = random.getstate(), np.random.get_state()
    torch.set_default_dtype(torch.float32)
    try:
        with (
            torch.random.fork_rng(cards),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield
    finally:
        random.setstate(of_python)
        np.random.set_state(of_numpy)
        torch.set_default_dtype(dtype)
        if not has_cards:  # their generators had no state yet, but the seed that was meant for them
            torch.cuda.manual_seed_all(seed)


@contextmanager
def environment_default(name: str, value: str) -> Iterator[None]:
    """For a library that reads the variable as it is imported."""
    if name in os.environ:
        yield
        return
    os.environ[name] = value
    try:
        yield
    finally:
        os.environ.pop(name, None)
