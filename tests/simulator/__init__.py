"""Simulated GPUs: torch's real CUDA build, over a stand-in for NVIDIA's libraries.

`launch/simulate.sh` runs a command on them, and docs/simulator.md says how far to trust them.
This module is what a test or a benchmark may ask of the card.
"""

import ctypes
import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple


class Counts(NamedTuple):
    direct: int  # launches that the host made itself
    replayed: int  # launches inside graphs
    replays: int
    waits: int  # times that the host waited for unfinished work
    peak_bytes: int  # as nvidia-smi would show it


class Tally(NamedTuple):
    direct: int
    replayed: int
    exchanged_bytes: int  # by a collective


def is_on() -> bool:
    return "SIMULATOR_CARD" in os.environ


def computes_values() -> bool:
    """A real card does too."""
    return os.environ.get("SIMULATOR_VALUES") != "0"


@functools.cache
def library() -> ctypes.CDLL:
    preloaded = ctypes.CDLL("libcuda.so.1")
    for question in ("end_operator", "is_recording", "is_graph_memory"):
        getattr(preloaded, f"simulator_{question}").restype = ctypes.c_bool
    return preloaded


def counts() -> Counts:
    found = (ctypes.c_uint64 * len(Counts._fields))()
    library().simulator_counts(found)
    return Counts(*found)


def reset_peak() -> None:
    library().simulator_reset_peak()


def take_tallies() -> dict[str, Tally]:
    """By kernel, since the last call."""
    tallies = {}

    @ctypes.CFUNCTYPE(None, ctypes.c_char_p, *[ctypes.c_uint64] * len(Tally._fields))
    def take(name: bytes, *numbers: int) -> None:
        tallies[name.decode()] = Tally(*numbers)

    library().simulator_take_tallies(take)
    return tallies


def take_faults() -> list[str]:
    """Of this process and of those that it started, since the last call."""
    log = Path(os.environ["SIMULATOR_FAULTS"])
    faults = log.read_text().splitlines() if log.exists() else []
    log.unlink(missing_ok=True)
    return list(dict.fromkeys(faults))


@contextmanager
def memory_withheld(size: int) -> Iterator[None]:
    """As if another program held that many bytes of the card."""
    library().simulator_withhold(ctypes.c_uint64(size))
    try:
        yield
    finally:
        library().simulator_withhold(ctypes.c_uint64(0))
