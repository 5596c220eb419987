"""Run a whole process, and measure it from outside."""

import os
import subprocess
import time
from dataclasses import dataclass


@dataclass(frozen=True)
class Finished:
    output: str
    seconds: float
    peak_mib: float  # of the largest process, if it started others


def measure(*command: object) -> Finished:
    began = time.perf_counter()
    words = [str(word) for word in command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout
        output = process.stdout.read().decode()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"This failed; run it to see why: {' '.join(words)}")
    return Finished(output, time.perf_counter() - began, usage.ru_maxrss / 1024)
