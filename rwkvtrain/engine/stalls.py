"""Say that the processes are stuck before --timeout ends them.

Gloo raises an error that can be explained afterwards. NCCL aborts the process from a thread of its
own, so an explanation has to come first.
"""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rwkvtrain.base import console

WARNING_FRACTION = 0.8
_CHECKS_PER_TIMEOUT = 20


@contextmanager
def stalls_reported(progress: Callable[[], int], timeout: float) -> Iterator[None]:
    """Warn once for each time that the count `progress` stands still for most of `timeout`."""
    over = threading.Event()

    def watch() -> None:
        count, since, reported = progress(), time.monotonic(), False
        while not over.wait(timeout / _CHECKS_PER_TIMEOUT):
            if (latest := progress()) != count:
                count, since, reported = latest, time.monotonic(), False
            waited = time.monotonic() - since
            if waited >= WARNING_FRACTION * timeout and not reported:
                _report(waited, timeout)
                reported = True

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        over.set()
        watcher.join()


def _report(waited: float, timeout: float) -> None:
    # From every rank, unlike other warnings: rank 0 may be the one that died.
    print(
        f"warning: Rank {console.rank()} has made no progress for {console.duration(waited)}. If "
        f"another process died or stalled, the run ends at --timeout {timeout:g}; on GPUs, NCCL "
        "aborts it. See each node's log, then run again with --resume.",
        file=sys.stderr,
        flush=True,
    )
